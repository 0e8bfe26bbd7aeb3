"""The first stage of Triton's compiler, which rejects much that its interpreter accepts. Needs no GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from triton import CompilationError, JITFunction

from opbench._compat import MissingFeature
from opbench._compat.triton_internals import GPUTarget
from opbench._compat.validation import triton_source
from opbench.jit.emulator.patching import patched
from opbench.virtual.triton_kernels import translate


@contextlib.contextmanager
def checking_launches(passed: set[Any], leave_out: Callable[[Exception], None]) -> Iterator[None]:
    """Inside `emulate()`, a launch first raises the `CompilationError` that it would raise on a GPU.

    Kernels that pass are added to `passed`, and not tried again. `leave_out` is told if this Triton
    cannot be asked.
    """
    launch = JITFunction.run

    @functools.wraps(launch)
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # The built-in kernels are compiled all the way by the tests.
        if kernel.fn not in passed and not str(kernel.fn.__module__).startswith("opbench."):
            try:
                target = GPUTarget("cuda", 90, 32)
                source, options = triton_source(kernel, target, *args, **kwargs)
                translate(source, target, options)
            except CompilationError:
                raise
            except MissingFeature as error:
                leave_out(error)
            except Exception:  # a bad call, which the launch below reports
                pass
            passed.add(kernel.fn)
        return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with patched([(JITFunction, "run", run)]):
        yield
