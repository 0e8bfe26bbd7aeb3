"""The ops that each side has. The working tree's params say how both are checked and timed."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opbench.errors import UsageError
from opbench.params import resolving, schema
from opbench.params.loader import RawParams, read
from opbench.params.plan import BY_OP_KEYS, RunConfig
from opbench.params.selection import known_backends
from opbench.params.unloaded import earlier_failure
from opbench.pr.sharing import Sharing
from opbench.process.workers import WorkerDied, run_in_worker, set_phase
from opbench.statuses import Status
from opbench.targets.cases import Case
from opbench.targets.checkout import Checkout, CheckoutTarget
from opbench.targets.resolving import LOAD_TIMEOUT, describe_in_worker, resolve_targets
from opbench.targets.sources import Source
from opbench.targets.target import Target, describe


@dataclass
class Sides:
    config: RunConfig  # the working tree's
    base: dict[str, Target]  # by op
    base_problems: list[str]  # why sources that the base has would not load
    broken: dict[str, str] = field(default_factory=dict)  # op -> why it no longer loads
    unexcused: dict[str, str] = field(
        default_factory=dict
    )  # of those, if it fails there too: the base's source


def load_sides(file: Path, sharing: Sharing) -> Sides:
    base, head, raw = sharing.base, sharing.head, read(file)
    given = schema.validate(raw)
    loaded, problems = {}, {}
    for source in dict.fromkeys([*given.ops, *_sources_at_base(base.twin(file))]):
        try:
            loaded[source] = _load(base, source, file.parent, given.timeout)
        except UsageError as error:
            problems[source] = str(error)
    at_base: dict[str, Target] = {}
    for target in (target for targets in loaded.values() for target in targets):
        with contextlib.suppress(UsageError):  # two of one name: the one that the working tree lists stands
            (at_base[target.name],) = resolve_targets([at_base.get(target.name, target), target])
    try:
        sides = Sides(_resolve(head, raw, file.parent, list(at_base)), at_base, [])
    except UsageError as error:
        sides = _what_is_left(raw, file.parent, sharing, loaded, at_base, error)
    if any(target.name not in at_base for target in sides.config.targets):
        sides.base_problems = list(dict.fromkeys(problems.values()))
    return sides


def _sources_at_base(file: Path) -> list[str]:
    """The `ops` of the base's params file, which show ops that have gone or moved."""
    try:
        return schema.validate(read(file)).ops
    except UsageError:
        return []


def _located(checkout: Checkout, source: str, folder: Path) -> Source:
    return Source.parse(source).moved(lambda path: checkout.twin((folder / path).resolve()))


def _load(checkout: Checkout, source: str, folder: Path, timeout: float) -> list[Target]:
    located = _located(checkout, source, folder)
    for path in located.files:
        if not path.is_file():
            if checkout.root != checkout.repository:
                return []
            raise UsageError(f"no such file: {path}")
    return describe_in_worker(_describe, str(located), checkout, timeout=timeout)


def _describe(source: str, checkout: Checkout) -> Iterator[Target]:
    proxies = checkout.load(source)
    for proxy in proxies:
        own = source if len(proxies) == 1 else f"{source}:{proxy.name}"
        yield CheckoutTarget.of(describe(proxy, own), checkout)


def _resolve(head: Checkout, raw: RawParams, folder: Path, spare_ops: Collection[str]) -> RunConfig:
    """Resolve the params in a worker, so that this process imports neither side's ops."""
    given = schema.validate(raw)
    timeout = (LOAD_TIMEOUT + given.timeout) * len(given.ops)
    try:
        (config,) = run_in_worker(_resolved, head, raw, folder, spare_ops, timeout=timeout)
    except WorkerDied as death:
        raise UsageError(f"cannot load {', '.join(given.ops)}: {death.reason}") from None
    if isinstance(config, resolving.NotLoaded):
        raise config
    return replace(config, at=raw.at)


def _resolved(
    head: Checkout, raw: RawParams, folder: Path, spare_ops: list[str]
) -> Iterator[RunConfig | resolving.NotLoaded]:
    head.enter()
    set_phase("loading")
    try:
        config = resolving.resolve(raw, folder, spare_ops)
    except resolving.NotLoaded as error:
        yield error  # raised, it would arrive as a plain UsageError
    else:
        yield replace(config, targets=[CheckoutTarget.of(target, head) for target in config.targets])


def _what_is_left(
    raw: RawParams,
    folder: Path,
    sharing: Sharing,
    loaded: dict[str, list[Target]],
    at_base: dict[str, Target],
    mistake: UsageError,
) -> Sides:
    """The sides without what the params name and only the base has. Otherwise, raises `mistake`."""
    given, head = schema.validate(raw), sharing.head
    working, unexcused = {}, {}
    broken: dict[str, str] = {}
    failed = mistake.unloaded if isinstance(mistake, resolving.NotLoaded) else {}
    for source in given.ops:
        try:
            failure = earlier_failure(str(_located(head, source, folder)), failed)
            if failure and failure.status != Status.ERROR:  # another try would cost another timeout
                raise mistake
            working[source] = _load(head, source, folder, given.timeout)
        except UsageError as error:
            twin = str(_located(sharing.base, source, folder))
            if loaded.get(source):
                broken |= {target.name: str(error) for target in loaded[source]}
            elif sharing.of(None, twin).shared:  # no side knows the names of its ops
                broken[source], unexcused[source] = str(error), twin
            else:
                raise mistake from None
    if not working:
        nothing = RunConfig(given.model_dump() | {key: {} for key in BY_OP_KEYS}, [])
        return Sides(nothing, at_base, [], broken, unexcused)
    present = {name.lower() for targets in working.values() for name in known_backends(targets)}
    gone = {name.lower() for name in known_backends(at_base.values())} - present
    changes: dict[str, Any] = {"ops": list(working)}
    if given.backends:
        changes["backends"] = [name for name in given.backends if name.lower() not in gone] or ["pytorch"]
    data = {key: value for key, value in raw.data.items() if key.strip().lower() not in changes}
    config = _resolve(head, replace(raw, data=data | changes), folder, list(at_base))
    return Sides(replace(config, unused={}), at_base, [], broken, unexcused)  # its keys name broken ops


def case_at_base(case: Case, head: Target, base: Target) -> Case | None:
    """The same case in the base's terms, or None. A new dimension or variant must be at its default."""
    given = {**case.shape, **case.variant}
    defaults = {**head.dimensions, **{name: labels[0] for name, labels in head.variants.items()}}
    if any(given[name] != defaults[name] for name in given.keys() - {*base.dimensions, *base.variants}):
        return None
    shape = {name: case.shape.get(name, default) for name, default in base.dimensions.items()}
    variant = {name: case.variant.get(name, labels[0]) for name, labels in base.variants.items()}
    if any(label not in base.variants[name] for name, label in variant.items()):
        return None
    return replace(case, shape=shape, variant=variant)
