"""Write simulated nightly runs, for trying the history tools. Nothing in them is measured."""

import hashlib
import itertools
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opbench.params import plan
from opbench.store import tables
from opbench.store.files import write_json
from opbench.store.runs import COMPLETE, FORMAT

MACHINE = "Simulated CPU"
_FIRST_NIGHT = datetime(2025, 1, 1, 2, 17, tzinfo=UTC)
_COST = {"pytorch": 4.0, "torch_compile": 1.6, "cpp": 1.0}


def commit_of(night: int) -> str:
    return hashlib.sha256(str(night).encode()).hexdigest()[:40]


def checks_frame(keys: list[dict[str, str]]) -> pd.DataFrame:
    margins = np.random.default_rng(0).uniform(0.03, 0.15, len(keys))
    rows = (
        key | {"mode": "native", "status": "ok", "margin": margin}
        for key, margin in zip(keys, margins, strict=True)
    )
    return tables.as_frame(rows, plan.tables()["checks"]["columns"])


def timings_frame(keys: list[dict[str, str]], medians: Any) -> pd.DataFrame:
    shared = {"status": "ok", "device_name": MACHINE, "threads": 2, "cache": "warm", "suspect": False}
    rows = (key | shared | {"samples_us": []} for key in keys)
    frame = tables.as_frame(rows, plan.tables()["timings"]["columns"])
    return with_medians(frame.assign(dispatched="cpp"), medians)


def with_medians(timings: pd.DataFrame, medians: Any) -> pd.DataFrame:
    values = np.asarray(medians, dtype=float)
    return timings.assign(median_us=values, low_us=values * 0.995, high_us=values * 1.005)


def write_night(results: Path, night: int, checks: pd.DataFrame, timings: pd.DataFrame, **more: Any) -> Path:
    """Write a complete run of these rows. `more` overrides entries of its run.json."""
    started = _FIRST_NIGHT + timedelta(days=night)
    folder = results / f"{started:%Y%m%d-%H%M%S}-0000000"
    pairs = pd.concat([rows[["op", "backend"]] for rows in (checks, timings)]).drop_duplicates()
    frames = {"checks": checks, "timings": timings, "availability": pairs.assign(available=True, reason="")}
    for name, frame in frames.items():
        tables.write_parquet(folder / f"{name}.parquet", frame)
    jobs = [
        {"name": f"{table}-{number}", "table": table, "op": op, "planned": count}
        for table in ("checks", "timings")
        for number, (op, count) in enumerate(frames[table]["op"].value_counts(sort=False).items())
    ]
    meta = {
        "format_version": FORMAT,
        "name": folder.name,
        "state": COMPLETE,
        "started": started.isoformat(),
        "notes": ["A simulated run: nothing in it was measured."],
        "params": {},
        "engine": "simulation",
        "commit": commit_of(night),
        "device": "cpu",
        "hardware": {"cpu": MACHINE, "cores": 2, "memory_gib": 8, "gpus": []},
        "versions": {"torch": "2.12.0"},
        "tables": plan.tables(),
        "jobs": jobs,
    }
    write_json(folder / "run.json", meta | more)
    return folder


def small_frames(ops: tuple[str, ...] = ("rmsnorm",)) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Checks and timings of three backends on six cases of each op."""
    checks, timings, medians = [], [], []
    for op, dtype, rows, backend in itertools.product(ops, ("float32", "bfloat16"), (1, 256, 4096), _COST):
        case = {"op": op, "backend": backend, "dtype": dtype, "device": "cpu", "variant": "default"}
        case["shape"] = f"rows={rows} cols=2048"
        checks += [case | {"probe": probe} for probe in ("base", "gradient.all")]
        timings.append(case | {"direction": "forward", "clock": "wall"})
        medians.append(_COST[backend] * (5 + rows * (0.5 if dtype == "float32" else 0.3)))
    return checks_frame(checks), timings_frame(timings, medians)


def write_example_history(results: Path) -> None:
    """Write sixty nights with 2% noise, outliers, three slow nights, two steps and a growing error."""
    random = np.random.default_rng(0)
    checks, timings = small_frames()
    slowed = (timings["backend"] == "cpp") & (timings["dtype"] == "bfloat16")
    creeping = (checks["backend"] == "cpp") & (checks["dtype"] == "bfloat16") & (checks["probe"] != "base")
    for night in range(60):
        is_outlier = random.random(len(timings)) < 0.02
        factors = np.exp(random.normal(0, 0.02, len(timings))) * np.where(is_outlier, 1.3, 1)
        factors *= 1.25 if night in (9, 33, 34) else 1
        factors *= np.where((timings["backend"] == "torch_compile") & (night >= 20), 0.8, 1)
        factors *= np.where(slowed & (night >= 48), 1.15, 1)
        margins = checks["margin"] * np.where(creeping, 1.03**night, 1)
        versions = {"torch": "2.13.0" if night >= 20 else "2.12.0"}
        tonight = with_medians(timings, timings["median_us"] * factors)
        write_night(results, night, checks.assign(margin=margins), tonight, versions=versions)
