"""A timing row: its columns, and how samples become one."""

from typing import Any

from opbench.errors import shorten
from opbench.statuses import Cause, Status
from opbench.timing import statistics
from opbench.timing.ceilings import Ceilings
from opbench.timing.plan import TIMING_KEY
from opbench.timing.reference import Traffic

Row = dict[str, Any]

# Stored runs depend on these names. A missing value is "", None, False or [], by type.
TIMING_COLUMNS: dict[str, type] = {
    **dict.fromkeys(TIMING_KEY, str),
    "status": str,
    "reason": str,
    "cause": str,
    "reproduce": str,
    "median_us": float,
    "low_us": float,
    "high_us": float,
    "speedup": float,
    "speedup_low": float,
    "speedup_high": float,
    "verdict": str,
    "margin": float,
    "torch_baseline": str,
    "torch_speedup": float,
    "torch_speedup_low": float,
    "torch_speedup_high": float,
    "torch_verdict": str,
    "dispatched": str,
    "default_backend": str,
    "bucket": str,
    "descriptor": str,
    "fingerprint": str,
    "sources": str,
    "first_call_us": float,
    "peak_bytes": int,
    "bytes_moved": float,
    "flops": float,
    "gb_per_s": float,
    "tflop_per_s": float,
    "ceiling_gb_per_s": float,
    "ceiling_tflop_per_s": float,
    "ceiling_share": float,
    "suspect": bool,
    "disturbed": bool,
    "flags": str,
    "note": str,
    "device_name": str,
    "threads": int,
    "cache": str,
    "sm_clock_mhz": float,
    "calls_per_sample": int,
    "dropped_samples": int,
    "samples_us": list,
}


def complete(values: Row) -> Row:
    """A row with every column, in order."""
    return {name: _typed(kind, values.get(name)) for name, kind in TIMING_COLUMNS.items()}


def _typed(kind: type, value: Any) -> Any:
    if value is None:
        return None if kind in (float, int) else kind()
    return kind(value)


def failure(status: Status, cause: Cause, reason: str) -> Row:
    return {"status": status, "cause": cause, "reason": shorten(reason)}


def latency(seconds: list[float]) -> Row:
    samples_us = [1e6 * sample for sample in seconds]
    value, low, high = statistics.median(samples_us)
    return {"status": Status.OK, "median_us": value, "low_us": low, "high_us": high, "samples_us": samples_us}


def against_baseline(seconds: list[float], baseline: list[float], margin: float) -> Row:
    if seconds is baseline:
        return {"speedup": 1.0, "speedup_low": 1.0, "speedup_high": 1.0}
    ratio = statistics.ratio(seconds, baseline)
    value, low, high = ratio.inverse()
    verdict = statistics.verdict(ratio, margin)
    return {"speedup": value, "speedup_low": low, "speedup_high": high, "verdict": verdict, "margin": margin}


def spoil_their_ratio(*rows: Row) -> bool:
    """Whether a busy CPU disturbed one of these on several threads. On one thread it slows all alike."""
    return any(row["disturbed"] and row["threads"] > 1 for row in rows)


def rates(seconds: float, traffic: Traffic, ceilings: Ceilings, dtype: str, cold: bool) -> Row:
    moved = traffic.forward_bytes + traffic.backward_bytes
    bandwidth = ceilings.bandwidth(float("inf") if cold else moved)
    row = {"bytes_moved": moved, "gb_per_s": moved / seconds / 1e9, "ceiling_gb_per_s": bandwidth / 1e9}
    least_seconds = moved / bandwidth
    # Ops declare forward FLOPs only, and no factor gives backward's for every op.
    if (flops := traffic.forward_flops) is not None and not traffic.backward_bytes:
        row |= {"flops": flops, "tflop_per_s": flops / seconds / 1e12}
        if compute := traffic.rate_factor * ceilings.flops_a_second.get(dtype, 0):
            row["ceiling_tflop_per_s"] = compute / 1e12
            least_seconds = max(least_seconds, flops / compute)
    return row | {"ceiling_share": least_seconds / seconds}


def suspicion(seconds: float, traffic: Traffic, ceilings: Ceilings, dtype: str) -> dict[str, str]:
    """A note, if even forward's work, the least that the call can have done, is too much for that time."""
    excess = ceilings.beaten(seconds, traffic.forward_bytes, traffic.plain_flops, dtype)
    return {"suspect": f"{excess}: it skips work, or the op overstates its bytes or FLOPs"} if excess else {}


def remarks(notes: dict[str, str], row: Row | None = None) -> Row:
    """The columns that hold these notes by their flags, after those that `row` has."""
    row = row or {"flags": "", "note": ""}
    flags, texts = [*row["flags"].split(), *notes], filter(None, [row["note"], *notes.values()])
    return {"suspect": "suspect" in flags, "flags": " ".join(flags), "note": "; ".join(texts)}
