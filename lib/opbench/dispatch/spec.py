"""What an op declares about itself, for validation and timing."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opbench.dispatch.signatures import signature_of

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class OpSpec:
    """See `opbench.op` for the fields."""

    inputs: Callable[..., Any] | None = None
    variants: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    pinned: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    replaces: Mapping[Callable[..., Any], Callable[..., Any] | None] = field(default_factory=dict)
    rule: Any = None
    flops: Callable[..., float] | None = None
    bytes_moved: Callable[..., float] | None = None
    bucket: Callable[..., str] | None = None
    batch_rule: Callable[..., Any] | None = None  # set by `register_batch_rule`
    states_dtypes: bool = True  # False for a lone candidate, where `dtypes` is opbench's guess
    note: str = ""  # how a lone candidate is compared, where that is not the usual way

    def __post_init__(self) -> None:
        if self.inputs is not None and not callable(self.inputs):
            raise TypeError(
                f"inputs must be a function (dtype, device, ...), not {type(self.inputs).__name__}"
            )
        for name, values in self.variants.items():
            if not isinstance(values, (list, tuple)) or not values:
                raise ValueError(f"variant {name!r} needs a list of values, not {values!r}")
            if self.inputs is not None and not _takes_keyword(self.inputs, name):
                raise ValueError(f"variant {name!r} is not a keyword of the input factory")

    @property
    def dimensions(self) -> dict[str, int]:
        """The factory's keywords with int defaults. A bool or a variant is never a dimension."""
        if self.inputs is None:
            return {}
        parameters = list(inspect.signature(self.inputs).parameters.values())[2:]
        return {
            p.name: p.default for p in parameters if type(p.default) is int and p.name not in self.variants
        }

    def require_arguments_of(self, reference: Callable[..., Any]) -> None:
        signature = signature_of(reference)
        kinds = {parameter.kind for parameter in signature.parameters.values()} if signature else set()
        if inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
            return  # it takes any name
        for option in ("pinned", "constants", "mutates"):
            for name in getattr(self, option):
                if name not in argument_names(reference):
                    known = ", ".join(argument_names(reference))
                    raise ValueError(f"{option} names {name!r}, but the op's arguments are: {known}")


def argument_names(function: Callable[..., Any]) -> list[str]:
    parameters = signature.parameters.values() if (signature := signature_of(function)) else ()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _takes_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
