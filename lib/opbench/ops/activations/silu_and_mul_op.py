"""SwiGLU's activation: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.activations import silu_and_mul_fused
from opbench.ops.common.arguments import require_floating, require_sizes, widened
from opbench.ops.common.backends import register_backends


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, cols: int = 256, packed: bool = False
) -> tuple[Tensor, ...]:
    """`cols` is the width of the result."""
    require_floating(dtype)
    require_sizes(rows=rows, cols=cols)
    widths = (2 * cols,) if packed else (cols, cols)
    return tuple(torch.randn(rows, width, dtype=dtype, device=device) for width in widths)


def _results(gate: Tensor, up: Tensor | None) -> int:
    return gate.numel() // 2 if up is None else gate.numel()


def flops(gate: Tensor, up: Tensor | None = None) -> int:
    return 5 * _results(gate, up)


def bytes_moved(gate: Tensor, up: Tensor | None = None) -> int:
    return 3 * _results(gate, up) * gate.element_size()


@op(
    inputs=inputs,
    variants={"packed": [False, True]},
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="silu_and_mul",
)
def silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. With one argument, its last dimension holds the gate and then `up`."""
    if up is None:
        if gate.ndim == 0 or gate.shape[-1] % 2:
            raise ValueError(
                f"a packed input needs an even last dimension, not the shape {tuple(gate.shape)}"
            )
        half = gate.shape[-1] // 2
        gate, up = gate.split((half, half), dim=-1)
    if gate.shape != up.shape:
        raise ValueError(f"gate {tuple(gate.shape)} and up {tuple(up.shape)} must have the same shape")
    result = torch.nn.functional.silu(widened(gate)) * widened(up)
    return result.to(torch.promote_types(gate.dtype, up.dtype))


register_backends(
    silu_and_mul, "opbench.ops.activations.silu_and_mul", silu_and_mul_fused.run, silu_and_mul_fused.accepts
)
