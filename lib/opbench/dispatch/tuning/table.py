"""A tuning table's entries, the buckets that calls fall into, and the table's file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.dispatch.runners import Descriptor
from opbench.sources.source import Source

FORMAT_VERSION = 2
_STRIDED = " strided]"


@dataclass(frozen=True)
class Entry:
    op: str
    device: str  # cpu or cuda
    hardware: str
    direction: str
    bucket: str
    descriptor: Descriptor
    default: str  # the backend that it beat
    speedup: float
    fingerprints: Mapping[str, str]  # of both backends
    # By backend. Empty where the table or its run is of format 1, and then the fingerprints decide.
    sources: Mapping[str, tuple[Source, ...]] = field(default_factory=dict)


def bucket(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """Name a bucket by the flags, and each tensor's dtype, rows and columns, rounded up to powers of two.

    A tensor that is not contiguous is marked, since a backend may have to copy it.
    Leading dimensions fold into rows, so a model's (batch, seq, hidden) finds what (rows, cols) measured.
    """
    words = []
    for value in pytree.tree_leaves((args, dict(kwargs))):
        if isinstance(value, Tensor):
            cols = value.shape[-1] if value.ndim else 1
            dtype = str(value.dtype).removeprefix("torch.")
            size = f"{_round_up(value.numel() // max(cols, 1))}x{_round_up(cols)}"
            is_strided = value.layout is torch.strided and not value.is_contiguous()
            words.append(f"{dtype}[{size}{_STRIDED if is_strided else ']'}")
        elif value is None or isinstance(value, (bool, int, str)):
            words.append(str(value))
    return " ".join(words)


def contiguous(bucket: str) -> str:
    """The bucket of the same call on contiguous tensors."""
    return bucket.replace(_STRIDED, "]")


def by_dimension(tensor: Tensor) -> str:
    """Describe a tensor for an op's own bucket, with each dimension rounded up apart."""
    sizes = "x".join(str(_round_up(size)) for size in tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')}[{sizes}]"


def _round_up(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


def as_text(entries: list[Entry], run: str) -> str:
    """The table's file. Entries share their sources, which stand once under their fingerprint."""
    items = [{k: v for k, v in asdict(entry).items() if k != "sources"} for entry in entries]
    sources = {
        entry.fingerprints[name]: [source.with_tilde().as_json() for source in own]
        for entry in entries
        for name, own in entry.sources.items()
    }
    table = {"format_version": FORMAT_VERSION, "run": run, "entries": items, "sources": sources}
    return json.dumps(table, indent=2) + "\n"


def read_entries(path: Path) -> list[Entry]:
    """Read a table's file. ValueError names what is wrong with it."""
    try:
        table = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read the tuning table {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a tuning table: {error}") from None
    version = table.get("format_version") if isinstance(table, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this opbench reads up to {FORMAT_VERSION}; upgrade it"
        )
    if version not in range(1, FORMAT_VERSION + 1) or not isinstance(table.get("entries"), list):
        raise ValueError(f"{path} is not a tuning table: it needs format_version and entries")
    try:
        sources = {key: tuple(map(Source.from_json, own)) for key, own in table.get("sources", {}).items()}
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{path} has broken sources: {error}") from None
    entries = []
    for number, item in enumerate(table["entries"], 1):
        try:
            entries.append(_entry(item, sources))
        except TypeError as error:
            raise ValueError(f"{path}, entry {number}: {error}") from None
    return entries


def _entry(item: Any, sources: Mapping[str, tuple[Source, ...]]) -> Entry:
    kinds: dict[str, Any] = {each.name: str for each in fields(Entry) if each.name != "sources"}
    kinds |= {"descriptor": dict, "fingerprints": dict, "speedup": (int, float)}
    for name, kind in kinds.items():
        if not isinstance(item, dict) or not isinstance(item.get(name), kind):
            raise TypeError(f"{name} is missing or of the wrong type")
    values = {name: item[name] for name in kinds if name != "descriptor"}
    own = {name: sources[key] for name, key in item["fingerprints"].items() if key in sources}
    return Entry(**values, descriptor=Descriptor(**item["descriptor"]), sources=own)
