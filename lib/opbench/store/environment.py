"""What differs between the circumstances of two runs, from their run.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opbench.targets.sources import without_op

Meta = Mapping[str, Any]

_UNDER_THE_REFERENCE = ("python", "torch", "cuda", "driver")
_HOW_IT_RUNS = ("slurm", "workers", "notebooks")  # no row depends on these
_LONGEST_VALUE = 40


@dataclass(frozen=True)
class Difference:
    kind: str  # hardware, versions or params
    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        name = f"params: {self.name}" if self.kind == "params" else self.name
        before, after = _shown(self.before), _shown(self.after)
        if self.kind == "params" and max(len(before), len(after)) > _LONGEST_VALUE:
            return f"{name} changed"
        return f"{name} {before} → {after}"


def _shown(value: Any) -> str:
    if value is None or value == []:
        return "none"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def machine_of(meta: Meta) -> tuple[str, ...]:
    """The device, CPU and GPU models. Only runs that agree in these share a series."""
    hardware = meta["hardware"]
    if meta["device"] in ("cpu", "virtual"):
        return meta["device"], str(hardware["cpu"]), str(hardware["cores"])
    return "cuda", str(hardware["cpu"]), *sorted(set(hardware["gpus"]))


def differences(before: Meta, after: Meta) -> list[Difference]:
    old, new = map(_described, _without_unloaded(before, after))
    return [
        Difference(kind, name, old[kind].get(name), new[kind].get(name))
        for kind in old
        for name in {**old[kind], **new[kind]}
        if old[kind].get(name) != new[kind].get(name)
    ]


def _without_unloaded(*metas: Meta) -> list[Meta]:
    """The runs without the params of files that one of them could not load, since it recorded none."""
    jobs = [job for meta in metas for job in meta.get("jobs", [])]
    files = {file_of(job) for job in jobs if job.get("unloaded")}
    if not files:
        return list(metas)
    ops = {job["op"] for job in jobs if job["op"] and file_of(job) in files}

    def kept(name: str, value: Any) -> Any:
        if name == "ops":
            return [source for source in value if without_op(source) not in files]
        if name == "profile" and value:
            return {key: kept(key, each) for key, each in value.items()}
        is_by_op = name in ("variants", "calls") or name.endswith("shapes")
        if is_by_op and isinstance(value, Mapping):
            return {op: each for op, each in value.items() if op not in ops}
        return value

    return [{**meta, "params": {k: kept(k, v) for k, v in meta["params"].items()}} for meta in metas]


def file_of(job: Meta) -> str:
    """The file or module of a job's op."""
    return without_op(job.get("parameters", {}).get("ops", [""])[0])


def _described(meta: Meta) -> dict[str, dict[str, Any]]:
    return {
        "hardware": {"device": meta["device"]} | meta["hardware"],
        "versions": meta["versions"],
        "params": {
            name: value
            for name, value in meta["params"].items()
            if name not in _HOW_IT_RUNS and value not in ([], {})
        },
    }


def moves_the_reference(found: list[Difference]) -> bool:
    """Whether a change in the reference's speed may be the software's, and so is no sign of the machine's."""
    return any(each.kind == "versions" and each.name in _UNDER_THE_REFERENCE for each in found)


def commit_range(before: Meta, after: Meta) -> str:
    """The commits between two runs, as `git log` takes them, or a phrase if there are none."""
    old, new = before.get("commit"), after.get("commit")
    if not (old and new):
        return "no git commit recorded"
    dirty = " with uncommitted changes" if before.get("dirty") or after.get("dirty") else ""
    return f"the same commit, {new[:10]}{dirty}" if old == new else f"{old[:10]}..{new[:10]}{dirty}"
