"""The base class of C++ and CUDA kernels: a source, a signature and template instances."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from opbench.jit.errors import BuildError, KernelFault
from opbench.jit.origin import find_origin
from opbench.jit.signature import Signature
from opbench.jit.source import INCLUDE, Source, as_source, flatten

Template = tuple[Any, ...]

PLAIN_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}


def address_of(function: Any) -> int:
    """The address of a function of ctypes."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class SourceKernel:
    _type_names: ClassVar[Mapping[torch.dtype, str]]

    def __init__(
        self,
        source: Source,
        name: str,
        signature: str,
        *,
        templates: Iterable[Any] = ((),),
        flags: Sequence[str] = (),
    ) -> None:
        """Nothing is compiled until `build()` or the first call.

        Args:
            source: a path, or the source text.
            name: the function, which returns void.
            signature: its C parameters, such as "const float* x, float* out, int64_t n".
                The compiler checks them against the function.
            templates: for a function template, the arguments of each instance to build, as tuples of
                dtypes, ints, bools or C++ text. A call picks one with `template=`.
            flags: extra compiler options.
        """
        if isinstance(flags, str):
            raise TypeError(f"flags must be a list of options, as in [{flags!r}]")
        self.name = name
        self._source = as_source(source)
        self._origin = find_origin(self._source) if isinstance(self._source, str) else None
        self._signature = Signature(name, signature)
        self._flags = tuple(flags)
        keys = [item if isinstance(item, tuple) else (item,) for item in templates]
        self._instances = {key: self._instance_name(key) for key in keys}
        self._loaded: dict[Any, Any] = {}
        self._launchers: dict[Any, Any] = {}  # by `template=`

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "instances"}
        return {**state, "_loaded": {}, "_launchers": {}}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}({', '.join(self._signature.parameters)})>"

    def _instance_name(self, template: Template) -> str:
        if not template:
            return self.name
        return f"{self.name}<{', '.join(map(self._template_argument, template))}>"

    def _template_argument(self, value: Any) -> str:
        if not isinstance(value, torch.dtype):
            return str(value).lower() if isinstance(value, bool) else str(value)
        if value not in self._type_names:
            raise ValueError(f"{value} has no C++ name here; give the template argument as text")
        return self._type_names[value]

    def _instance(self, template: Any) -> str:
        instance = self._instances.get(template if isinstance(template, tuple) else (template,))
        if instance is None:
            known = ", ".join(map(repr, self._instances))
            raise ValueError(f"{self.name} has no instance for template={template!r}; it has: {known}")
        return instance

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        """Rewrite line numbers in errors, from those of the source string to those of its cell or file."""
        try:
            yield
        except (BuildError, KernelFault) as error:
            if self._origin:
                error.args = (self._origin.translate(str(error)),)
            raise

    def _checked_text(self) -> str:
        """The whole source, followed by a check of the stated signature against each instance."""
        checks = "".join(map(self._signature.assertion, self._instances.values()))
        return f'{flatten(self._source)}{flatten(INCLUDE / "opbench/abi.h")}#line 1 "signature"\n{checks}\n'
