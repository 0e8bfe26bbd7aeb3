"""Triton's compiler and interpreter. Without one of these names, no Triton kernel runs without a GPU.

Import Triton first, since its import hooks load this module. Patch it only if `WHY_UNAVAILABLE` is empty.
"""

from collections.abc import Callable
from typing import Any

from opbench._compat import private, why_missing, wrap

_FEATURE = "running a Triton kernel without a GPU"
_needed: list[Any] = []


def _need(path: str, members: str = "") -> Any:
    """The object at `triton.<path>`. `members` names what opbench calls or replaces in it."""
    _needed.extend(private(f"triton.{path}.{name}".rstrip("."), _FEATURE) for name in ("", *members.split()))
    return private(f"triton.{path}", _FEATURE)


ir = _need("_C.libtriton.ir", "context load_dialects ROUNDING_MODE PROPAGATE_NAN ATOMIC_OP")
core = _need("language.core", "is_builtin")
GPUTarget = _need("backends.compiler.GPUTarget")
CUDAOptions = _need("backends.nvidia.compiler.CUDAOptions")
compiler = _need("compiler", "compile make_backend ASTSource.make_ir")
CompiledKernel = _need("compiler.CompiledKernel", "launch_metadata")
load_machine_code = _need("compiler.CompiledKernel._init_handles")
knobs = _need("knobs")
Autotuner = _need("runtime.Autotuner", "_bench prune_configs check_disk_cache")
interpreter = _need(
    "runtime.interpreter",
    "InterpretedFunction FunctionRewriter.rewrite_ast ReduceOps.apply_impl ScanOps.apply_impl "
    "interpreter_semantic.to_tensor interpreter_builder.set_grid_dim interpreter_builder.set_grid_idx",
)
TensorHandle = _need("runtime.interpreter.TensorHandle", "get_element_ty")
InterpreterBuilder = _need(
    "runtime.interpreter.InterpreterBuilder",
    "binary_op unary_op cast_impl create_fma create_fp_to_fp create_dot create_histogram create_clampf "
    "create_minnumf create_maxnumf create_masked_load create_masked_store create_atomic_rmw "
    "create_atomic_cas",
)
patch_language = _need("runtime.interpreter._patch_lang")
as_kernel_value = _need("runtime.interpreter._implicit_cvt")
numpy_dtype = _need("runtime.interpreter._get_np_dtype")
WHY_UNAVAILABLE = why_missing(*_needed)

# What the interpreter's rewrite of a kernel refers to. Triton 3.9 needs the second for `a < b < c`.
REWRITE_GLOBALS = {
    name: private(f"triton.runtime.interpreter.{name}", _FEATURE)
    for name in ("interpreter_semantic", "_InterpreterComparison")
}


class LaunchableKernel(CompiledKernel or object):  # type: ignore[misc]
    """A `CompiledKernel` that Triton launches through `launcher`, and for which it loads no machine code."""

    function = packed_metadata = module = None  # read by every launch

    def __init__(self, source: Any, launcher: Any) -> None:
        self.src, self._run = source, launcher

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *args: Any) -> None:
        return None


def set_default_driver(config: Any, driver: Any) -> None:
    """Make `driver` the active one of `triton.runtime.driver`, also after a reset."""
    config.set_active(driver)
    config._default = driver


def wrap_driver_creation(decorator: Callable[[Any], Any]) -> None:
    """Decorate the function that picks Triton's driver. The decorator may set one itself."""
    config = private("triton.runtime.driver.driver", _FEATURE)
    path = "triton.runtime.driver._create_driver"
    wrap(path, lambda create: decorator(lambda: vars(config).get("_active") or create()))


def wrap_config_trial(decorator: Callable[[Any], Any]) -> None:
    """Decorate the method with which the autotuner times one configuration."""
    wrap("triton.runtime.Autotuner._bench", decorator)
