"""What it costs when a worker dies in an op's file, input factory or reference.

A hang or a lack of memory on the op's first case ends the op. A later hang costs only the cases like it.
"""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from opbench.errors import LoadError, LoadStopped, UsageError
from opbench.process.workers import WorkerDied, run_in_worker, set_phase
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments
from opbench.targets.cases import Case, label
from opbench.targets.error_locations import line_in_stack
from opbench.targets.op_failures import IN_FACTORY, IN_LOADING, IN_REFERENCE, OpFailure, in_brackets
from opbench.targets.target import Target

Shape = Mapping[str, int]

PLAIN = ""  # the kind of call that passes the factory's arguments as they are
COSTLY = {Cause.TIMEOUT: "hung", Cause.OUT_OF_MEMORY: "ran out of memory"}
_LARGE = 1 << 20  # the product of the sizes


def load_error(source: str, death: WorkerDied) -> UsageError:
    """The error for a worker that died while it loaded `source`. A LoadError, unless the machine did it."""
    if death.cause in (Cause.DISK_FULL, Cause.TERMINATED):
        return LoadStopped(f"cannot load {source}: {death.reason}")
    line, detail = line_in_stack(death.stack), _detail(death)
    return LoadError(f"cannot load {source}{in_brackets(line)}: {detail}", detail, line, death.status)


def failure_of(death: WorkerDied) -> OpFailure:
    """The failure for a death in the factory, or else in the reference."""
    what = f"{IN_FACTORY if death.phase == IN_FACTORY else IN_REFERENCE} {COSTLY.get(death.cause, 'crashed')}"
    return OpFailure.of(death.status, Cause.REFERENCE_CRASH, what, _detail(death), line_in_stack(death.stack))


def _detail(death: WorkerDied) -> str:
    advice = " (if it is only slow, raise `timeout`)" if death.cause == Cause.TIMEOUT else ""
    return death.reason.replace(death.summary, death.summary + advice, 1)


def is_costly(death: WorkerDied) -> bool:
    """Whether the factory or the reference hung, or ran out of memory."""
    return death.phase in (IN_FACTORY, IN_REFERENCE) and death.cause in COSTLY


def ends_op(target: Target, death: WorkerDied, *, on_first_case: bool) -> bool:
    """Whether nothing more of the op is to run after this death. If so, it becomes the op's failure."""
    state = target.state
    if death.phase == IN_LOADING and isinstance(error := load_error(target.name, death), LoadError):
        state.failure = OpFailure.of_loading(error)
    elif is_costly(death) and on_first_case and not state.has_answered:
        state.failure = failure_of(death)
    return state.failure is not None


def is_large(default: Shape) -> bool:
    """Whether the user may give smaller shapes because this one is too much for the machine."""
    return _volume(default) > _LARGE


def _answer(target: Target, case: Case) -> Iterator[None]:
    """In a worker: call the factory and the reference. An exception is an answer too."""
    proxy = target.load()
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        set_phase(IN_FACTORY)
        arguments = Arguments.of(proxy, case.make_inputs(proxy, 0)).copy()
        set_phase(IN_REFERENCE)
        proxy._pytorch_fallback(*arguments.args)
    yield


@dataclass(frozen=True)
class _Hang:
    case: Case
    kind: str
    in_any_dtype: bool
    failure: OpFailure


class Deaths:
    """The deaths in one op's checks, timings or profiles. `asked` are the shapes that the user gave.

    A call's `kind` is PLAIN, or names what else the reference is put through: a probe or a direction.
    """

    def __init__(self, target: Target, asked: Iterable[Shape]) -> None:
        self.target, default = target, target.probed_shape
        self.first_shape = min([default, *asked], key=_volume) if is_large(default) else default
        self._answered: set[tuple[str, ...]] = set()
        self._passed: set[tuple[str, ...]] = set()
        self._hangs: list[_Hang] = []

    def try_first_case(self, start: Case, kind: str, timeout: float) -> None:
        """Try the op on its first case, unless the work that begins with `start` does so anyway."""
        target, state = self.target, self.target.state
        is_builtin = target.proxy is not None and target.source == target.name
        if is_builtin or state.has_answered or state.failure or self._is_first(start, kind):
            return
        case = Case.on(start.place, start.op, start.dtype, self.first_shape, start.variant)
        try:
            list(run_in_worker(_answer, target, case, timeout=timeout, virtual=case.virtual))
        except WorkerDied as death:
            ends_op(target, death, on_first_case=True)
        except UsageError:  # the work itself will meet it
            return
        else:
            self.answered(case, PLAIN)

    def answered(self, case: Case, kind: str) -> None:
        self.target.state.has_answered = True
        self._answered.add(_call(case, kind))

    def passed(self, case: Case, probe: str) -> None:
        """Note that a backend passed, so the reference has done all that this probe asks of it."""
        self._passed.add((case.dtype, *_call(case, probe)))

    def has_passed(self, case: Case, probe: str) -> bool:
        return (case.dtype, *_call(case, probe)) in self._passed

    def ends_op(self, case: Case, kind: str, death: WorkerDied) -> bool:
        return ends_op(self.target, death, on_first_case=self._is_first(case, kind))

    def remember(self, case: Case, kind: str, death: WorkerDied) -> None:
        """Note a death that the cases like this one would only repeat."""
        # Memory runs out quickly, and another dtype may fit. But most probes take the default shape.
        is_default = kind == PLAIN and case.shape in (self.first_shape, self.target.probed_shape)
        if is_costly(death) and (death.cause == Cause.TIMEOUT or is_default):
            in_any_dtype = death.cause == Cause.TIMEOUT and _call(case, kind) not in self._answered
            self._hangs.append(_Hang(case, kind, in_any_dtype, failure_of(death)))

    def expected(self, case: Case, kind: str) -> OpFailure | None:
        """The earlier failure that this case would repeat, if there is one."""
        alike = [
            hang
            for hang in self._hangs
            if (hang.case.place, hang.case.variant) == (case.place, case.variant)
            and (hang.in_any_dtype or hang.case.dtype == case.dtype)
            and hang.kind in (PLAIN, kind)
        ]
        for hang in alike:
            if hang.case.shape == case.shape or self._is_first(hang.case, hang.kind):
                return hang.failure
        smaller = [
            hang
            for hang in alike
            if _fits_in(hang.case.shape, case.shape) and not _fits_in(hang.case.shape, self.first_shape)
        ]
        return smaller[0].failure if len(smaller) > 1 else None  # one may be an odd size; two are a trend

    def _is_first(self, case: Case, kind: str) -> bool:
        return kind == PLAIN and case.shape == self.first_shape


def _call(case: Case, kind: str) -> tuple[str, ...]:
    return case.place, label(case.shape), label(case.variant), kind


def _volume(shape: Shape) -> int:
    return math.prod(max(size, 1) for size in shape.values())


def _fits_in(shape: Shape, other: Shape) -> bool:
    return all(size <= other[name] for name, size in shape.items())
