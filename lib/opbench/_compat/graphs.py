"""torch's private names for FX graphs, modules and torch.compile."""

import sys
from typing import Any

from opbench._compat import attribute, private

_FUSION = "FusionExecutor"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

NN_BUILTINS = "torch._C._nn"  # the `__module__` of `linear` and others. If it changes, fusion stops at them
OPERATOR_MODULES = ("torch._ops", "torch._library.custom_ops")  # of operators' types, a sign of GPU code
detect_fake_mode = private("torch._guards.detect_fake_mode", _FUSION)
InductorBackend = private("torch._TorchCompileInductorWrapper", "passing options on to Inductor")


def compile_backend(backend: Any) -> Any:
    """The function of a torch.compile backend, from its name or itself. This imports Dynamo."""
    return private("torch._dynamo.lookup_backend", f"{_FUSION}(then=...)")(backend)


def forget_compile_threads() -> None:
    """Drop Inductor's thread pool after a fork. A compile would wait for its lost threads."""
    module = "torch._inductor.async_compile"
    if module in sys.modules and (clear := private(f"{module}.AsyncCompile.pool.cache_clear", "")):
        clear()


def operator_of(custom_op: Any) -> Any:
    return attribute(custom_op, "torch.library.CustomOpDef._opoverload", "decomposing a custom_op")


def has_hooks(module: Any) -> bool:
    """Whether a module has hooks, or a `forward` of its own in place of its class's."""
    hooks = (attribute(module, f"torch.nn.Module.{name}", "replacing a module") for name in _HOOKS)
    return any(hooks) or "forward" in vars(module)
