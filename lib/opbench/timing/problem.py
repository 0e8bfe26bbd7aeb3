"""The reference's side of a timing: inputs, the right answer, and how much work that is."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.backend import Kernel
from opbench.dispatch.signatures import bind, signature_of
from opbench.dispatch.spec import argument_names
from opbench.errors import describe_error
from opbench.machine import host
from opbench.plots.units import format_bytes
from opbench.targets.cases import Case
from opbench.tensors import map_tensors, tensors_in
from opbench.timing.arguments import Arguments, distinct_bytes
from opbench.timing.work import Forward, ForwardBackward, Inputs, writable_alias
from opbench.validation import Expected, OutsideDomain, state, with_gradients
from opbench.validation.memory import is_out_of_memory, too_large

_INPUT_COPIES = 3  # the original, the working copy, and the fresh values
_SPARE_OUTPUTS = 3  # the reference's, and temporaries
_SURELY_SMALL = 1 << 14  # the product of the sizes; the meta device can take seconds to start


class NotTimed(Exception):
    """Why a row has no timing."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


@dataclass(frozen=True)
class Traffic:
    """One call's work. Ops declare their forward; backward's bytes are the least it must move."""

    forward_bytes: float
    backward_bytes: float
    forward_flops: float | None
    pace: int = 1  # how many times as fast as in the row's dtype the hardware may do these FLOPs

    @property
    def plain_flops(self) -> float | None:
        """As many FLOPs in the row's dtype as take the same time."""
        return self.forward_flops and self.forward_flops / self.pace


class Problem:
    """One case on one seed. Raises NotTimed when the factory or the reference will not have it."""

    def __init__(self, proxy: OpsProxy, case: Case, backward: bool, seed: int, fresh: bool = False) -> None:
        self.proxy, self.backward, self.device = proxy, backward, case.device
        self.names = argument_names(proxy._pytorch_fallback)
        args = _make_inputs(proxy, case, seed, fresh)
        self.arguments = Arguments(with_gradients(proxy, args) if backward else args)
        outputs = self._run_reference()
        self.output_bytes = distinct_bytes(outputs)
        self.output_types = {Tensor, torch.nn.Parameter, *map(type, outputs)}
        self.differentiable = [i for i, output in enumerate(outputs) if backward and output.requires_grad]
        if backward:
            if not (self.differentiable and self.arguments.leaves):
                raise NotTimed(
                    "skipped", "the op has no backward: no output depends on a differentiable input"
                )
            upstream = _upstream([outputs[i] for i in self.differentiable], seed)
            self.arguments = Arguments(self.arguments.args, upstream)
        try:
            with state.tf32(self.device, allowed=False):
                self.expected = Expected(
                    proxy, self.arguments.args, self.arguments.upstream if backward else None
                )
        except OutsideDomain as error:
            raise NotTimed("skipped", str(error)) from error

    def _run_reference(self) -> list[Tensor]:
        """Its output tensors. Also finds `writable`: what the op declares or the reference changes."""
        copy = self.arguments.copy()
        args = map_tensors(lambda t: writable_alias(t) if t.requires_grad else t, copy.args)
        try:
            with state.Guard():
                outputs = self.proxy._pytorch_fallback(*args)
        except Exception as error:
            raise _rejection("the reference", error, "skipped") from error
        positions = range(len(copy.tensors))
        declared = {i for i in positions if copy.name(i, self.names) in self.proxy.spec.mutates}
        self.writable = declared | copy.differences(self.arguments)
        return tensors_in(outputs)

    def work(self, kernel: Kernel, inputs: Inputs) -> Forward:
        return (
            ForwardBackward(kernel, inputs, self.differentiable) if self.backward else Forward(kernel, inputs)
        )

    def fault(
        self, outputs: Any, gradients: list[Tensor] | None, args: tuple[Any, ...], *, tf32: bool = False
    ) -> str | None:
        """What is wrong with a backend's answer, if anything. `args` are as it left them."""
        for tensor in tensors_in((outputs, gradients)):
            if type(tensor) not in self.output_types:
                return f"returns a {type(tensor).__name__}, which could put its work off until it is read"
        try:
            with state.tf32(self.device, allowed=False):
                return self.expected.fault(outputs, gradients, args, tf32=tf32)
        except OutsideDomain as error:
            raise NotTimed("skipped", str(error)) from error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise NotTimed("skipped", str(too_large(error, "the comparison"))) from error

    def traffic(self) -> Traffic:
        args, spec = self.arguments.args, self.proxy.spec
        operand = next(iter(self.arguments.tensors), None)
        declared = self._declared("bytes_moved", spec.bytes_moved)
        return Traffic(
            distinct_bytes(args) + self.output_bytes if declared is None else declared,
            distinct_bytes((self.arguments.upstream, self.arguments.leaves)),
            self._declared("flops", spec.flops),
            2 if operand is not None and operand.itemsize == 1 else 1,
        )

    def _declared(self, name: str, function: Any) -> float | None:
        try:
            return _declared(name, function, self.arguments.args)
        except NotTimed:  # it may count on the op's defaults, which example arguments can leave out
            if not (signature := signature_of(self.proxy._pytorch_fallback)):
                raise
            return _declared(name, function, bind(signature, self.arguments.args, {})[0])

    def require_room(self, device: str, backends: int) -> None:
        inputs = distinct_bytes(self.arguments.args)
        outputs = self.output_bytes + distinct_bytes((self.arguments.upstream, self.arguments.leaves))
        _require_room(device, (_INPUT_COPIES - 1) * inputs + (backends + _SPARE_OUTPUTS) * outputs)


def require_room_for_inputs(proxy: OpsProxy, case: Case) -> None:
    """Allocates nothing. A factory that needs real values cannot be asked, and is simply tried."""
    if math.prod(max(size, 1) for size in case.shape.values()) <= _SURELY_SMALL:
        return
    try:
        inputs = distinct_bytes(dataclasses.replace(case, device="meta").make_inputs(proxy, 0))
    except Exception:
        return
    _require_room(case.device, (_INPUT_COPIES + 1) * inputs)


def _require_room(device: str, needed: int) -> None:
    if needed > host.free_memory(device) and device != "cpu":
        torch.cuda.empty_cache()
    if needed > (free := host.free_memory(device)):
        sizes = f"needs about {format_bytes(needed)}, and {format_bytes(free)} are free"
        raise NotTimed("skipped", f"too large for memory: timing and checking it {sizes}")


def _rejection(who: str, error: Exception, status: str) -> NotTimed:
    if is_out_of_memory(error):
        return NotTimed("skipped", str(too_large(error, who)))
    verb = "rejects this case" if status == "skipped" else "failed"
    return NotTimed(status, f"{who} {verb}: {describe_error(error)}")


def _make_inputs(proxy: OpsProxy, case: Case, seed: int, fresh: bool) -> tuple[Any, ...]:
    try:
        args = case.make_inputs(proxy, seed, fresh)
    except Exception as error:
        status = "skipped" if isinstance(error, ValueError) else "error"
        raise _rejection("the input factory", error, status) from error
    tensors = tensors_in(args)
    if tensors and all(tensor.device.type != torch.device(case.device).type for tensor in tensors):
        raise NotTimed("error", f"the input factory was asked for {case.device} and gave {tensors[0].device}")
    return map_tensors(lambda tensor: tensor.detach() if tensor.requires_grad else tensor, args)


def _upstream(outputs: list[Tensor], seed: int) -> list[Tensor]:
    # Another seed than the factory's, or the gradient would be a copy of the first input.
    generator = torch.Generator(outputs[0].device).manual_seed(seed + 0x9E3779B9)
    return [
        torch.randn(o.shape, dtype=o.dtype, device=outputs[0].device, generator=generator).to(o.device)
        for o in outputs
    ]


def _declared(name: str, function: Any, args: tuple[Any, ...]) -> float | None:
    if function is None:
        return None
    try:
        value = float(function(*args))
    except Exception as error:
        raise NotTimed("error", f"the op's {name} function failed: {describe_error(error)}") from error
    if not 0 <= value < math.inf:
        raise NotTimed("error", f"the op's {name} function gave {value}")
    return value
