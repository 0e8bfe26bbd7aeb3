"""The parts of a Llama-style Hugging Face model, rewritten to call our ops. Imports no transformers.

Each builder takes a class's own `forward`, tries it on small tensors to see that it computes what the op
does, and returns the `forward` that replaces it.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opbench import ops
from opbench.errors import describe_error

Forward = Callable[..., Any]

ROTATE = "apply_rotary_pos_emb"


class Unsupported(Exception):
    """A module cannot be swapped. The message says why."""


def norm_forward(original: Forward) -> Forward:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        normed = ops.rmsnorm(hidden_states, self.weight, self.variance_epsilon)
        return _promoted(normed, self.weight.dtype)

    x, weight = _sample(3, 8), _sample(8)
    norm = SimpleNamespace(weight=weight, variance_epsilon=0.5)
    _require_same(lambda: original(norm, x), ops.rmsnorm._pytorch_fallback(x, weight, 0.5))
    return forward


def mlp_forward(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(ops.silu_and_mul(self.gate_proj(x), self.up_proj(x)))

    x, silu = _sample(3, 8), torch.nn.functional.silu
    mlp = SimpleNamespace(gate_proj=torch.neg, up_proj=torch.cos, down_proj=torch.asinh, act_fn=silu)
    _require_same(lambda: original(mlp, x), ops.silu_and_mul._pytorch_fallback(-x, x.cos()).asinh())
    return forward


def attention_forward(original: Forward) -> Forward:
    """A copy of the library's `forward` in which the global `apply_rotary_pos_emb` calls our op."""
    inner = inspect.unwrap(original)
    if ROTATE not in inner.__code__.co_names or ROTATE not in inner.__globals__:
        raise Unsupported(f"it does not call {ROTATE}")
    theirs = inner.__globals__[ROTATE]
    if getattr(theirs, "__module__", None) != inner.__module__:
        raise Unsupported(f"another library has replaced {ROTATE}")
    q, k, angles = _sample(2, 4, 3, 8), _sample(2, 2, 3, 8), _sample(2, 3, 4)
    cos, sin = angles.cos(), angles.sin()
    expected = ops.rope._pytorch_fallback(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    _require_same(
        lambda: theirs(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)),
        [each.transpose(1, 2) for each in expected],
    )
    # Without a module's name, or torch.compile would look the function up in that module.
    names = {name: value for name, value in inner.__globals__.items() if name != "__name__"}
    return _rebuilt(original, names | {ROTATE: _rotate})


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """`apply_rotary_pos_emb` through `ops.rope`. Its `cos` and `sin` hold each angle twice."""
    dtype, pairs = cos.dtype, cos.shape[-1] // 2
    cos, sin = _promoted(cos[..., :pairs], torch.float32), _promoted(sin[..., :pairs], torch.float32)
    q, k = ops.rope(q.transpose(unsqueeze_dim, 2), k.transpose(unsqueeze_dim, 2), cos, sin)
    return _promoted(q.transpose(unsqueeze_dim, 2), dtype), _promoted(k.transpose(unsqueeze_dim, 2), dtype)


def _promoted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Promote as the model's own code does, such as under autocast. An op keeps its input's dtype."""
    return tensor if tensor.dtype is dtype else tensor.to(torch.promote_types(tensor.dtype, dtype))


def _rebuilt(function: Any, names: dict[str, Any]) -> Forward:
    """A copy of `function` under its decorators, whose innermost function has these globals."""
    closure, wrapped = function.__closure__, getattr(function, "__wrapped__", None)
    if wrapped is not None:
        if not any(cell.cell_contents is wrapped for cell in closure or ()):
            raise Unsupported("its forward has a decorator that cannot be rebuilt")
        inner = CellType(_rebuilt(wrapped, names))
        closure = tuple(inner if cell.cell_contents is wrapped else cell for cell in closure)
        names = function.__globals__
    # A code object of its own, since torch.compile keeps what it compiled on the code.
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del copy.__wrapped__  # type: ignore[attr-defined]
    vars(copy).update({} if wrapped is None else {"__wrapped__": inner.cell_contents})
    return copy


def _sample(*size: int) -> Tensor:
    """Random values that are large enough to reveal a clamp. It leaves the random state alone."""
    generator = torch.Generator().manual_seed(sum(size))
    return 20 * torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")


def _require_same(theirs: Callable[[], Any], expected: Any) -> None:
    try:
        torch.testing.assert_close(theirs(), expected, rtol=1e-4, atol=1e-4)
    except AssertionError:
        raise Unsupported("it computes something other than the op") from None
    except Exception as error:
        raise Unsupported(f"it needs more than the op takes: {describe_error(error)}") from None
