"""Resolve params: load the ops, check every name against them, and normalise the spellings."""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from opbench.errors import LoadStopped, UsageError, find_name, unknown
from opbench.params import bundled, calls, parsers, schema, user_notebooks
from opbench.params.loader import Bracketed, KeyPath, LocatedError, RawParams, read
from opbench.params.plan import BY_OP_KEYS, RunConfig
from opbench.params.selection import backends_of, known_backends
from opbench.params.unloaded import earlier_failure, may_define
from opbench.targets import kernelbench, sizes
from opbench.targets.cases import as_list, expand_shapes
from opbench.targets.loading import builtin_ops
from opbench.targets.op_failures import OpFailure
from opbench.targets.resolving import resolve_targets
from opbench.targets.sources import Source
from opbench.targets.target import Target
from opbench.text import listed

Unloaded = dict[str, OpFailure]  # by source
Errors = tuple[type[UsageError], ...]


class NotLoaded(LocatedError):
    """The params are of no use without these entries of `ops`."""

    def __init__(self, message: str, unloaded: Unloaded | None = None) -> None:
        super().__init__(message)
        self.unloaded = unloaded or {}


def locate(given: str | Path) -> Path:
    """The path of a params file, from a path or the name of a bundled one."""
    path = Path(given).expanduser()
    shipped = {file.stem: file for file in sorted(bundled.folder("params").glob("*.yaml"))}
    if str(given).lower() in shipped and not path.is_file():
        return shipped[str(given).lower()]
    if not path.exists():
        neighbours = [
            str(file) for suffix in ("yaml", "yml", "json") for file in path.parent.glob(f"*.{suffix}")
        ]
        raise UsageError(f"no such file; {unknown('params file', str(given), [*neighbours[:20], *shipped])}")
    return path


def load(
    given: str | Path, strict: bool = False, *, survives: Errors = (), unloaded: Unloaded | None = None
) -> RunConfig:
    path = locate(given)
    config = resolve(read(path), path.resolve().parent, survives=survives, unloaded=unloaded)
    return config.strictly() if strict else config


def resolve(
    raw: RawParams,
    base: Path,
    spare_ops: Collection[str] = (),
    *,
    survives: Errors = (),
    unloaded: Unloaded | None = None,
) -> RunConfig:
    """Validate `raw` and load its ops. Paths start at `base`. Keys may mention `spare_ops` unused.

    An error of a kind that it `survives` costs only its entry of `ops`, unless nothing loads. Sources that
    are known to be `unloaded` are not tried again.
    """
    params = schema.validate(raw)
    targets, failed = _targets(raw, params, base, survives, unloaded or {})
    resolved = params.model_dump()
    resolved["ops"] = [*(target.source for target in targets), *sorted(failed)]
    resolved["backends"] = _backends(raw, params.backends, targets, failed)
    if params.on_cpu and params.on_cpu.leave_out:
        resolved["on_cpu"]["leave_out"] = _some_backends(
            raw, ("on_cpu", "leave_out"), params.on_cpu.leave_out, targets, failed
        )
    for key in ("dtypes", "directions", "clocks", "require"):
        resolved[key] = resolved[key] and list(dict.fromkeys(resolved[key]))
    spare = [*spare_ops, *builtin_ops()]  # a built-in op may be commented out of `ops` alone
    spare += _ops_of_unloaded(params, targets, spare, failed)
    for key in BY_OP_KEYS:
        parse: Any = {"variants": _variants, "calls": calls.resolve}.get(key, _grids)
        resolved[key] = _by_op(raw, (key,), getattr(params, key), targets, spare, parse)
    if params.profile:
        resolved["profile"] |= _profile(raw, params.profile, targets, spare, failed)
    for index, entry in enumerate(resolved["notebooks"]):
        if (name := entry["path"].lower()) in bundled.OPTIONAL_NOTEBOOKS:
            entry["path"] = str(bundled.notebook(name))
        entry["path"] = str((base / Path(entry["path"]).expanduser()).resolve())
        user_notebooks.require_usable(raw, ("notebooks", index), entry)
    return RunConfig(resolved, targets, raw.at, _unused(raw, params, targets, spare_ops), failed)


def _entries_by_op(params: schema.Params) -> dict[KeyPath, Mapping[str, Any]]:
    by_place: dict[KeyPath, Any] = {(key,): getattr(params, key) for key in BY_OP_KEYS}
    by_place["profile", "shapes"] = params.profile.shapes if params.profile else {}
    return {place: entries for place, entries in by_place.items() if isinstance(entries, Mapping)}


def _ops_of_unloaded(
    params: schema.Params, targets: list[Target], spare: list[str], unloaded: Unloaded
) -> list[str]:
    """The keys that may name an op of a file that did not load. One with bare sizes is a dimension."""
    known = [*(target.name for target in targets), *spare]
    found = {
        str(name).strip().lower(): str(name)
        for entries in _entries_by_op(params).values()
        for name, value in entries.items()
        if may_define(unloaded, name, known) and (not value or sizes.is_by_op({name: value}))
    }
    return list(found.values())


def _unused(
    raw: RawParams, params: schema.Params, targets: list[Target], spare_ops: Collection[str]
) -> dict[KeyPath, str]:
    """A warning for each entry of an op that is not in `ops`, by its key path."""
    names = [target.name for target in targets]
    idle = {name.lower() for name in (*builtin_ops(), *spare_ops)} - {name.lower() for name in names}
    cause = f"this op is not in `ops` ({listed(names, 5)}), so the entry has no effect"
    return {
        (*place, op): str(raw.error((*place, op), cause))
        for place, entries in _entries_by_op(params).items()
        for op in entries
        if str(op).strip().lower() in idle
    }


def _targets(
    raw: RawParams, params: schema.Params, base: Path, survives: Errors, unloaded: Unloaded
) -> tuple[list[Target], Unloaded]:
    targets: list[Target] = []
    failed: Unloaded = {}
    given, errors = params.ops, []
    if [name.lower() for name in given] == ["all"]:
        given = list(builtin_ops())
    for source in kernelbench.paired(given, base):
        index = given.index(source if source in given else source.rpartition(":problem=")[0])
        with raw.at("ops", index):
            whole = str(Source.parse(source).moved(lambda path: (base / path).resolve()))
            if not (failure := earlier_failure(whole, unloaded | failed)):
                try:
                    targets = resolve_targets([*targets, source], base=base, timeout=params.timeout)
                    continue
                except LoadStopped:
                    raise
                except UsageError as error:
                    failure = OpFailure.of_loading(error)
                    errors.append(str(raw.error(("ops", index), str(error))))
                    if not isinstance(error, survives):
                        raise NotLoaded(errors[-1], {whole: failure}) from None
            failed[whole] = failure
    if not targets:
        raise NotLoaded("\n".join(errors or [f"cannot load {source}" for source in failed]), failed)
    return targets, failed


def _backends(
    raw: RawParams, given: list[str] | None, targets: list[Target], unloaded: Unloaded
) -> list[str] | None:
    known = known_backends(targets)
    if given is None or ([name.lower() for name in given] == ["all"] and "all" not in known):
        return None
    wanted = set()
    for index, name in enumerate(given):
        with raw.at("backends", index):
            wanted.add(_backend(name, known, unloaded))
    backends = [name for name in known if name in wanted]
    with raw.at("backends"):
        for target in targets:
            backends_of(target, backends or given)
    return backends


def _backend(name: str, known: Collection[str], unloaded: Unloaded) -> str:
    return name if may_define(unloaded, name, known) else find_name("backend", name, known)


def _profile(
    raw: RawParams, given: schema.Profiling, targets: list[Target], spare: list[str], unloaded: Unloaded
) -> dict[str, Any]:
    resolved: dict[str, Any] = {
        "shapes": _by_op(raw, ("profile", "shapes"), given.shapes, targets, spare, _grids),
        "limits": given.limits.model_dump(exclude_none=True),
    }
    if given.backends:
        resolved["backends"] = _some_backends(raw, ("profile", "backends"), given.backends, targets, unloaded)
    return resolved


def _some_backends(
    raw: RawParams, where: KeyPath, given: list[str], targets: list[Target], unloaded: Unloaded
) -> list[str]:
    # Those of a built-in op that is commented out of `ops` may stay.
    known = dict.fromkeys(
        [*known_backends(targets), *(name for op in builtin_ops().values() for name in op.backends)]
    )
    return _each(raw, where, given, lambda name: _backend(name, known, unloaded))


def _by_op(
    raw: RawParams,
    place: KeyPath,
    given: Any,
    targets: list[Target],
    spare: list[str],
    parse: Callable[[RawParams, KeyPath, Any, Target], Any],
) -> dict[str, Any]:
    by_name = {target.name: target for target in targets}
    known = [*by_name, *(name for name in spare if name.lower() not in map(str.lower, by_name))]
    names_an_op = isinstance(given, Mapping) and any(name in known for name in given)
    if parse is _grids and given and not (names_an_op or sizes.is_by_op(given)):
        return {target.name: _grids(raw, place, given, target) for target in targets}
    parsed = {
        name: parse(raw, where, value, by_name[name])
        for name, where, value in raw.entries(place, given or {}, "op", list(dict.fromkeys(known)))
        if name in by_name and value is not None
    }
    return {name: parsed[name] for name in by_name if name in parsed}


def _each(raw: RawParams, where: KeyPath, given: Any, parse: Callable[[Any], Any]) -> list[Any]:
    values = []
    for index, value in enumerate(as_list(parsers.untupled(given))):
        with raw.at(*where, index):
            values.append(parse(value))
    if not values:
        raise raw.error(where, "the list is empty; give a value, or leave the key out")
    return list(dict.fromkeys(values))


def _grids(raw: RawParams, where: KeyPath, given: Any, target: Target) -> list[dict[str, list[int]]]:
    grids = []
    for index, grid in enumerate(as_list(given)):
        place = where if isinstance(given, Mapping) else (*where, index)
        with raw.at(*place):
            by_name = grid if isinstance(grid, Mapping) else sizes.as_grid(grid)
        axes = {
            name: _sizes(raw, at, listed)
            for name, at, listed in raw.entries(place, by_name, "dimension", target.dimensions)
        }
        grids.append({name: axes[name] for name in target.dimensions if name in axes})
    with raw.at(*where):
        expand_shapes(target.dimensions, grids)  # refuses a grid past the limit before expanding it
    return grids


def _sizes(raw: RawParams, where: KeyPath, given: Any) -> list[int]:
    found = _each(raw, where, given, lambda item: tuple(sizes.sizes(item)))
    if isinstance(given, Bracketed):
        sizes.note_ambiguity(given.text, str(raw.error(where, "")) + ": ")
    return list(dict.fromkeys(size for each in found for size in each))


def _variants(raw: RawParams, where: KeyPath, given: Any, target: Target) -> dict[str, list[str]]:
    chosen = {}
    for name, at, values in raw.entries(where, given, "variant", target.variants):
        labels = target.variants[name]
        chosen[name] = _each(raw, at, values, functools.partial(parsers.variant_label, labels=labels))
    return {name: chosen[name] for name in target.variants if name in chosen}
