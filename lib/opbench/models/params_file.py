"""Captured calls as a params file, with a note for whatever the file does not reproduce."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from opbench.dispatch import OpsProxy
from opbench.errors import UsageError
from opbench.models.case_inference import Factory, NotReproducible
from opbench.models.observed import Kind, Layout, Tally, in_words
from opbench.models.sources import Source
from opbench.report.markdown import plural
from opbench.store.files import write_atomically

MOST_KINDS = 1000  # keeps the file within the limits of a params file
HEADER = "# Written by opbench capture. The tensors' values come from each op's input factory.\n"

Sources = Mapping[OpsProxy, Source | None]


class NothingReproduced(UsageError):
    """Calls were made, and a params file can hold none of them."""


def require_writable(path: Path) -> None:
    """Only an earlier capture is replaced."""
    try:
        if path.exists() and path.stat().st_size:
            with path.open(errors="replace") as file:
                if file.read(len(HEADER)) != HEADER:
                    raise UsageError(f"will not overwrite {path}: it was not written by a capture")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, tallies: Mapping[Kind, Tally], sources: Sources, more: Mapping[str, Any]) -> list[str]:
    if taken := [key for key in ("ops", "variants", "calls", "not_reproduced") if key in more]:
        raise UsageError(f"the capture writes the key {taken[0]} itself")
    require_writable(path)
    devices = Counter[str]()
    for kind, tally in tallies.items():
        devices[kind.device] += tally.count
    device = devices.most_common(1)[0][0]
    calls, notes = _reproduce(tallies, sources, device)
    if not calls:
        raise NothingReproduced("\n  ".join(["no call can be reproduced, so nothing was written:", *notes]))
    every = [call for own in calls.values() for call in own]
    params = {
        "ops": [source.seen_from(path.resolve().parent) for proxy in calls if (source := sources[proxy])],
        "device": device if device in ("cpu", "cuda") else "auto",
        "dtypes": list(dict.fromkeys(call["dtype"] for call in every)),
        "variants": {proxy.name: used for proxy, own in calls.items() if (used := _variants(own))},
        "calls": {proxy.name: own for proxy, own in calls.items()},
        "not_reproduced": notes,
    }
    try:
        write_atomically(path, _as_yaml(params | dict(more)))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return notes


def _reproduce(
    tallies: Mapping[Kind, Tally], sources: Sources, device: str
) -> tuple[dict[OpsProxy, list[dict[str, Any]]], list[str]]:
    commonest = set(sorted(tallies, key=lambda kind: -tallies[kind].count)[:MOST_KINDS])
    factories = {proxy: Factory(proxy) for proxy in sources}
    calls: dict[OpsProxy, list[dict[str, Any]]] = {}
    lost: dict[tuple[str, str], list[Kind]] = {}
    notes: list[str] = []
    for kind, tally in tallies.items():
        proxy = kind.proxy
        try:
            if kind not in commonest:
                raise NotReproducible(f"only the {MOST_KINDS:,} commonest kinds of call are written")
            _require_runnable(kind, sources, device, [other.name for other in calls if other is not proxy])
            call = factories[proxy].recover(dict(kind.leaves))
        except NotReproducible as reason:
            lost.setdefault((proxy.name, str(reason)), []).append(kind)
            continue
        calls.setdefault(proxy, []).append({"count": tally.count, "direction": kind.direction} | call)
        notes += [f"{proxy.name}: {note}." for note in _differences(kind, tally)]
    for proxy in calls:
        for name in sorted(factories[proxy].unseen):
            notes.append(f"{proxy.name}: {name} shows in no argument's size, so it stays at its default.")
        for name in source.left_out if (source := sources[proxy]) else ():
            notes.append(f"{proxy.name}: its backend {name} is left out, unless a plugin registers it.")
    left_out = [
        f"{name}: left out {plural(sum(tallies[kind].count for kind in kinds), 'call')}, "
        f"such as ({in_words(dict(kinds[0].leaves))}): {reason}."
        for (name, reason), kinds in lost.items()
    ]
    return calls, list(dict.fromkeys([*left_out, *notes]))


def _require_runnable(kind: Kind, sources: Sources, device: str, other_ops: list[str]) -> None:
    if kind.proxy.spec.inputs is None:
        raise NotReproducible("it has no input factory; give it one with opbench.op(inputs=...)")
    if sources[kind.proxy] is None:
        raise NotReproducible("a run loads ops from files; define it at the top level of a .py file")
    if kind.proxy.name in other_ops:
        raise NotReproducible("another op has the same name")
    if kind.device != device:
        raise NotReproducible(f"a run has one device, and most calls were on {device}, not {kind.device}")


def _differences(kind: Kind, tally: Tally) -> Iterator[str]:
    """How the timing of a call that is written differs from the model's."""
    if kind.autocast is not None:
        yield "it was called under autocast, and is timed without"
    if not kind.gradients:
        if tally.traced:
            yield "a graph or transform hides whether it needs a backward pass, so it is timed without one"
        return
    if tally.backward < tally.count:
        yield (
            "calls that needed a gradient are timed with a backward pass, which some of them never got; "
            "capture inference under torch.no_grad(), and training without checkpointing"
        )
    frozen = [
        name
        for name, leaf in kind.leaves
        if isinstance(leaf, Layout) and getattr(torch, leaf.dtype).is_floating_point
        if name not in kind.gradients and name.partition("[")[0] not in kind.proxy.spec.constants
    ]
    if frozen:
        yield f"it is timed with a gradient for {', '.join(frozen)}, which the model did not need"


def _variants(calls: list[dict[str, Any]]) -> dict[str, list[str]]:
    return {
        name: list(dict.fromkeys(call["variant"][name] for call in calls)) for name in calls[0]["variant"]
    }


def _as_yaml(params: Mapping[str, Any]) -> str:
    lines = []
    for key, value in params.items():
        if key == "calls":
            lines.append("calls:")
            for op, calls in value.items():
                lines += [f"  {_inline(op)}:", *(line for call in calls for line in _call_lines(call))]
        elif key == "variants" and value:
            lines += [f"{key}:", *(f"  {_inline(op)}: {_inline(own)}" for op, own in value.items())]
        elif key == "not_reproduced" and value:
            lines += [f"{key}:", *(f"  - {_inline(note)}" for note in value)]
        elif value not in (None, [], {}):
            lines.append(f"{_inline(key)}: {_inline(value)}")
    return HEADER + "\n".join(lines) + "\n"


def _call_lines(call: Mapping[str, Any]) -> Iterator[str]:
    yield f"    - count: {call['count']}"
    for key in ("dtype", "shape", "variant", "direction"):
        if call[key] not in ({}, "forward"):
            yield f"      {key}: {_inline(call[key])}"
    yield from ["      arguments:"] if call["arguments"] else []
    for name, change in call["arguments"].items():
        # Always in quotes, since a bare word may be read as a flag.
        yield f"        {_inline(name)}: {json.dumps(change) if isinstance(change, str) else _inline(change)}"


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_inline, value))}]"
    is_word = isinstance(value, str) and value.isidentifier() and value.lower() != "null"
    return value if is_word else json.dumps(value, default=str)
