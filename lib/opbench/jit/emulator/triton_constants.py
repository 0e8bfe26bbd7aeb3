"""The global values that a Triton kernel compiles in. Triton's key lacks some, such as `config.SCALE`."""

from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl

_PLAIN = (bool, int, float, str, type(None), tl.dtype)


def constants_of(kernel: Callable[..., Any]) -> list[str]:
    """`name=value` for each plain value that the kernel, or a function that it calls, may name."""
    seen = set()

    def named(code: CodeType, variables: Mapping[str, Any], prefix: str) -> Iterator[str]:
        if str(variables.get("__name__")).partition(".")[0] == "triton":
            return
        for name in sorted(variables.keys() & code.co_names):
            value = variables[name]
            if _is_plain(value):
                yield f"{prefix}{name}={value!r}"
            elif (code, id(value)) not in seen:
                seen.add((code, id(value)))
                if isinstance(value, ModuleType | type):
                    yield from named(code, vars(value), f"{prefix}{name}.")
                elif isinstance(function := getattr(value, "fn", None), FunctionType):  # under `triton.jit`
                    yield from named(function.__code__, function.__globals__, f"{prefix}{name}:")

    return list(named(kernel.__code__, kernel.__globals__, ""))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tl.constexpr):
        return _is_plain(value.value)
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)
