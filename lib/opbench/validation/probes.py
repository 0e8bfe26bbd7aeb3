"""The probes. Each takes a Trial, and raises a Fault if the backend goes wrong."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opbench.dispatch import Declined
from opbench.harness.cases import label
from opbench.validation import contract
from opbench.validation.arguments import Arguments, copy_tensors, is_real, same_bits
from opbench.validation.expected import Judge
from opbench.validation.footprint import Footprint
from opbench.validation.layouts import LAYOUTS, Layout, scalar_expanded
from opbench.validation.measures import size_of
from opbench.validation.passes import GRADIENT, detached
from opbench.validation.rule import Fault, OutsideDomain
from opbench.validation.trial import Trial
from opbench.validation.values import VALUES

Probe = Callable[[Trial], None]

HUGE_ELEMENTS = 2**31


def plain(trial: Trial) -> None:
    trial.run(trial.expect(), bias=True)


def _each_then_all(
    names: Sequence[str], *, each: bool = True, together: bool = True
) -> Iterator[Sequence[str]]:
    if each or len(names) == 1:
        yield from ([name] for name in names)
    if together and len(names) > 1:
        yield names


def _laid_out(layout: Layout, tensor: Tensor) -> Tensor:
    result = layout(tensor) if tensor.layout == torch.strided else None
    return tensor if result is None else result


def layout_probe(kind: str, trial: Trial) -> None:
    arguments, spec = trial.draw(), trial.proxy.spec
    names = arguments.reals((*spec.pinned, *spec.mutates)) if kind == "expanded" else list(arguments.tensors)
    for description, layout in LAYOUTS[kind].items():
        changed = [name for name in names if _laid_out(layout, t := arguments.tensors[name]) is not t]
        # One at a time finds a kernel that uses one argument's strides for another.
        for chosen in _each_then_all(changed, each=trial.full):
            with trial.attempt(f"{' and '.join(chosen)} {description}"):
                trial.run(
                    trial.expect(partial(Arguments.map, change=partial(_laid_out, layout), names=chosen))
                )


def value_probe(kind: str, trial: Trial) -> None:
    arguments = trial.draw()
    names = [name for name in arguments.reals(trial.proxy.spec.pinned) if arguments.tensors[name].numel()]
    special = kind in ("masked", "nan")
    for number, (description, change) in enumerate(VALUES[kind].items()):
        # The most extreme scales, multiplied together, leave the range where float32 means anything.
        together = not special and not (kind in ("huge", "tiny") and number > 0)
        for chosen in _each_then_all(names, together=together):
            with trial.attempt(f"{' and '.join(chosen)} {description}"):
                # Where autograd puts NaN is an accident of how the reference is written.
                wanted: list[str] | None = [] if kind == "nan" else None
                judge = trial.expect(partial(Arguments.map, change=change, names=chosen), wanted=wanted)
                if kind in ("large", "huge", "large_mean"):
                    _require_headroom(judge)
                trial.run(judge)
        if not trial.full:
            return


def _require_headroom(judge: Judge) -> None:
    """Near the end of the dtype's range, sound code may overflow on the way to a result that fits."""
    oracle = judge.oracle
    for name, usual in oracle.usual.items():
        if not (isinstance(usual, Tensor) and is_real(usual)):
            continue
        exact = oracle.exact[name]
        if (
            size_of(exact, where=exact.isfinite() & (usual != torch.finfo(usual.dtype).min)).peak
            > torch.finfo(usual.dtype).max / 4
        ):
            if not name.startswith(GRADIENT):
                raise OutsideDomain(f"the reference's {name} nears the end of its dtype's range")
            oracle.no_gradients = "the reference's gradient nears the end of its dtype's range"


def _with_gradients(trial: Trial, judge: Judge) -> Judge:
    if not trial.has_backward:
        raise Declined("it is declared forward-only")
    if judge.oracle.no_gradients:
        raise OutsideDomain(judge.oracle.no_gradients)
    return judge


def _differentiate(trial: Trial, judge: Judge) -> None:
    margin = trial.margin
    try:
        run = trial.forward(_with_gradients(trial, judge), judge.oracle.arguments.copy(), gradients=True)
        trial.backward(judge, run)
    except Declined:
        trial.margin = margin  # a forward alone is no pass for a gradient probe
        raise


def all_gradients(trial: Trial) -> None:
    _differentiate(trial, trial.expect())


def partial_gradients(trial: Trial) -> None:
    names = trial.differentiable()
    outputs = list(_with_gradients(trial, trial.expect()).oracle.upstream)
    subsets = [[name] for name in names] if len(names) > 1 else []
    subsets += [[other for other in names if other != name] for name in names] if len(names) > 2 else []
    for wanted in subsets:
        with trial.attempt(f"requires_grad on {' and '.join(wanted)} only"):
            _differentiate(trial, trial.expect(wanted=wanted))
    for output in outputs if len(outputs) > 1 else ():
        with trial.attempt(f"backward from {output} only"):
            _differentiate(trial, trial.expect(upstream=partial(_only, output)))


def _only(name: str, upstream: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: upstream[name]}


def two_forwards(trial: Trial) -> None:
    judges = [_with_gradients(trial, trial.expect(draw=number)) for number in range(2)]
    runs = [trial.forward(judge, judge.oracle.arguments.copy(), gradients=True) for judge in judges]
    try:
        for judge, run in zip(judges, runs, strict=True):
            trial.backward(judge, run)
    except Fault as fault:
        fault.cause = f"with two forwards before the backward: {fault.cause}"
        raise


def backward_twice(trial: Trial) -> None:
    judge = _with_gradients(trial, trial.expect())
    run = trial.forward(judge, judge.oracle.arguments.copy(), gradients=True)
    for which in ("first", "second"):
        try:
            trial.backward(judge, run, retain=True)
        except Fault as fault:
            if fault.kind == "error":  # had a plain backward raised too, `gradient.all` would report it
                raise Declined(f"it refuses to keep its graph: {fault.cause}") from fault
            fault.cause = f"the {which} backward with retain_graph: {fault.cause}"
            raise


def upstream_probe(kind: str, trial: Trial) -> None:
    usual = _with_gradients(trial, trial.expect()).oracle.upstream
    layouts = LAYOUTS[kind] | ({"expanded from one number": scalar_expanded} if kind == "expanded" else {})
    for description, layout in layouts.items():
        changed = [name for name, gradient in usual.items() if layout(gradient) is not None]
        for chosen in _each_then_all(changed, each=trial.full):
            with trial.attempt(f"the upstream gradient {description}"):
                _differentiate(trial, trial.expect(upstream=partial(_lay_out_upstream, layout, chosen)))


def _lay_out_upstream(
    layout: Layout, chosen: Sequence[str], upstream: dict[str, Tensor]
) -> dict[str, Tensor]:
    return upstream | {name: _laid_out(layout, upstream[name]) for name in chosen}


def repeat(trial: Trial) -> None:
    trial.poison = False  # deterministic mode would hide a race in a library kernel
    judge = trial.expect()
    calls = 16 if trial.full else 3
    for call in range(calls):
        try:
            trial.run(judge)
        except Fault as fault:
            if call:
                fault.kind, fault.cause = (
                    "flaky",
                    f"right at first, but on repeat {call} of the same call: {fault.cause}",
                )
            raise


def stale(trial: Trial) -> None:
    """New values at the old addresses, an argument at a time. Earlier results must outlive later calls."""
    current = trial.draw()
    judge = trial.expect(wanted=[])
    live = current.copy()
    if judge.oracle.mutated or trial.proxy.spec.mutates:
        trial.forward(judge, live)
        earlier = {}
    else:
        results = detached(trial.forward(judge, live).outputs)
        inputs = {t.untyped_storage().data_ptr() for t in live.tensors.values() if t.layout == torch.strided}
        earlier = {
            n: t
            for n, t in results.items()
            if isinstance(t, Tensor) and t.untyped_storage().data_ptr() not in inputs
        }
    as_returned = copy_tensors(earlier)
    steps = [(1, [name]) for name in current.reals(trial.proxy.spec.pinned)] + [(2, list(current.tensors))]
    for number, names in steps:
        with trial.attempt(f"after {' and '.join(names)} changed in place"):
            fresh = trial.draw(number)
            current = current.copy()
            if not _overwrite(current, fresh, names) or not _overwrite(
                live, current, list(current.tensors), only_changed=True
            ):
                continue
            trial.forward(trial.expect(lambda _, now=current: now, wanted=[]), live)  # type: ignore[misc]
    try:
        contract.require_untouched(earlier, as_returned, "a later call")
    except Fault as fault:
        raise Fault(
            "aliasing", f"it reuses the memory of its results: {fault.cause}", excess=fault.excess
        ) from None


def _overwrite(
    target: Arguments, source: Arguments, names: Sequence[str], *, only_changed: bool = False
) -> bool:
    """False where the factory's tensors cannot be written: sparse, expanded, or of a size that varies."""
    for name in names:
        old, new = target.tensors[name], source.tensors.get(name)
        if new is None or old.shape != new.shape or old.layout != torch.strided:
            return False
        if only_changed and same_bits(old, new):
            continue
        if any(stride == 0 and size > 1 for size, stride in zip(old.shape, old.stride(), strict=True)):
            return False
        old.copy_(new)
    return True


def grad_modes(trial: Trial) -> None:
    """Every call is watched for changes of global state. This adds one with grad mode on and unneeded."""
    kernel = trial.kernel

    def with_grad_mode(*args: object) -> object:
        with torch.enable_grad():
            result = kernel(*args)
            still_on = torch.is_grad_enabled()
        torch.set_grad_enabled(not still_on)  # hand the change on to the guard, which expects it off
        return result

    judge = trial.expect(wanted=[])
    trial.forward(judge, judge.oracle.arguments.copy())
    trial.kernel = with_grad_mode
    trial.forward(judge, judge.oracle.arguments.copy())


def side_stream(trial: Trial) -> None:
    """The inputs arrive late on a side stream. A kernel launched on any other stream reads them too early."""
    judge = trial.expect(wanted=[])
    trial.forward(judge, judge.oracle.arguments.copy())  # compiles, so that the launch below is prompt
    kernel = trial.kernel

    def on_side_stream(*args: object) -> object:
        given = Arguments.of(trial.proxy, args)
        late = {name: given.tensors[name].clone() for name in given.reals()}
        for name in late:
            given.tensors[name].fill_(math.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # clock cycles: some tens of milliseconds
            for name, values in late.items():
                given.tensors[name].copy_(values)
            result = kernel(*args)
        torch.cuda.synchronize()
        return result

    trial.kernel = on_side_stream
    with trial.attempt("on a non-default stream"):
        trial.forward(judge, judge.oracle.arguments.copy())


def huge(trial: Trial) -> None:
    """Grows the first dimension until an offset overflows 32 bits. No float64 copy of that would fit."""
    footprint, shape = Footprint(trial.proxy, trial.case), dict(trial.case.shape)
    for name in list(shape)[:1]:
        for _ in range(400):
            if footprint.largest_tensor(shape) > 1.01 * HUGE_ELEMENTS:
                break
            shape[name] = int(shape[name] * 1.1) + 1
    trial.case, trial.remark = replace(trial.case, shape=shape), f"at {label(shape)}"
    with trial.attempt(trial.remark):
        judge = trial.expect(wanted=[], precise=False)
        tensors = (*judge.oracle.arguments.tensors.values(), *judge.oracle.usual.values())
        if not any(isinstance(t, Tensor) and t.numel() > HUGE_ELEMENTS for t in tensors):
            raise OutsideDomain("growing the first dimension gives no input or output above 2^31 elements")
        trial.forward(judge, judge.oracle.arguments.copy())


SHAPE_KINDS = ("empty", "one", "odd", "block", "long", "mixed", "given")

PROBES: dict[str, Probe] = {
    "base": plain,
    **{f"shape.{kind}": plain for kind in SHAPE_KINDS},
    **{f"layout.{kind}": partial(layout_probe, kind) for kind in LAYOUTS},
    **{f"values.{kind}": partial(value_probe, kind) for kind in VALUES},
    "gradient.all": all_gradients,
    "gradient.partial": partial_gradients,
    "gradient.two_forwards": two_forwards,
    "gradient.twice": backward_twice,
    **{f"upstream.{kind}": partial(upstream_probe, kind) for kind in LAYOUTS},
    "contract.repeat": repeat,
    "contract.stale": stale,
    "contract.state": grad_modes,
    "gpu.stream": side_stream,
    "gpu.huge": huge,
}
