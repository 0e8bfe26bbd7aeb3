"""A trial: one backend under one probe on one case. Probes are written in terms of its methods."""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from opbench._compat import MissingFeature
from opbench.dispatch import Declined, OpsProxy
from opbench.errors import UsageError, describe_error
from opbench.process.workers import in_phase, set_phase
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments, copy_tensors, is_real
from opbench.targets.cases import Case, label
from opbench.targets.error_locations import describe_located
from opbench.targets.op_failures import IN_FACTORY, IN_REFERENCE
from opbench.validation import contract, memory, state
from opbench.validation.answers import samples
from opbench.validation.answers.draws import is_random_op
from opbench.validation.expected import Judge, own_nan
from opbench.validation.guards import is_guard
from opbench.validation.measures import all_finite
from opbench.validation.oracle import Oracle
from opbench.validation.passes import GRADIENT, Pass, Results, detached
from opbench.validation.rule import Fault, NoBackward, OutsideDomain, Rule

T = TypeVar("T")
Transform = Callable[[Arguments], Arguments]
UpstreamTransform = Callable[[dict[str, Tensor]], dict[str, Tensor]]

# A comparison may run the reference too, but after the backend has had its chance to do damage.
IN_BACKEND, IN_COMPARISON = "backend", "comparison"
_IN_BACKWARD = "in backward"
_IN_PLACE = "mutates=[...], if the op is in place"
REUSES_BUFFERS = "reuses_buffers=True, if that is meant to save memory"
FORWARD_ONLY_REMEDY = "backward=False"
FORWARD_ONLY = "If it is meant for inference only, register or check it with backward=False"


def unchanged(value: T) -> T:
    return value


def each_then_all(
    names: Sequence[str], *, each: bool = True, together: bool = True
) -> Iterator[Sequence[str]]:
    if each or len(names) == 1:
        yield from ([name] for name in names)
    if together and len(names) > 1:
        yield names


def device_is_usable(device: str) -> bool:
    """Whether the CUDA context still works. After an illegal access, every call fails."""
    try:
        if device != "cpu":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


class Trial:
    """Draws inputs, calls the backend and judges it. Keeps the worst `margin`, and what was left out.

    A Fault ends the probe. One that need not, such as a broken contract or a refusal, is kept in `faults`.
    """

    def __init__(
        self,
        proxy: OpsProxy,
        kernel: Callable[..., Any],
        case: Case,
        *,
        seed: int,
        rule: Rule,
        full: bool,
        backward: bool,
        poison: bool,
        defers_oracle: bool = False,
        reuses_buffers: bool = False,
        parameters: Sequence[str] = (),
        before_call: Callable[[Arguments], None] | None = None,
    ) -> None:
        self.proxy, self.kernel, self.case, self.rule, self.full = proxy, kernel, case, rule, full
        self.has_backward, self.poison, self._before_call = backward, poison, before_call
        self.reuses_buffers, self.parameters = reuses_buffers, list(parameters)  # the backend's
        self.defers_oracle = defers_oracle  # until a result is not near the reference's
        self.faults: list[Fault] = []
        self.holds: bool | None = None  # the property that the probe reports, if it does
        self.seed = zlib.crc32(f"{seed} {label(case.shape)}".encode())
        self.margin: float | None = None  # None until something has been judged
        self.oracles: dict[str, None] = {}
        self.left_out: dict[str, Cause] = {}  # by reason
        self.remark = ""
        self.backend_seconds = 0.0
        self._drawn: dict[int, Arguments] = {}

    def draw(self, number: int = 0) -> Arguments:
        """The factory's arguments. Shared, so change only copies."""
        if number not in self._drawn:
            set_phase(IN_REFERENCE)
            try:
                with state.Guard(), in_phase(IN_FACTORY):
                    args = self.case.make_inputs(self.proxy, self.seed + number, fresh=number > 0)
            except Exception as error:
                memory.raise_if_out_of_memory(error, "the input factory")
                raise OutsideDomain(f"the input factory raises {describe_error(error)}") from error
            self._drawn[number] = Arguments.of(self.proxy, args).map(Tensor.detach)
        return self._drawn[number]

    def resize(self, case: Case) -> None:
        """Draw from now on at another shape."""
        self.case, self._drawn = case, {}

    def observe(self, violation: Any) -> None:
        """Record whether the probe's property holds. `violation` is empty, or says how it does not."""
        if self.holds is not False:
            self.holds, self.remark = not violation, violation or ""

    def differentiable(self) -> list[str]:
        return self.draw().reals(self.proxy.spec.constants) if self.has_backward else []

    def expect(
        self,
        change: Transform = unchanged,
        *,
        draw: int = 0,
        wanted: Sequence[str] | None = None,
        upstream: UpstreamTransform = unchanged,
        precise: bool = True,
        reference: Callable[..., Any] | None = None,
    ) -> Judge:
        """Run the reference on the changed inputs. By default every differentiable input is `wanted`."""

        def oracle(number: int) -> Oracle:
            def make_upstream(outputs: dict[str, Tensor]) -> Mapping[str, Tensor]:
                chance = torch.Generator().manual_seed(self.seed + number + 1000)
                return upstream(
                    {
                        n: torch.randn(out.shape, generator=chance).to(out.detach())
                        for n, out in outputs.items()
                    }
                )

            inputs = self.differentiable() if wanted is None else wanted
            function = reference or self.proxy._pytorch_fallback
            return Oracle(function, change(self.draw(number)), inputs, make_upstream, precise=precise)

        def redraws() -> Iterator[Oracle]:
            for number in range(100, 108):
                with contextlib.suppress(OutsideDomain):
                    yield oracle(number)

        if reference and self.rule.verify:
            raise OutsideDomain("the op's own rule judges plain calls only")
        set_phase(IN_REFERENCE)
        expected = oracle(draw)
        _require_within_domain(expected, exact=not self.defers_oracle)
        if expected.wanted and not all(
            all_finite(value) for value in expected.usual.values() if _real(value)
        ):
            expected.no_gradients = "the reference's results are not all finite"
        elif expected.wanted and own_nan(
            expected, [GRADIENT + name for name in expected.wanted], exact=expected.has_exact
        ):
            expected.no_gradients = "the reference's gradient holds a NaN of its own"
        return Judge(expected, self.rule, redraws, self._sample, self.seed)

    def _sample(self, oracle: Oracle, count: int, gradients: bool) -> samples.Samples:
        seconds = self.backend_seconds
        with self.calling(oracle, "over many calls"):
            found = samples.collected(
                samples.calls(self.kernel, oracle, count, self.seed, gradients=gradients)
            )
        self.backend_seconds = seconds
        set_phase(IN_COMPARISON)
        return found

    @cached_property
    def _is_random_op(self) -> bool:
        return is_random_op(self.proxy, self.case)

    @contextlib.contextmanager
    def attempt(self, description: str = "", *, go_on: bool = False) -> Iterator[None]:
        """A block for one part of a probe. The probe goes on if the part cannot run, or a guard rejects it.

        With `go_on`, it does so after any fault.
        """
        known, ending = len(self.faults), None
        try:
            yield
        except (OutsideDomain, Declined) as error:
            self.leave_out(error)
        except Fault as fault:
            self.faults.append(fault)
            ending = None if go_on or is_guard(fault.__cause__) else fault
        for each in self.faults[known:] if description else ():
            each.reason = f"{description}: {each.reason}"
        if ending:
            raise self.faults.pop()

    def leave_out(self, error: BaseException) -> None:
        """Note that `error` kept a part of the probe from running."""
        prefix = "outside the domain: " if isinstance(error, OutsideDomain) else ""
        self.left_out[f"{prefix}{error}"] = memory.cause_of(error)

    def run(self, judge: Judge, *, bias: bool = False) -> Results:
        """Judge a call without gradients, then a forward and backward: kernels keep a path for each."""
        oracle = judge.oracle
        # On a GPU, the mode that poisons memory also picks other library algorithms, so both ways run.
        for poison in [False, True] if self.poison and self.case.place.startswith("cuda") else [self.poison]:
            self.poison = poison
            outputs = self.forward(judge, oracle.arguments.copy(), bias=bias).outputs
            gradients = self.train(judge, oracle.arguments.copy(), bias=bias)
        return outputs | gradients

    def train(self, judge: Judge, given: Arguments, *, bias: bool = False) -> Results:
        """Forward and backward, where the reference has a gradient. Gives the gradients."""
        if not judge.oracle.no_gradients:
            try:
                run = self.forward(judge, given, gradients=True, bias=bias)
                # A missing gradient is left to the gradient probes, so that it is not reported on every row.
                if judge.oracle.upstream.keys() <= run.differentiable().keys():
                    return self.backward(judge, run, bias=bias)
            except (OutsideDomain, Declined) as error:
                self.leave_out(error)
        return {}

    def forward(self, judge: Judge, given: Arguments, *, gradients: bool = False, bias: bool = False) -> Pass:
        """Call the backend on `given`, a copy of the judge's arguments, and judge all that it did."""
        oracle = judge.oracle
        if self._before_call:
            self._before_call(given)
        with self._evidence(oracle):
            with self.calling(oracle, "with requires_grad" if gradients else "") as guard:
                run = Pass(
                    guard.watching(self.kernel),
                    given,
                    oracle.wanted if gradients else (),
                    [*self.in_place(oracle), *self._overwritten(oracle)],
                )
            contract.require_same_structure(run.returned, oracle.first.returned)
            results = self._comparable({name: run.outputs[name] for name in oracle.outputs}, oracle)
            with self._noting(REUSES_BUFFERS if gradients else _IN_PLACE):
                self._require_inputs_untouched(oracle, run, "it", reusable=gradients)
            with self._noting():
                contract.require_no_new_aliases(run, oracle.first, exempt=self.in_place(oracle))
            self.record(judge, results, bias=bias, run=run)
        return run

    def backward(self, judge: Judge, run: Pass, *, retain: bool = False, bias: bool = False) -> Results:
        oracle = judge.oracle
        with self._evidence(oracle):
            if lost := [name for name in oracle.upstream if name not in run.differentiable()]:
                raise Fault(
                    "no gradient",
                    f"{lost[0]} has no gradient, so training would silently stop there. {FORWARD_ONLY}",
                    remedy=FORWARD_ONLY_REMEDY,
                )
            held = detached(run.outputs).items()
            outputs = {
                name: value for name, value in held if isinstance(value, Tensor) and name in oracle.outputs
            }
            outputs_before, upstream = copy_tensors(outputs), copy_tensors(oracle.upstream)
            with self.calling(oracle, _IN_BACKWARD):
                gradients = run.backward(upstream, retain=retain)
            named = "the upstream gradient of {}".format
            written = {named(name): value for name, value in upstream.items()} | outputs
            before = {named(name): value for name, value in oracle.upstream.items()} | outputs_before
            with self._noting(REUSES_BUFFERS):
                exempt = written if self.reuses_buffers else ()
                contract.require_untouched(written, before, "its backward", exempt=exempt, subject="buffers")
            with self._noting(REUSES_BUFFERS):
                self._require_inputs_untouched(oracle, run, "its backward", reusable=True)
            self.record(judge, gradients, bias=bias, run=run)
        return gradients

    def _comparable(self, results: Results, oracle: Oracle) -> Results:
        """`results`, with any in a wider dtype than the reference's noted and cast, so that it is judged."""
        for name, value in results.items():
            usual = oracle.usual[name]
            if contract.is_only_wider(value, usual):
                with self._noting():
                    contract.require_same_kind(name, value, usual)
                results[name] = value.to(usual.dtype)
        return results

    @contextlib.contextmanager
    def _noting(self, remedy: str = "") -> Iterator[None]:
        """A block for a check of the contract, whose fault does not keep the values from being judged."""
        try:
            yield
        except Fault as fault:
            fault.remedy = fault.remedy or remedy
            if not any((each.kind, each.subject) == (fault.kind, fault.subject) for each in self.faults):
                self.faults.append(fault.with_traceback(None))

    def record(self, judge: Judge, results: Results, *, bias: bool = False, run: Pass | None = None) -> None:
        set_phase(IN_COMPARISON)
        try:
            self.margin = max(judge.margin(results, bias=bias, run=run), self.margin or 0.0)
        finally:
            if judge.oracle.has_exact:
                self.oracles[judge.oracle.name] = None
        self.left_out |= judge.left_out

    def in_place(self, oracle: Oracle) -> list[str]:
        return list(dict.fromkeys([*oracle.mutated, *oracle.arguments.within(self.proxy.spec.mutates)]))

    def _lacks_backward(self, oracle: Oracle) -> bool:
        """Whether its backward raises NotImplementedError on the factory's arguments and plain gradients."""
        try:
            with state.Guard():
                drawn = self._drawn.get(0, oracle.arguments)
                run = Pass(self.kernel, drawn.copy(), self.differentiable(), self.in_place(oracle))
                run.backward({name: out.new_ones(out.shape) for name, out in run.differentiable().items()})
        except Exception as error:
            return isinstance(error, NotImplementedError)
        return False

    def _overwritten(self, oracle: Oracle) -> list[str]:
        """The inputs to pass as copies, since it writes to some, which autograd forbids on a leaf."""
        return list(oracle.wanted) if any(fault.remedy == _IN_PLACE for fault in self.faults) else []

    def _require_inputs_untouched(self, oracle: Oracle, run: Pass, by: str, *, reusable: bool) -> None:
        """A backend that `reuses_buffers` may write to the inputs that it differentiates."""
        exempt = [*self.in_place(oracle), *(oracle.wanted if reusable and self.reuses_buffers else ())]
        contract.require_untouched(run.arguments.tensors, oracle.arguments.tensors, by, exempt=exempt)
        contract.require_not_reassigned(run.arguments, by, exempt=exempt)

    @contextlib.contextmanager
    def calling(self, oracle: Oracle, when: str) -> Iterator[state.Guard]:
        """A block that calls the backend. Its exceptions and its changes of global state are faults."""
        set_phase(IN_BACKEND)
        wall, cpu = time.perf_counter(), time.process_time()
        try:
            with state.poisoned_memory() if self.poison else contextlib.nullcontext(), state.Guard() as guard:
                yield guard
                if self.case.device != "cpu":
                    torch.cuda.current_stream(self.case.device).synchronize()
        except (Declined, UsageError, MissingFeature):
            raise
        except Exception as error:
            if memory.allocation_failed(error):
                raise memory.too_large(error, "the backend") from None
            if (
                when == _IN_BACKWARD
                and isinstance(error, NotImplementedError)
                and self._lacks_backward(oracle)
            ):
                raise NoBackward(f"it refuses a backward: {describe_error(error)}") from error
            reason = f"it raises {when}{': ' if when else ''}{describe_located(error)}"
            raise Fault("error", reason, in_backward=when == _IN_BACKWARD) from error
        # A busy machine inflates the first, and many threads the second.
        self.backend_seconds += min(time.perf_counter() - wall, time.process_time() - cpu)
        changed = [name for name in guard.changed if name not in oracle.changes_state]
        if any(map(state.is_random_state, changed)) and self._is_random_op:  # it may use any generator
            changed = [name for name in changed if not state.is_random_state(name)]
        if changed:
            with self._noting():
                what = " and ".join(changed)
                raise Fault("global state", f"it changes {what}, and does not put it back", subject=what)

    @contextlib.contextmanager
    def _evidence(self, oracle: Oracle) -> Iterator[None]:
        """A block whose faults carry the arguments, and count only within the domain."""
        known, evidence = len(self.faults), {"args": oracle.arguments.args, "upstream": dict(oracle.upstream)}
        try:
            yield
        except Fault as fault:
            set_phase(IN_COMPARISON)
            _require_within_domain(oracle, exact=True)
            fault.tensors |= evidence
            raise
        finally:
            for noted in self.faults[known:]:
                noted.tensors |= evidence


def _require_within_domain(oracle: Oracle, *, exact: bool) -> None:
    if exact:
        oracle.exact  # noqa: B018 - computing it may find the input outside the domain
    if own_nan(oracle, oracle.outputs, exact=exact):
        raise OutsideDomain("the reference makes a NaN of its own")


def _real(value: Any) -> bool:
    return isinstance(value, Tensor) and is_real(value)
