"""Write captured calls as a params file, with a note for whatever the file does not reproduce."""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from opbench.dispatch import OpsProxy
from opbench.errors import UsageError, os_error_means
from opbench.models.case_inference import CaseFinder, NotReproducible
from opbench.models.signatures import CallCounts, CallSignature, Layout, Recorded, in_words
from opbench.models.sources import OpSource
from opbench.store.files import write_atomically
from opbench.text import plural

MOST_KINDS = 1000  # keeps the file within the limits of a params file
HEADER = "# Written by opbench capture. The tensors' values come from each op's input factory.\n"

Sources = Mapping[OpsProxy, OpSource | None]


class NothingReproduced(UsageError):
    """Calls were made, and a params file can hold none of them."""


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that a params file reads as numbers or flags and YAML does not, as "1e-5"."""


_Dumper.add_implicit_resolver("!typed", re.compile(r"(?i)[-+.\d]|(true|false|null)$"), None)


def require_writable(path: Path) -> None:
    """Raise UsageError unless `path` is absent, empty or written by an earlier capture."""
    with os_error_means(f"cannot write {path}"):
        if path.exists() and path.stat().st_size:
            with path.open(errors="replace") as file:
                if file.read(len(HEADER)) != HEADER:
                    raise UsageError(f"will not overwrite {path}: it was not written by a capture")


def write(path: Path, counts: Recorded, sources: Sources, more: Mapping[str, Any]) -> list[str]:
    if taken := [name for name in ("ops", "variants", "calls", "not_reproduced") if name in more]:
        raise UsageError(f"the capture writes the key {taken[0]} itself")
    require_writable(path)
    devices = Counter[str]()
    for key, counted in counts.items():
        devices[key.device] += counted.count
    device = devices.most_common(1)[0][0]
    calls, notes = _reproduce(counts, sources, device)
    if not calls:
        raise NothingReproduced("\n  ".join(["no call can be reproduced, so nothing was written:", *notes]))
    every = [call for own in calls.values() for call in own]
    params = {
        "ops": [source.seen_from(path.resolve().parent) for proxy in calls if (source := sources[proxy])],
        "device": device if device in ("cpu", "cuda") else "auto",
        "dtypes": list(dict.fromkeys(call["dtype"] for call in every)),
        "variants": {proxy.name: used for proxy, own in calls.items() if (used := _variants(own))},
        "calls": {proxy.name: list(map(_given, own)) for proxy, own in calls.items()},
        "not_reproduced": notes,
    }
    with os_error_means(f"cannot write {path}"):
        write_atomically(path, _as_yaml(params | dict(more)))
    return notes


def _reproduce(
    counts: Recorded, sources: Sources, device: str
) -> tuple[dict[OpsProxy, list[dict[str, Any]]], list[str]]:
    commonest = set(sorted(counts, key=lambda key: -counts[key].count)[:MOST_KINDS])
    factories = {proxy: CaseFinder(proxy) for proxy in sources}
    calls: dict[OpsProxy, list[dict[str, Any]]] = {}
    lost: dict[tuple[str, str], list[CallSignature]] = {}
    notes: list[str] = []
    for key, counted in counts.items():
        proxy = key.proxy
        try:
            if key not in commonest:
                raise NotReproducible(f"only the {MOST_KINDS:,} commonest kinds of call are written")
            _require_runnable(key, sources, device, [other.name for other in calls if other is not proxy])
            call = factories[proxy].infer(dict(key.leaves))
        except NotReproducible as reason:
            lost.setdefault((proxy.name, str(reason)), []).append(key)
            continue
        calls.setdefault(proxy, []).append({"count": counted.count, "direction": key.direction} | call)
        notes += [f"{proxy.name}: {note}." for note in _differences(key, counted)]
    for proxy in calls:
        for name in sorted(factories[proxy].unseen):
            notes.append(f"{proxy.name}: {name} shows in no argument's size, so it stays at its default.")
        for name in source.left_out if (source := sources[proxy]) else ():
            notes.append(f"{proxy.name}: its backend {name} is left out, unless a plugin registers it.")
    left_out = [
        f"{name}: left out {plural(sum(counts[key].count for key in keys), 'call')}, "
        f"such as ({in_words(dict(keys[0].leaves))}): {reason}."
        for (name, reason), keys in lost.items()
    ]
    return calls, list(dict.fromkeys([*left_out, *notes]))


def _require_runnable(key: CallSignature, sources: Sources, device: str, other_ops: list[str]) -> None:
    if key.proxy.spec.inputs is None:
        raise NotReproducible("it has no input factory; give it one with opbench.op(inputs=...)")
    if sources[key.proxy] is None:
        raise NotReproducible("a run loads ops from files; define it at the top level of a .py file")
    if key.proxy.name in other_ops:
        raise NotReproducible("another op has the same name")
    if key.device != device:
        raise NotReproducible(f"a run has one device, and most calls were on {device}, not {key.device}")


def _differences(key: CallSignature, counted: CallCounts) -> Iterator[str]:
    """How the timing of a call that is written differs from the model's."""
    if key.autocast is not None:
        yield "it was called under autocast, and is timed without"
    if not key.gradients:
        if counted.traced:
            yield "a graph or transform hides whether it needs a backward pass, so it is timed without one"
        return
    if counted.backward < counted.count:
        yield (
            "calls that needed a gradient are timed with a backward pass, which some of them never got; "
            "capture inference under torch.no_grad(), and training without checkpointing"
        )
    frozen = [
        name
        for name, leaf in key.leaves
        if isinstance(leaf, Layout) and getattr(torch, leaf.dtype).is_floating_point
        if name not in key.gradients and name.partition("[")[0] not in key.proxy.spec.constants
    ]
    if frozen:
        yield f"it is timed with a gradient for {', '.join(frozen)}, which the model did not need"


def _variants(calls: list[dict[str, Any]]) -> dict[str, list[str]]:
    return {
        name: list(dict.fromkeys(call["variant"][name] for call in calls)) for name in calls[0]["variant"]
    }


def _as_yaml(params: Mapping[str, Any]) -> str:
    plain = json.loads(json.dumps(params, default=str))  # paths and dtypes become text, and tuples lists
    notes = {"not_reproduced": plain.pop("not_reproduced")}
    dump: Any = functools.partial(yaml.dump, Dumper=_Dumper, sort_keys=False, width=math.inf)
    text = dump(_given(plain), default_flow_style=None)
    return HEADER + text + (dump(notes) if _given(notes) else "")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, [], {})}
