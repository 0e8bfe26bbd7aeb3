"""Time unchanged code again and again, as data for `history_accuracy.py`.

    python benchmarks/record_timings.py OUT.parquet [--runs 40] [--budget 0.1]

Each run is a new process that times three ops: 84 rows. OUT is written again after each.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd

import opbench
from opbench.store import ranking
from opbench.store.series import KEYS

SHAPES = {
    "rmsnorm": {"rows": [1, 32, 512], "cols": 2048},
    "silu_and_mul": {"rows": [1, 32, 128], "cols": 11008},
    "rope": {"batch": 1, "seq": [1, 32, 512], "heads": 16, "kv_heads": 2, "head_dim": 128},
}
VALUES = ["median_us", "low_us", "high_us"]


def one_run(budget: float) -> pd.DataFrame:
    """The timings that history would keep: those on a busy CPU are left out."""
    frames = [
        opbench.bench(
            op,
            shapes=shapes,
            dtypes=["float32", "bfloat16"],
            backends=["pytorch", "cpp", *(["torch_native"] if op == "rmsnorm" else [])],
            directions=["forward", "forward+backward"],
            budget=budget,
        ).frame
        for op, shapes in SHAPES.items()
    ]
    rows = ranking.repeatable(pd.concat(frames).query("status == 'ok'"))
    return rows[[*KEYS["timings"], *VALUES]].astype(dict.fromkeys(VALUES, "float32"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--budget", type=float, default=0.1)
    options = parser.parse_args()
    runs = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for run in range(options.runs):
            runs.append(pool.submit(one_run, options.budget).result().assign(run=run))
            pd.concat(runs).to_parquet(options.out, index=False, compression="zstd")
            print(f"run {run}: {len(runs[-1])} rows", flush=True)


if __name__ == "__main__":
    main()
