"""One draw of a case's inputs, with the reference's answer, its traffic and the memory that it needs."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.backend import Kernel
from opbench.dispatch.signatures import bind, signature_of
from opbench.errors import describe_error
from opbench.machine import host
from opbench.plots.units import format_bytes
from opbench.process.workers import in_phase
from opbench.statuses import Cause, Status
from opbench.targets.arguments import Arguments, is_real
from opbench.targets.cases import Case
from opbench.targets.objects import held_tensors
from opbench.targets.op_failures import IN_FACTORY
from opbench.tensors import distinct_bytes, is_dense
from opbench.timing.work import Forward, ForwardBackward, Inputs, copy_for_autograd, writable_alias
from opbench.validation import Expected, OutsideDomain, state, with_gradients
from opbench.validation.memory import is_out_of_memory, too_large

UPSTREAM = "the upstream gradient"
_INPUT_COPIES = 4  # two draws, the working copy, and the one that the reference is run on
_SPARE_OUTPUTS = 5  # the reference's for both draws, a checked batch, and temporaries
_SURELY_SMALL = 1 << 14  # the product of the sizes; the meta device can take seconds to start
_MOSTLY = 0.75  # half of a ReLU's outputs are zero, and that says nothing


class NotTimed(Exception):
    """Why a row has no timing."""

    def __init__(self, status: Status, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.status, self.cause, self.reason = status, cause, reason


@dataclass(frozen=True)
class Traffic:
    """One call's work. Ops declare their forward; backward's bytes are the least it must move."""

    forward_bytes: float
    backward_bytes: float
    forward_flops: float | None
    rate_factor: int = 1  # how many times as fast as in the row's dtype the hardware may do these FLOPs

    @property
    def plain_flops(self) -> float | None:
        """As many FLOPs in the row's dtype as take the same time."""
        return self.forward_flops and self.forward_flops / self.rate_factor


class ReferenceRun:
    """The reference on one seed's inputs. Raises NotTimed when it or the factory rejects the case."""

    def __init__(self, proxy: OpsProxy, case: Case, backward: bool, seed: int, fresh: bool = False) -> None:
        self.proxy, self.case, self.backward = proxy, case, backward
        args = make_inputs(proxy, case, seed, fresh)
        arguments = Arguments.of(proxy, with_gradients(proxy, args) if backward else args)
        self.args = arguments.args
        outputs = self._run(arguments)
        self.output_bytes = distinct_bytes(outputs)
        self.output_types = {Tensor, torch.nn.Parameter, *map(type, outputs)}
        self.notes = {} if fresh else _degenerate(outputs)
        self.differentiable = [i for i, output in enumerate(outputs) if backward and output.requires_grad]
        leaves = [tensor for tensor in arguments.tensors.values() if tensor.requires_grad]
        if backward and not (self.differentiable and leaves):
            reason = "the op has no backward: no output depends on a differentiable input"
            raise NotTimed(Status.SKIPPED, Cause.NO_BACKWARD, reason)
        upstream = _upstream([outputs[i] for i in self.differentiable], seed) if backward else []
        self.gradient_bytes = distinct_bytes((upstream, leaves))
        self.arguments = arguments.appended(UPSTREAM, upstream)
        self.expected = self.expected_on(self.arguments)

    def _run(self, arguments: Arguments) -> list[Tensor]:
        """The output tensors. Also finds `writable`: what the op declares or the reference changes."""
        copy = copy_for_autograd(arguments)
        copy = copy.map(writable_alias, [name for name, t in copy.tensors.items() if t.requires_grad])
        try:
            with state.Guard() as guard:
                outputs = self.proxy._pytorch_fallback(*copy.args)
        except Exception as error:
            raise _rejection("the reference", error, Status.SKIPPED) from error
        self.is_random = any("random" in name for name in guard.changed)
        self.writable = {*copy.within(self.proxy.spec.mutates), *copy.differences(arguments)}
        self.writable.update(copy.reassigned())
        return held_tensors(outputs)

    def expected_on(self, arguments: Arguments) -> Expected:
        *args, upstream = arguments.args
        try:
            with state.tf32(self.case.device, allowed=False):
                return Expected(self.proxy, args, upstream if self.backward else None)
        except OutsideDomain as error:
            raise NotTimed(Status.SKIPPED, Cause.OUTSIDE_DOMAIN, str(error)) from error

    def work(self, kernel: Kernel, inputs: Inputs) -> Forward:
        return (
            ForwardBackward(kernel, inputs, self.differentiable) if self.backward else Forward(kernel, inputs)
        )

    def fault(
        self,
        answer: tuple[Any, list[Tensor] | None],
        arguments: Arguments,
        *,
        tf32: bool = False,
        expected: Expected | None = None,
    ) -> str | None:
        """What is wrong with a backend's outputs and gradients. `arguments` are as it left them."""
        for tensor in held_tensors(answer):
            if type(tensor) not in self.output_types:
                return f"returns a {type(tensor).__name__}, which could put its work off until it is read"
        try:
            with state.tf32(self.case.device, allowed=False):
                return (expected or self.expected).fault(*answer, arguments.args[:-1], tf32=tf32)
        except OutsideDomain as error:
            raise NotTimed(Status.SKIPPED, Cause.OUTSIDE_DOMAIN, str(error)) from error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise _rejection("the comparison", error, Status.SKIPPED) from error

    def traffic(self) -> Traffic:
        spec = self.proxy.spec
        operand = next(iter(self.arguments.tensors.values()), None)
        declared = self._declared("bytes_moved", spec.bytes_moved)
        return Traffic(
            distinct_bytes(held_tensors(self.args)) + self.output_bytes if declared is None else declared,
            self.gradient_bytes,
            self._declared("flops", spec.flops),
            2 if operand is not None and operand.itemsize == 1 else 1,
        )

    def _declared(self, name: str, function: Any) -> float | None:
        try:
            return _declared(name, function, self.args)
        except NotTimed:  # it may count on the op's defaults, which example arguments can leave out
            if not (signature := signature_of(self.proxy._pytorch_fallback)):
                raise
            return _declared(name, function, bind(signature, self.args, {})[0])

    def require_room(self, backends: int, processes: int) -> None:
        """Raise unless the rest of the timing fits in memory, in each of `processes`."""
        outputs = (backends + _SPARE_OUTPUTS) * (self.output_bytes + self.gradient_bytes)
        inputs = distinct_bytes(held_tensors(self.args))
        _require_room(self.case.device, processes * (_INPUT_COPIES * inputs + outputs) - inputs)


@in_phase(IN_FACTORY)
def require_room_for_inputs(proxy: OpsProxy, case: Case) -> None:
    """Raise if the inputs would not fit, by the meta device. A factory that needs values is not asked."""
    if math.prod(max(size, 1) for size in case.shape.values()) <= _SURELY_SMALL:
        return
    try:
        inputs = distinct_bytes(held_tensors(dataclasses.replace(case, device="meta").make_inputs(proxy, 0)))
    except Exception:
        return
    _require_room(case.device, _INPUT_COPIES * inputs)


def _require_room(device: str, needed: int) -> None:
    if needed > host.free_memory(device) and device != "cpu":
        torch.cuda.empty_cache()
    if needed > (free := host.free_memory(device)):
        sizes = f"needs about {format_bytes(needed)}, and {format_bytes(free)} are free"
        reason = f"too large for memory: timing and checking it {sizes}"
        raise NotTimed(Status.SKIPPED, Cause.OUT_OF_MEMORY, reason)


def _rejection(who: str, error: Exception, status: Status) -> NotTimed:
    if is_out_of_memory(error):
        return NotTimed(Status.SKIPPED, Cause.OUT_OF_MEMORY, str(too_large(error, who)))
    if status == Status.SKIPPED:
        return NotTimed(status, Cause.OUTSIDE_DOMAIN, f"{who} rejects this case: {describe_error(error)}")
    return _broken(f"{who} failed: {describe_error(error)}")


def _broken(reason: str) -> NotTimed:
    return NotTimed(Status.ERROR, Cause.BROKEN_OP, reason)


@in_phase(IN_FACTORY)
def make_inputs(proxy: OpsProxy, case: Case, seed: int, fresh: bool) -> tuple[Any, ...]:
    try:
        args = case.make_inputs(proxy, seed, fresh)
    except Exception as error:
        status = Status.SKIPPED if isinstance(error, ValueError) else Status.ERROR
        raise _rejection("the input factory", error, status) from error
    tensors = held_tensors(args)
    if tensors and all(tensor.device.type != torch.device(case.device).type for tensor in tensors):
        raise _broken(f"the input factory was asked for {case.device} and gave {tensors[0].device}")
    return Arguments(args, ()).map(lambda tensor: tensor.detach() if tensor.requires_grad else tensor).args


def _upstream(outputs: list[Tensor], seed: int) -> list[Tensor]:
    # Another seed than the factory's, or the gradient would be a copy of the first input.
    generator = torch.Generator(outputs[0].device).manual_seed(seed + 0x9E3779B9)
    return [
        torch.randn(o.shape, dtype=o.dtype, device=outputs[0].device, generator=generator).to(o.device)
        for o in outputs
    ]


def _degenerate(outputs: list[Tensor]) -> dict[str, str]:
    """A note if the outputs are mostly zero, or not all finite. A kernel may stop early at such values."""
    reals = [output.detach() for output in outputs if is_real(output) and is_dense(output)]
    count = sum(output.numel() for output in reals)
    zeros = count - sum(int(output.count_nonzero()) for output in reals)
    not_finite = count - sum(int(output.isfinite().count_nonzero()) for output in reals)
    found = [f"{zeros / count:.0%} of the output is zero"] if zeros > _MOSTLY * count else []
    found += [f"{100 * not_finite / count:.3g}% of the output is not finite"] if not_finite else []
    return {"degenerate_output": f"{' and '.join(found)}, so other data may take longer"} if found else {}


def _declared(name: str, function: Any, args: tuple[Any, ...]) -> float | None:
    if function is None:
        return None
    try:
        value = float(function(*args))
    except Exception as error:
        raise _broken(f"the op's {name} function failed: {describe_error(error)}") from error
    if not 0 <= value < math.inf:
        raise _broken(f"the op's {name} function gave {value}")
    return value
