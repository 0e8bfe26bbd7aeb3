"""Triton kernels that are compiled only as far as their use demands."""

from typing import Any

from triton._C.libtriton import ir
from triton.compiler import CompiledKernel, make_backend
from triton.compiler import compile as compile_now


def translate(source: Any, target: Any, options: dict[str, Any]) -> None:
    """Run the compiler's first stage, which raises the `CompilationError` that a card would see."""
    backend = make_backend(target)
    parsed, context = backend.parse_options(dict(options)), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source.make_ir(
        target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
    )


def compile_lazily(source: Any, target: Any = None, options: Any = None, **more: Any) -> Any:
    """In place of `triton.compiler.compile`, for the calls that a launch makes."""
    if target is None or options is None or not hasattr(source, "fn"):
        return compile_now(source, target=target, options=options, **more)
    translate(source, target, options)
    return _LazyKernel(source, target, options)


class _LazyKernel(CompiledKernel):
    """The handle that a launch returns. Asking for its `asm`, `metadata` or `n_regs` compiles it."""

    function = packed_metadata = module = None  # read by every launch

    def __init__(self, source: Any, target: Any, options: dict[str, Any]) -> None:
        from triton.runtime import driver

        self.src, self._run = source, driver.active.launcher_cls(source)
        self._recipe: dict[str, Any] | None = {"target": target, "options": options}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._recipe:
            raise AttributeError(name)
        compiled = compile_now(self.src, **self._recipe)
        compiled._init_handles()
        self.__dict__.update(vars(compiled), _recipe=None)
        return getattr(self, name)

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *args: Any) -> None:
        return None
