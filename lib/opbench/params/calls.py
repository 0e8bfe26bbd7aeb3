"""Resolve the params key `calls`, which lists a model's calls of an op and their counts."""

from collections.abc import Iterator, Mapping
from typing import Any

from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError, find_name
from opbench.params import parsers, schema
from opbench.params.loader import KeyPath, RawParams
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.targets.cases import MAX_SHAPES, as_list, dtype_name
from opbench.targets.resolving import LOAD_TIMEOUT
from opbench.targets.target import Target
from opbench.timing.options import DIRECTIONS, FORWARD

_CALL_KEYS = ("count", "dtype", "shape", "variant", "direction", "arguments")
_LAYOUT_KEYS = ("dtype", "size", "stride", "offset", "shares")


def resolve(raw: RawParams, where: KeyPath, given: Any, target: Target) -> list[dict[str, Any]]:
    """Each call with every key, dimension and variant filled in."""
    if not 0 < len(listed := as_list(given)) <= MAX_SHAPES:
        raise raw.error(where, f"expected from 1 to {MAX_SHAPES:,} calls, not {len(listed):,}")
    places = [where] if isinstance(given, Mapping) else [(*where, index) for index in range(len(listed))]
    calls = [_call(raw, place, call, target) for place, call in zip(places, listed, strict=True)]
    with raw.at(*where):
        known = _parameters(target) if any(call["arguments"] for call in calls) else []
    for place, call in zip(places, calls, strict=True):
        for name in call["arguments"]:
            with raw.at(*place, "arguments", name):
                parameter = name.partition("[")[0]
                if not name.startswith("argument ") and find_name("argument", parameter, known) != parameter:
                    raise UsageError(f"an argument's name keeps its letter case: {', '.join(known)}")
    return calls


def _call(raw: RawParams, where: KeyPath, given: Any, target: Target) -> dict[str, Any]:
    call: dict[str, Any] = {"count": 1, "dtype": target.dtypes[0], "shape": dict(target.dimensions)}
    call |= {"variant": {name: labels[0] for name, labels in target.variants.items()}}
    call |= {"direction": FORWARD, "arguments": {}}
    for key, place, value in raw.entries(where, given, "key", _CALL_KEYS):
        with raw.at(*place):
            if key == "count":
                if not (count := parsers.size(value)):
                    raise UsageError("expected a count from 1 up")
                call[key] = count
            elif key == "dtype":
                call[key] = dtype_name(value)
            elif key == "direction":
                call[key] = find_name("direction", str(value).replace(" ", ""), DIRECTIONS)
            elif key == "arguments":
                call[key] = _arguments(raw, place, value)
            elif key == "shape":
                for name, at, size in raw.entries(place, value, "dimension", target.dimensions):
                    with raw.at(*at):
                        call[key][name] = parsers.size(size)
            else:
                for name, at, label in raw.entries(place, value, "variant", target.variants):
                    with raw.at(*at):
                        call[key][name] = parsers.variant_label(label, target.variants[name])
    return call


def _arguments(raw: RawParams, where: KeyPath, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"expected values by argument, not {given!r:.60}")
    changes = {}
    for name, value in given.items():
        if isinstance(value, list):
            raise raw.error((*where, name), f"name a list's items one by one, as {name}[0]")
        is_tensor = isinstance(value, Mapping)
        changes[str(name)] = _layout(raw, (*where, name), value) if is_tensor else schema.convert(value)
    tensors = [name for name, change in changes.items() if isinstance(change, dict)]
    owners = [name for name in tensors if "shares" not in changes[name]]
    for name in tensors:
        if "shares" in changes[name]:
            with raw.at(*where, name, "shares"):
                changes[name]["shares"] = find_name(
                    "tensor in these arguments", changes[name]["shares"], owners
                )
    return changes


def _layout(raw: RawParams, where: KeyPath, given: Mapping[str, Any]) -> dict[str, Any]:
    layout: dict[str, Any] = {}
    for key, place, value in raw.entries(where, given, "key", _LAYOUT_KEYS):
        with raw.at(*place):
            if key in ("size", "stride"):
                layout[key] = [parsers.size(each) for each in as_list(value)]
            else:
                layout[key] = {"dtype": dtype_name, "offset": parsers.size, "shares": str}[key](value)
    if "size" in layout and len(layout.get("stride", layout["size"])) != len(layout["size"]):
        raise raw.error((*where, "stride"), f"expected {len(layout['size'])} strides, one for each size")
    return {key: layout[key] for key in _LAYOUT_KEYS if key in layout}


def _parameters(target: Target) -> list[str]:
    if target.proxy is not None:
        return list(_names(target))
    try:
        return list(run_in_worker(_names, target, timeout=LOAD_TIMEOUT))
    except WorkerDied as death:
        raise UsageError(f"cannot load {target.source}: {death.reason}") from None


def _names(target: Target) -> Iterator[str]:
    yield from argument_names(target.load()._pytorch_fallback)
