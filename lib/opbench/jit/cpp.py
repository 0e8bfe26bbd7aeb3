"""C++ kernels for the CPU: built by the host compiler, called through the stub or else ctypes."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from opbench.dispatch import stub
from opbench.jit import host_compiler
from opbench.jit.errors import BuildError
from opbench.jit.kernel import PLAIN_TYPES, SourceKernel, address_of
from opbench.sources import on_behalf_of

# No -ffast-math: it would lose NaN and infinity, and switch denormals off for the whole process.
FLAGS = ("-O2", "-ftree-vectorize", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast")


class CppKernel(SourceKernel):
    """One C++ function, called with CPU tensors and numbers. The call releases the GIL."""

    _type_names: ClassVar = {
        **PLAIN_TYPES,
        torch.int64: "__INT64_TYPE__",
        torch.float16: "opbench::Float16",
        torch.bfloat16: "opbench::BFloat16",
    }

    def __call__(self, *args: Any, template: Any = ()) -> None:
        self.instances[template](*args)

    @functools.cached_property
    def instances(self) -> Mapping[Any, Callable[..., None]]:
        """Each `template=`'s instance as a plain function, which is quicker to call. Built on first need."""
        return _Instances(self)

    def build(self) -> None:
        """Compile and load now, or raise `BuildError`."""
        if self._loaded:
            return
        entries = (host_compiler.entry_point(*item) for item in enumerate(self._instances.values()))
        flags = [*FLAGS, *host_compiler.cpu_flags(), *self._flags]
        with self._located(), on_behalf_of(self):
            text = self._checked_text() + "".join(entries)
            path = host_compiler.compile_library(self.name, text, flags)
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"{self.name} compiled but did not load: {error}") from error
        functions = {key: library[f"opbench_entry_{index}"] for index, key in enumerate(self._instances)}
        for function in functions.values():
            function.restype = ctypes.c_char_p
        stub.load()
        self._loaded = functions

    def _launcher(self, template: Any) -> Callable[..., None]:
        self._instance(template)
        self.build()
        function = self._loaded[template if isinstance(template, tuple) else (template,)]
        name, signature = self.name, self._signature

        def launch(*args: Any) -> None:
            if (error := function(signature.pack(args, True))) is not None:
                raise RuntimeError(f"{name}: {error.decode(errors='replace')}")

        compiled = stub.load()
        return (
            compiled.cpp_launcher(*signature.for_stub, address_of(function), name, launch)
            if compiled
            else launch
        )


class _Instances(dict[Any, Callable[..., None]]):
    def __init__(self, kernel: CppKernel) -> None:
        self._kernel = kernel

    def __missing__(self, template: Any) -> Callable[..., None]:
        return self.setdefault(template, self._kernel._launcher(template))
