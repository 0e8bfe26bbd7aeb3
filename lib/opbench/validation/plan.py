"""Which probes run on which cases. Planning runs none of the user's code in this process."""

import fnmatch
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opbench.dispatch import REFERENCE
from opbench.errors import UsageError, find_name, shorten, unknown
from opbench.statuses import Cause
from opbench.targets.calls import cases_of
from opbench.targets.cases import (
    CASE_KEY,
    VIRTUAL,
    Case,
    Shapes,
    as_list,
    expand_shapes,
    expand_variants,
    label,
)
from opbench.targets.growing import grow_small_shape
from opbench.targets.placement import placements
from opbench.targets.sources import CANDIDATE
from opbench.targets.target import NEEDS_GPU_TO_LOAD, Target
from opbench.validation import shapes
from opbench.validation.probes import PROBES
from opbench.validation.rule import Rule
from opbench.virtual import activation

CHECK_KEY = (*CASE_KEY, "probe")
CHECK_COLUMNS: dict[str, type] = dict.fromkeys(CHECK_KEY, str) | {
    "mode": str,
    "status": str,
    "reason": str,
    "cause": str,
    "kind": str,
    "margin": float,
    "oracle": str,
    "rule": str,
    "deviation": str,
    "seed": int,
    "device_name": str,
    "shrunk_shape": str,
    "where": str,
    "reproduce": str,
    "artifact": str,
    "note": str,
    "launches": int,
    "level": str,
    "symptom": str,
    "line": str,
    "remedy": str,
    "also": str,
    "left_out": str,
    "holds": str,
    "against_itself": bool,  # the row runs the reference, and the user did not ask for that alone
    "shape_given": bool,  # its shape is one of the user's `shapes`
}
# What a user can require, and the probe whose column `holds` reports it.
PROPERTIES = {"deterministic": "contract.repeat", "batch_invariant": "contract.batch"}
# What these find is a warning: they leave the kind of input that the factory gives, or look at a habit.
BEYOND_THE_FACTORY = (
    "argument",
    "gradient.second",
    "contract.autocast",
    "contract.memory",
    "gpu.masked_load",
)

# The reference is the specification: elsewhere it would only be compared with itself.
_FOR_REFERENCE = ("base", "gradient.all", "contract.repeat", "contract.stale", "vmap")
# These reuse the two graphs that `base` compiles, one for inference and one for training.
_NO_NEW_GRAPH = (
    "base",
    "layout.offset",
    "values.*",
    "argument.shift",
    "upstream.offset",
    "gradient.all",
    "gradient.two_forwards",
    "contract.repeat",
    "contract.stale",
    "gpu.stream",
)
# At the full level these may compile too, once, so that no family of probes is dropped.
_ONE_NEW_GRAPH = ("shape.odd", "vmap.nested")
# These are for backends that may launch kernels, and run on the virtual GPU, also beside a card.
_IN_THE_EMULATOR = ("gpu.emulated", "gpu.stride", "gpu.grid", "gpu.overflow", "gpu.masked_load")
# What these find does not depend on the dtype, so they take only the first.
_ONE_DTYPE = ("gradient.second", "contract.memory")
_ALSO_ON_WIDE_ROWS = ("values.ties", "values.masked", "values.nan")


@dataclass(frozen=True)
class CheckOptions:
    """See `opbench.check`."""

    backends: Any = None
    dtypes: Any = None
    device: Any = "auto"
    probes: str = "full"
    variants: Mapping[str, Any] | None = None
    shapes: Shapes | None = None
    only: Any = None
    seed: int = 0
    timeout: float = 120.0
    backward: bool = True
    rule: Rule | None = None
    huge: bool = False
    artifacts: str | os.PathLike[str] | None = None
    isolate: bool = True
    strict: bool = False
    require: Any = ()
    calls: Any = ()  # of a params file
    reuses_buffers: bool = False

    @property
    def level(self) -> str:
        return find_name("probe level", self.probes, ("quick", "full"))

    @property
    def required(self) -> dict[str, str]:
        """The required properties, by their probes."""
        names = (
            find_name("property", str(name).replace("-", "_"), PROPERTIES)
            for name in as_list(self.require or ())
        )
        return {PROPERTIES[name]: name for name in names}


class Skip(NamedTuple):
    """Why a check is not run."""

    cause: Cause
    reason: str
    may_retry: bool = False  # it would fit the larger budgets of a retry
    line: str = ""  # for a backend that does not load: the name of the file at fault

    def row(self) -> dict[str, Any]:
        row = {"status": "skipped", "cause": self.cause.value, "reason": shorten(self.reason)}
        return row | ({"line": self.line} if self.line else {})


@dataclass(frozen=True)
class PlannedCheck:
    case: Case
    backend: str
    probe: str
    left_out: Skip | None = None
    note: str = ""
    beside_card: bool = False  # the card judges the backend, so only what the emulator finds counts here
    is_retry: bool = False  # the budgets dropped every case of its probe, so it gets larger ones
    shape_given: bool = False

    def key(self) -> dict[str, str]:
        return self.case.key(self.backend) | {"probe": self.probe}


_NOT_LOADED = Skip(Cause.OTHER_DEVICE, NEEDS_GPU_TO_LOAD)


def matches(probe: str, patterns: Any) -> bool:
    """Whether any pattern names the probe: its name, a family such as "layout", or a glob."""
    lowered = (str(pattern).lower() for pattern in as_list(patterns))
    return any(fnmatch.fnmatchcase(probe, p) or probe.startswith(f"{p}.") for p in lowered)


def plan_checks(target: Target, options: CheckOptions) -> list[PlannedCheck]:
    _validate(target, options)
    placed = placements(target, target.select_backends(options.backends), options.device, options.timeout)
    if CANDIDATE in placed and not (options.only and options.shapes):
        grow_small_shape(target, placed[CANDIDATE].devices[-1], options.timeout)
    given = set(map(label, _given_shapes(target, options)))
    planned = []
    for backend, placement in placed.items():
        note = placement.note and f"checked on CPU tensors: {placement.note}"
        note = "; ".join(filter(None, [note, "" if backend == REFERENCE else target.note]))
        for device in placement.devices:
            planned += [
                replace(check, note=note, shape_given=label(check.case.shape) in given)
                for check in _plan_backend(target, options, backend, device)
            ]
    return list({tuple(check.key().values()): check for check in planned}.values())


def _plan_backend(target: Target, options: CheckOptions, backend: str, device: str) -> Iterator[PlannedCheck]:
    info, probes = target.backends[backend], list(_probes(target, options, device))
    variants = expand_variants(target.variants, options.variants)
    budgeted = info.compiles_per_shape and options.only is None
    absent = _NOT_LOADED if info.needs_gpu_to_load and device == "cpu" else None
    dtypes = target.select_dtypes(options.dtypes)
    may_compile = set(_ONE_NEW_GRAPH if options.level == "full" else ())
    is_alone = target.select_backends(options.backends) == [REFERENCE]
    for_reference = (*_FOR_REFERENCE, "shape.given") if is_alone else _FOR_REFERENCE
    for dtype, variant, (probe, shape) in itertools.product(dtypes, variants, probes):
        if probe in _ONE_DTYPE and dtype != dtypes[0]:
            continue
        if backend == REFERENCE and options.only is None and not matches(probe, for_reference):
            continue
        if probe == "contract.fake" and not (info.gpu_code or options.only):
            continue
        is_budgeted = budgeted and probe not in options.required
        over = is_budgeted and _over_compile_budget(target, options, probe, shape, variant == variants[0])
        if over and probe in may_compile:
            may_compile.remove(probe)
            over = None
        case = Case.on(device, target.name, dtype, shape, variant)
        yield PlannedCheck(case, backend, probe, Skip(Cause.OVER_BUDGET, over) if over else absent)
    if backend != REFERENCE and not budgeted:  # a timing checks its own case, whatever the backend
        for case in cases_of(target.name, options.calls, device):
            yield PlannedCheck(case, backend, "shape.given", absent)
    if backend != REFERENCE and device != "cpu" and (info.gpu_code or info.devices == ("cuda",)):
        yield from _plan_in_emulator(target, options, backend, beside_card=device != VIRTUAL)


def _plan_in_emulator(
    target: Target, options: CheckOptions, backend: str, beside_card: bool
) -> Iterator[PlannedCheck]:
    names = [
        n for n in _IN_THE_EMULATOR if (matches(n, options.only) if options.only else options.level == "full")
    ]
    if not (options.only or (options.huge and beside_card)):  # on the virtual GPU, `gpu.huge` does the same
        names = [name for name in names if name != "gpu.overflow"]
    given: list[Mapping[str, int]] = [*_given_shapes(target, options)] if options.only else []
    odd = [shape for kind, shape in _derived_shapes(target, options, []) if kind == "odd"]
    dtypes, why = target.select_dtypes(options.dtypes), names and activation.why_unavailable()
    absent = Skip(Cause.UNAVAILABLE, f"the virtual GPU is unavailable: {why}") if why else None
    for probe, variant in itertools.product(names, expand_variants(target.variants, options.variants)):
        if probe != "gpu.emulated":
            cases = itertools.product(dtypes[:1], given or [target.probed_shape])
        elif beside_card or options.only:  # on the virtual GPU, the other probes have done as much
            cases = itertools.product(dtypes, given or [target.probed_shape, *odd[-1:]])
        else:
            continue
        for dtype, shape in cases:
            case = Case.on(VIRTUAL, target.name, dtype, shape, variant)
            yield PlannedCheck(case, backend, probe, absent, beside_card=beside_card)


def _validate(target: Target, options: CheckOptions) -> None:
    if (
        isinstance(options.timeout, bool)
        or not isinstance(options.timeout, (int, float))
        or not options.timeout > 0
    ):
        raise UsageError(f"timeout must be a positive number of seconds, not {options.timeout!r}")
    if type(options.seed) is not int or abs(options.seed) >= 2**63:
        raise UsageError(f"seed must be a whole number of at most 63 bits, not {options.seed!r}")
    if options.rule is not None and not isinstance(options.rule, Rule):
        raise UsageError(f"rule must be an opbench.Rule, not {options.rule!r}")
    options.required  # noqa: B018 - it raises for a name that is unknown
    declared = [pattern for backend in target.backends.values() for pattern in backend.deviations]
    for pattern in [*as_list(options.only or ()), *declared]:
        if not any(matches(probe, pattern) for probe in PROBES):
            raise unknown("probe", pattern, PROBES)


def _given_shapes(target: Target, options: CheckOptions) -> list[dict[str, int]]:
    return expand_shapes(target.dimensions, options.shapes) if options.shapes else []


def _probes(target: Target, options: CheckOptions, device: str) -> Iterator[tuple[str, Mapping[str, int]]]:
    given = _given_shapes(target, options)
    names = [
        name
        for name in PROBES
        if options.only is None or matches(name, options.only) or name in options.required
    ]
    names = [name for name in names if name not in _IN_THE_EMULATOR]
    if not target.has_batch_rule:  # vmap then runs the reference, whatever the backend
        names = [name for name in names if not name.startswith("vmap.")]
    if device == "cpu":
        names = [name for name in names if not name.startswith("gpu.")]
    elif not options.huge and options.only is None:
        names.remove("gpu.huge")
    if given and options.only is not None:
        yield from ((name, shape) for name in names for shape in given)
        return
    derived = _derived_shapes(target, options, given)
    for name in names:
        if name.startswith("shape."):
            yield from ((name, shape) for kind, shape in derived if name == f"shape.{kind}")
            continue
        if name == "contract.batch":
            yield name, {**target.probed_shape, **shapes.large_batch(_free(target), options.level)}
            continue
        yield name, target.probed_shape
        if name in _ALSO_ON_WIDE_ROWS and options.level == "full":
            for dimension, default in _free(target).items():
                if default < 512:
                    size = shapes.multiple_above(default, 1100)
                    yield (
                        name,
                        {**target.probed_shape, **shapes.resized(_free(target), dimension, size, "quick")},
                    )


def _free(target: Target) -> dict[str, int]:
    return {name: size for name, size in target.probed_shape.items() if name not in target.fixed}


def _derived_shapes(
    target: Target, options: CheckOptions, given: list[dict[str, int]]
) -> list[tuple[str, dict[str, int]]]:
    unique = {label(shape): ("given", shape) for shape in given}
    defaults = dict(target.probed_shape)
    for kind, changes in shapes.probe_shapes(_free(target), options.level, options.seed):
        shape = defaults | changes
        unique.setdefault(label(shape), (kind, shape))
    return [(kind, shape) for kind, shape in unique.values() if shape != defaults]


def _over_compile_budget(
    target: Target, options: CheckOptions, probe: str, shape: Mapping[str, int], first_variant: bool
) -> str | None:
    if options.level == "quick" and not first_variant:
        return "over the compile budget: quick probes compile the first variant only"
    if shape == target.probed_shape and matches(probe, _NO_NEW_GRAPH):
        return None
    if options.level == "full" and first_variant and probe == "gradient.twice":
        return None
    return (
        "over the compile budget: only probes that reuse the default shape's graphs run; name one to run it"
    )
