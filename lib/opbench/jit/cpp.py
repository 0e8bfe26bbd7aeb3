"""C++ kernels for the CPU: built by the host compiler, called through ctypes."""

import ctypes
from typing import Any, ClassVar

import torch

from opbench.jit import host_compiler
from opbench.jit.errors import BuildError
from opbench.jit.kernel import PLAIN_TYPES, SourceKernel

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

    def build(self) -> None:
        """Compile and load now, or raise `BuildError`."""
        if self._loaded:
            return
        entries = (host_compiler.entry_point(*item) for item in enumerate(self._instances.values()))
        text = self._checked_text() + "".join(entries)
        flags = [*FLAGS, *host_compiler.cpu_flags(), *self._flags]
        with self._located():
            path = host_compiler.compile_library(self.name, text, flags)
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"{self.name} compiled but did not load: {error}") from error
        functions = {key: library[f"opbench_entry_{index}"] for index, key in enumerate(self._instances)}
        for function in functions.values():
            function.restype = ctypes.c_char_p
        self._loaded = functions

    def __call__(self, *args: Any, template: Any = ()) -> None:
        function = self._loaded.get(template) or self._function(template)
        error = function(self._signature.pack(args, True))
        if error is not None:
            raise RuntimeError(f"{self.name}: {error.decode(errors='replace')}")

    def _function(self, template: Any) -> Any:
        self._instance(template)
        self.build()
        return self._loaded[template if isinstance(template, tuple) else (template,)]
