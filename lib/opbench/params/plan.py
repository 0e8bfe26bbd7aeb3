"""Plan the jobs of a run, and the rows that each must produce, from resolved params."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opbench import timing, validation
from opbench.errors import UsageError
from opbench.machine import cards, host
from opbench.params import unloaded
from opbench.params.selection import backends_of, known_backends
from opbench.profiling.options import ProfileOptions
from opbench.profiling.plan import plan_profiles
from opbench.profiling.rows import PROFILE_COLUMNS, PROFILE_KEY
from opbench.store.files import slug
from opbench.store.journal import Row
from opbench.store.tables import type_names
from opbench.targets.cases import expand_shapes, resolve_device
from opbench.targets.op_failures import OpFailure
from opbench.targets.target import Target
from opbench.timing.options import DIRECTIONS, FORWARD

MAX_ROWS = 200_000

SHARED_KEYS = ("dtypes", "backends", "device", "shapes", "variants", "calls", "timeout", "seed")
_CHECK_OPTIONS = ("probes", "backward", "huge", "strict", "require")
CHECK_KEYS = (*_CHECK_OPTIONS, "check_shapes")
_TIMING_OPTIONS = ("directions", "clocks", "budget", "compile_shapes", "threads", "cache")
TIMING_KEYS = (*_TIMING_OPTIONS, "gpu_shapes")
PROFILE_KEYS = ("arch", "directions", "limits")  # of the section, beside those that it shares
BY_OP_KEYS = ("shapes", "check_shapes", "gpu_shapes", "variants", "calls")


def tables(*, with_profiles: bool = False) -> dict[str, Any]:
    """Each table's key and column types, as run.json holds them."""
    added = {"device_id": "str"}
    profiles = {"profiles": {"key": list(PROFILE_KEY), "columns": type_names(PROFILE_COLUMNS)}}
    return {
        "checks": {
            "key": list(validation.CHECK_KEY),
            "columns": type_names(validation.CHECK_COLUMNS) | added,
        },
        "timings": {"key": list(timing.TIMING_KEY), "columns": type_names(timing.TIMING_COLUMNS) | added},
        "availability": {
            "key": ["op", "backend"],
            "columns": {"op": "str", "backend": "str", "available": "bool", "reason": "str", "cause": "str"},
        },
    } | (profiles if with_profiles else {})


def layout(table: str) -> dict[str, Any]:
    """One table's key and column types."""
    return tables(with_profiles=True)[table]


@dataclass(frozen=True)
class RunConfig:
    """What a run measures: resolved params, and the ops that they name."""

    params: dict[str, Any]  # plain data, as run.json holds it
    targets: list[Target]
    at: Callable[..., Any] = lambda *_: contextlib.nullcontext()  # gives an error its line in the params file
    unused: dict[tuple[str | int, ...], str] = field(default_factory=dict)  # a warning for each such entry
    unloaded: dict[str, OpFailure] = field(default_factory=dict)  # by source: those in `ops` with no target

    def __reduce__(self) -> Any:
        return RunConfig, (self.params, self.targets), {"unused": self.unused, "unloaded": self.unloaded}

    @property
    def has_card(self) -> bool:
        return resolve_device(self.params["device"]).startswith("cuda")

    def strictly(self) -> "RunConfig":
        """The same with `strict: true`, which is what --strict asks for."""
        return replace(self, params=self.params | {"strict": True})

    def params_here(self, target: Target | None = None) -> dict[str, Any]:
        """The params with `on_cpu` applied if this machine has no GPU. Call it where the work is done."""
        lighter = self.params.get("on_cpu")
        if not lighter or self.has_card:
            return self.params
        params = self.params | {key: value for key, value in lighter.items() if value is not None}
        if target and lighter.get("dtypes"):  # it narrows what the op would get, unless that leaves nothing
            usual = target.select_dtypes(self.params.get("dtypes"))
            params["dtypes"] = [name for name in usual if name in lighter["dtypes"]] or usual
        if left_out := params.pop("leave_out", None):
            wanted = params["backends"] or known_backends(self.targets)
            params["backends"] = [
                name for name in wanted if not {name, name.partition("[")[0]} & set(left_out)
            ]
            if not params["backends"]:
                raise UsageError(f"on_cpu.leave_out leaves no backend of {', '.join(wanted)}")
        return params

    def check_options(self, target: Target, **more: Any) -> validation.CheckOptions:
        shapes = self.params.get("check_shapes", {}).get(target.name)
        chosen = self._options(target, _CHECK_OPTIONS)
        if shapes is not None:
            chosen |= {"shapes": shapes or None, "calls": ()}
        return validation.CheckOptions(**chosen | more)

    def timing_options(self, target: Target) -> timing.TimingOptions:
        chosen = self._options(target, _TIMING_OPTIONS)
        more = self.params.get("gpu_shapes", {}).get(target.name)
        if more and self.has_card:
            chosen["shapes"] = [*chosen.get("shapes", []), *more]
        return timing.TimingOptions(**chosen)

    def profile_options(self, target: Target, *, by_default: bool = False) -> ProfileOptions | None:
        """None where there is nothing to profile. `by_default` decides for params without the section."""
        section = self.params.get("profile") or {"enabled": by_default}
        if not section["enabled"]:
            return None
        chosen = self._options(target, ("directions",))
        named = section.get("backends")
        chosen["backends"] = [
            name
            for name in chosen.get("backends", target.backends)
            if (name in named if named else not target.backends[name].compiles_per_shape)
        ]
        chosen.setdefault("directions", list(DIRECTIONS) if self.params["backward"] else [FORWARD])
        chosen |= {key: section[key] for key in ("arch", "directions") if section.get(key)}
        if dtypes := [name for name in section.get("dtypes") or () if name in target.dtypes]:
            chosen["dtypes"] = dtypes
        shapes, calls = chosen.pop("shapes", None), chosen.pop("calls", None)
        if own := section.get("shapes", {}).get(target.name):
            chosen["shapes"] = own
        elif shapes:
            chosen["shapes"] = [max(expand_shapes(target.dimensions, shapes), key=_volume)]
        elif calls:
            chosen["calls"] = [max(calls, key=lambda call: _volume(call["shape"]))]
        return ProfileOptions(**chosen) if chosen["backends"] else None

    def _options(self, target: Target, keys: tuple[str, ...]) -> dict[str, Any]:
        params = self.params_here(target)
        values = {key: params.get(key) for key in (*SHARED_KEYS, *keys)}
        values["backends"] = backends_of(target, values["backends"])
        for key in ("shapes", "variants", "calls"):
            values[key] = (values[key] or {}).get(target.name) or None
        return {key: value for key, value in values.items() if value is not None}

    def planned(self, table: str, target: Target) -> list[Any]:
        """A plan item for each row of `table`. `item.key()` names the row."""
        if table == "checks":
            return validation.plan_checks(target, self.check_options(target))
        if table == "profiles":
            options = self.profile_options(target)
            return plan_profiles(target, options) if options else []
        return timing.plan_timings(target, self.timing_options(target))

    def keys(self, table: str, target: Target) -> list[Row]:
        if table == "availability":
            return [{"op": target.name, "backend": name} for name in target.backends]
        return [item.key() for item in self.planned(table, target)]


def _volume(shape: Mapping[str, int]) -> int:
    return math.prod(max(size, 1) for size in shape.values())  # a size of 0 may be a padding


@dataclass(frozen=True)
class Plan:
    meta: dict[str, Any]  # what run.json says of the jobs and the machine
    keys: dict[str, list[Row]]  # job -> its rows


def make_plan(config: RunConfig) -> Plan:
    """Plan the jobs and their rows. Call this on the machine that will run them: they depend on it."""
    with config.at("device"):
        device = resolve_device(config.params["device"])
    if device != "cpu":  # a job sees only the GPU that it was given, as cuda:0
        config = replace(config, params=config.params | {"device": device.partition(":")[0]})
    jobs, keys, total = [], {}, 0
    for job, rows in _jobs(config):
        total += len(rows)
        if total > MAX_ROWS:
            with config.at("shapes"):
                raise UsageError(f"this is {total:,} rows or more; the limit is {MAX_ROWS:,} a run")
        jobs.append(job | {"planned": len(rows)})
        keys[job["name"]] = rows
    described: dict[str, Any] = {"device": device, "hardware": host.hardware(), "versions": host.versions()}
    described |= {"unusable_gpu": why} if (why := cards.unusable_gpu()) else {}
    described["tables"] = tables(with_profiles=any(job["table"] == "profiles" for job in jobs))
    failed = {name: config.unloaded[source] for source, name in _names_of_unloaded(config).items()}
    failed |= {target.name: target.state.failure for target in config.targets if target.state.failure}
    described |= {"failed_ops": {op: vars(failure) for op, failure in failed.items()}} if failed else {}
    return Plan(described | {"jobs": jobs}, keys)


def _jobs(config: RunConfig) -> Iterator[tuple[dict[str, Any], list[Row]]]:
    sources = [target.source for target in config.targets]
    status = _job("status", "availability", None, "status", {"params": None, "ops": sources})
    yield status, [key for target in config.targets for key in config.keys("availability", target)]
    for source, name in _names_of_unloaded(config).items():
        key = dict.fromkeys(validation.CHECK_KEY, "") | {"op": name, "probe": "load"}
        job = _job(f"validation-{slug(name)}", "checks", name, "validation", {"ops": [source]})
        yield job | {"unloaded": True}, [key]
    for notebook, table, own_keys in (
        ("validation", "checks", CHECK_KEYS),
        ("benchmark", "timings", TIMING_KEYS),
    ):
        for target in config.targets:
            parameters = _parameters_for(target, config.params_here(target), (*SHARED_KEYS, *own_keys))
            with config.at("ops", config.targets.index(target)):
                rows = config.keys(table, target)
            yield _job(f"{notebook}-{slug(target.name)}", table, target.name, notebook, parameters), rows
    for target in config.targets:
        with config.at("profile"):
            rows = config.keys("profiles", target)
        if rows:
            yield profile_job(target, _profile_parameters(config, target)), rows
    for number, entry in enumerate(config.params.get("notebooks", []), 1):
        name = f"extra{number}-{slug(Path(entry['path']).stem)}"
        yield _job(name, None, None, entry["path"], entry["parameters"]) | {"timeout": entry["timeout"]}, []


def _names_of_unloaded(config: RunConfig) -> dict[str, str]:
    return unloaded.op_names(config.unloaded, [target.name for target in config.targets])


def profile_job(target: Target, parameters: dict[str, Any]) -> dict[str, Any]:
    return _job(f"profile-{slug(target.name)}", "profiles", target.name, "profile", parameters)


def _profile_parameters(config: RunConfig, target: Target) -> dict[str, Any]:
    values = vars(config.profile_options(target)) | {"limits": config.params["profile"]["limits"]}
    values |= {key: {target.name: values[key]} if values[key] else None for key in values.keys() & BY_OP_KEYS}
    return _parameters_for(target, values, (*SHARED_KEYS, *PROFILE_KEYS))


def _job(name: str, table: str | None, op: str | None, notebook: str, parameters: Any) -> dict[str, Any]:
    return {"name": name, "table": table, "op": op, "notebook": notebook, "parameters": parameters}


def _parameters_for(target: Target, params: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    values: dict[str, Any] = {key: params.get(key) for key in keys}
    values["backends"] = backends_of(target, values["backends"])
    for key in set(keys) & set(BY_OP_KEYS):
        values[key] = {op: value for op, value in (values[key] or {}).items() if op == target.name} or None
    return {"params": None, "ops": [target.source]} | {k: v for k, v in values.items() if v is not None}
