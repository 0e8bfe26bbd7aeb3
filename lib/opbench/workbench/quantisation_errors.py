"""The errors of each quantisation scheme on one layer: what the format loses, and what a kernel adds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbench import jit, ops
from opbench.dispatch import Declined, OpsProxy
from opbench.dispatch.backend import Backend
from opbench.dispatch.devices import virtual_operations
from opbench.errors import describe_error
from opbench.ops.quantised import formats, quant_matmul_op, scaled_mm_op
from opbench.ops.quantised.operands import EIGHT_BIT
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.targets.cases import VIRTUAL, use_device
from opbench.tensors import total_bytes
from opbench.validation.expected import Expected
from opbench.validation.promotion import widen
from opbench.virtual.card import unsupported_in

Row = dict[str, Any]

EMULATED_PROGRAMS = 300


@dataclass(frozen=True)
class Scheme:
    op_name: str
    variant: dict[str, str]

    @property
    def op(self) -> OpsProxy:
        return getattr(ops, self.op_name)

    def arguments(self, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
        home: Any = scaled_mm_op if self.op is ops.scaled_mm else quant_matmul_op
        return home.arguments(x, weight, **self.variant)

    def weight_bytes(self, args: Sequence[Any]) -> int:
        return total_bytes(args[1:4:2] if self.op is ops.scaled_mm else args[1:5])


SCHEMES = {
    f"{operands}_{scaling}": Scheme("scaled_mm", {"operands": operands, "scaling": scaling})
    for operands in EIGHT_BIT
    for scaling in reversed(scaled_mm_op.SCALINGS)
} | {name: Scheme("quant_matmul", {"scheme": name}) for name in formats.SCHEMES}


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """The RMS of the difference over that of `exact`."""
    size = exact.norm().item()
    return (actual.double() - exact).norm().item() / size if size else math.nan


class Layer:
    """The quantised arguments of `x @ weight` under one scheme, with the error of the format itself."""

    def __init__(self, name: str, x: Tensor, weight: Tensor) -> None:
        self.scheme = SCHEMES[name]
        self.args = self.scheme.arguments(x, weight)
        self.dequantised = self.scheme.op._pytorch_fallback(*map(_in_float64, self.args))
        self.facts = {
            "scheme": name,
            "weight_bits": 8 * self.scheme.weight_bytes(self.args) / weight.numel(),
            "scheme_error": relative_error(self.dequantised, x.double() @ weight.double()),
            "rounding_error": relative_error(self.dequantised.to(x.dtype), self.dequantised),
        }


def _in_float64(arg: Any) -> Any:
    return widen(arg) if isinstance(arg, Tensor) else torch.float64 if isinstance(arg, torch.dtype) else arg


def measure(backend: str, layers: Sequence[Layer], device: str, timeout: float) -> Iterator[Row]:
    """A row for each layer whose op has this backend. One worker serves them all, unless it dies."""
    waiting = [layer for layer in layers if backend in layer.scheme.op.backends]
    while waiting:
        try:
            for row in run_in_worker(
                _job, backend, waiting[:], device, timeout=timeout, virtual=device == VIRTUAL
            ):
                yield waiting.pop(0).facts | {"backend": backend} | row
        except WorkerDied as death:
            ending = {"backend": backend, "status": death.status, "reason": death.reason}
            yield from [waiting.pop(0).facts | ending] if waiting else []


def _job(backend: str, layers: Sequence[Layer], device: str) -> Iterator[Row]:
    return (_run(backend, layer, use_device(device)) for layer in layers)


def _run(name: str, layer: Layer, device: str) -> Row:
    op, operations = layer.scheme.op, virtual_operations()
    args = [arg.to(device) if isinstance(arg, Tensor) else arg for arg in layer.args]
    backend, expected = op.backends[name], Expected(op, args)
    try:
        with jit.emulate(EMULATED_PROGRAMS) as emulation:
            out = _call(backend, args, device)
    except Declined as refusal:
        return {"status": "skipped", "reason": str(refusal)}
    except Exception as error:
        limit = unsupported_in(error)
        return {"status": "skipped" if limit else "error", "reason": limit or describe_error(error)}
    fault = expected.fault(out)
    return {
        "mode": "emulated" if emulation.launches or virtual_operations() > operations else "native",
        "status": "wrong" if fault else "ok",
        "reason": fault or "",
        "kernel_error": relative_error(out.cpu(), layer.dequantised),
    }


def _call(backend: Backend, args: Sequence[Any], device: str) -> Tensor:
    elsewhere = backend.wrong_device(torch.device(device).type)
    emulated = elsewhere and backend.executor == "triton"
    kernel = backend.loader() if emulated else backend.resolve()  # resolving would ask for a GPU
    if kernel is None or (elsewhere and not emulated):
        raise Declined(backend.failure or elsewhere)
    if reason := backend.declines(tuple(args), {}):
        raise Declined(reason)
    return kernel(*args)
