"""The first stage of Triton's compiler, which rejects much that its interpreter accepts. Needs no GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from opbench.jit.emulator.patching import patched
from opbench.virtual.triton_kernels import translate

_TARGET = GPUTarget("cuda", 90, 32)


@contextlib.contextmanager
def checking_launches(passed: set[Any]) -> Iterator[None]:
    """Inside `emulate()`, a launch first raises the `CompilationError` that it would raise on a GPU.

    Kernels that pass are added to `passed`, and not tried again.
    """
    launch = JITFunction.run

    @functools.wraps(launch)
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # The built-in kernels are compiled all the way by the tests.
        if kernel.fn not in passed and not str(kernel.fn.__module__).startswith("opbench."):
            try:
                _translate(kernel, args, dict(kwargs))
            except CompilationError:
                raise
            except Exception:  # no verdict on the kernel: a bad call, or a Triton whose private names differ
                pass
            passed.add(kernel.fn)
        return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with patched([(JITFunction, "run", run)]):
        yield


def _translate(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    backend = make_backend(_TARGET)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, *bound)
    translate(ASTSource(kernel, signature, constants, attributes), _TARGET, vars(options))
