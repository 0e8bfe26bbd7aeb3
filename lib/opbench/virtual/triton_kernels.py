"""Compile a Triton kernel to IR at its launch, and to machine code only when a caller asks for that."""

from typing import Any

import triton

from opbench._compat.triton_internals import LaunchableKernel, compiler, ir, load_machine_code


def translate(source: Any, target: Any, options: dict[str, Any]) -> None:
    """Run the compiler's first stage, which raises the `CompilationError` that a card would see."""
    backend = compiler.make_backend(target)
    parsed, context = backend.parse_options(dict(options)), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source.make_ir(
        target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
    )


def compile_lazily(source: Any, target: Any = None, options: Any = None, **more: Any) -> Any:
    """In place of `triton.compiler.compile`, for the calls that a launch makes."""
    if target is None or options is None or not hasattr(source, "fn"):
        return triton.compile(source, target=target, options=options, **more)
    translate(source, target, options)
    return _LazyKernel(source, target, options)


class _LazyKernel(LaunchableKernel):
    """The handle that a launch returns. Asking for its `asm`, `metadata` or `n_regs` compiles it."""

    def __init__(self, source: Any, target: Any, options: dict[str, Any]) -> None:
        super().__init__(source, triton.runtime.driver.active.launcher_cls(source))
        self._recipe: dict[str, Any] | None = {"target": target, "options": options}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._recipe:
            raise AttributeError(name)
        compiled = triton.compile(self.src, **self._recipe)
        load_machine_code(compiled)
        self.__dict__.update(vars(compiled), _recipe=None)
        return getattr(self, name)
