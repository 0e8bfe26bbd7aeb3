"""Grow a KernelBench target's small shape back towards its file's sizes, until the solution takes it."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch

from opbench.dispatch import Declined, OpsProxy
from opbench.errors import UsageError
from opbench.jit import BuildError, emulate
from opbench.jit.emulator import session
from opbench.machine import host
from opbench.process.workers import WorkerDied, in_phase, run_in_worker, set_phase
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments
from opbench.targets.cases import VIRTUAL, Case, label
from opbench.targets.deaths import ends_op
from opbench.targets.kernelbench import Problem
from opbench.targets.op_failures import IN_FACTORY, IN_REFERENCE
from opbench.targets.sources import CANDIDATE
from opbench.targets.target import Target

Shape = dict[str, int]

_BYTES_PER_ELEMENT = 64  # of a forward pass, with its copies and the float64 oracle
_MOST_PROGRAMS = 2000  # of an emulated launch
_MOST_CRASHES = 4


def grow_small_shape(target: Target, device: str, timeout: float) -> None:
    """Set `target.grown`. If the solution takes no size that fits in memory, the small shape stays."""
    if target.small_shape is None or target.grown or target.small_shape == target.dimensions:
        return
    best, crashed = dict(target.small_shape), list[str]()
    while len(crashed) < _MOST_CRASHES and not target.state.failure:
        job = run_in_worker(
            _search, target, device, crashed, timeout, timeout=timeout, virtual=device == VIRTUAL
        )
        try:
            for best in job:  # noqa: B007 - each is smaller than the last
                continue
        except WorkerDied as death:
            ends_op(target, death, on_first_case=True)  # only the small shape has the op's own phases
            if death.cause == Cause.CRASH and death.phase not in ("", IN_FACTORY, IN_REFERENCE):
                crashed.append(death.phase)
                continue
        except UsageError:  # the check says so
            pass
        break
    target.grown.update(best)


def _search(target: Target, device: str, crashed: list[str], timeout: float) -> Iterator[Shape]:
    """Yield shapes that the solution takes, the smallest last."""
    proxy, deadline = target.load(), time.monotonic() + timeout
    problem, small = proxy.spec.inputs, dict(target.probed_shape)
    assert isinstance(problem, Problem)

    def takes(shape: Shape) -> bool:
        name, case = (
            str(hash(tuple(shape.values()))),
            Case.on(device, target.name, target.dtypes[0], shape, {}),
        )
        if name in crashed or (shape != small and time.monotonic() > deadline):
            return False
        room = host.free_memory("cpu" if case.virtual else case.device) // _BYTES_PER_ELEMENT
        if shape != small and problem.elements(shape) > room:
            return False
        set_phase(name)
        return _runs(proxy, case, name if shape != small else "")

    with contextlib.suppress(BuildError), warnings.catch_warnings(action="ignore"):  # no size mends that
        yield from _smallest(small, target.dimensions, takes)


def _runs(proxy: OpsProxy, case: Case, phase: str) -> bool:
    """Whether both run. A launch too large to emulate counts, since the solution got that far.

    A `phase` replaces those of the factory and the reference.
    """
    emulation = emulate(_MOST_PROGRAMS) if case.device == "cpu" else session.budget(_MOST_PROGRAMS)
    with emulation if case.device == "cpu" or case.virtual else contextlib.nullcontext(), torch.no_grad():
        try:
            solution = proxy.backends[CANDIDATE].loader()
            with in_phase(phase or IN_FACTORY):
                arguments = Arguments.of(proxy, case.make_inputs(proxy, 0))
            with in_phase(phase or IN_REFERENCE):
                _call(proxy._pytorch_fallback, arguments, case.device)
            _call(solution, arguments, case.device)
        except BuildError:
            raise
        except Exception as error:
            return isinstance(error, Declined)
    return True


def _call(function: Callable[..., object], arguments: Arguments, device: str) -> None:
    function(*arguments.copy().args)
    if device != "cpu":
        torch.cuda.synchronize(device)


def _smallest(small: Shape, full: Mapping[str, int], takes: Callable[[Shape], bool]) -> Iterator[Shape]:
    tried: dict[str, bool] = {}

    def once(shape: Shape) -> bool:
        return tried[label(shape)] if label(shape) in tried else tried.setdefault(label(shape), takes(shape))

    if (shape := next(filter(once, _larger(small, full)), None)) is None:
        return
    yield shape
    for name in shape:  # back down, as far as each size goes alone
        for size in sorted(size for size in _halvings(full[name], small[name]) if size < shape[name]):
            if once(shape | {name: size}):
                yield (shape := shape | {name: size})
                break


def _larger(small: Shape, full: Mapping[str, int]) -> Iterator[Shape]:
    """From `small` up to `full`: under a rising ceiling, each size alone and then all of them."""
    yield small
    sizes = {name: _halvings(full[name], small[name]) for name in small}
    for ceiling in sorted({size for each in sizes.values() for size in each}):
        raised = {n: max(size for size in sizes[n] if size <= max(ceiling, small[n])) for n in small}
        yield from (small | {name: raised[name]} for name in reversed(small))
        yield raised


def _halvings(size: int, least: int) -> list[int]:
    return [size >> shift for shift in range(size.bit_length() + 1) if size >> shift >= least]
