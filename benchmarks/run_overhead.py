"""What `opbench run` costs beyond its checks and timings, and how that grows with the number of cases.

    python benchmarks/run_overhead.py overhead    # a run, against the same work called directly
    python benchmarks/run_overhead.py scaling     # a run, against one with ten times the cases

Each side is a fresh process, with compile caches warmed beforehand. Memory is the peak of the
proportional set sizes, summed over the process tree. Exits 1 when a target is missed.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

OVERHEAD_TARGET, TIME_TARGET, MEMORY_TARGET = 1.25, 11.0, 1.5
SAMPLE_SECONDS = 1.0

# No notebook, run folder, plot or report: only the rows.
DIRECT = """
import json, sys, opbench
params = json.load(open(sys.argv[1]))
shared = {name: params[name] for name in ("backends", "dtypes")}
rows = 0
for op in params["ops"]:
    rows += len(opbench.check(op, probes="quick", shapes=params["shapes"][op], **shared).frame)
    rows += len(opbench.bench(op, budget=params["budget"], shapes=params["shapes"][op], **shared).frame)
print(rows)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float
    rows: int

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.peak_mib:6.0f} MiB {self.rows:6} rows"


def measure(command: list[str]) -> tuple[float, float, str]:
    """Seconds, peak MiB and standard output."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while True:
        try:
            output = process.communicate(timeout=SAMPLE_SECONDS)[0]
            break
        except subprocess.TimeoutExpired:
            peak = max(peak, tree_bytes(process))
    if process.returncode:
        sys.exit(f"exit code {process.returncode}:\n{output}")
    return time.monotonic() - began, peak / 2**20, output


def tree_bytes(root: psutil.Process) -> int:
    total = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def cost(params: dict[str, Any], *, direct: bool = False) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "params.json"
        file.write_text(json.dumps(params))
        if direct:
            seconds, peak, output = measure([sys.executable, "-c", DIRECT, str(file)])
            return Cost(seconds, peak, int(output))
        seconds, peak, _ = measure([sys.executable, "-m", "opbench", "run", str(file), "--results", scratch])
        jobs = json.loads((Path(scratch) / "latest/run.json").read_text())["jobs"]
        return Cost(seconds, peak, sum(job["planned"] for job in jobs if job["op"]))


def overhead(budget: float) -> bool:
    tokens = [1, 4, 16, 64, 128, 256]
    params = {
        "ops": ["rmsnorm", "silu_and_mul", "rope"],
        "backends": ["pytorch", "cpp"],
        "dtypes": ["float32", "bfloat16"],
        "budget": budget,
        "shapes": {
            "rmsnorm": {"rows": tokens, "cols": [1280, 2048]},
            "silu_and_mul": {"rows": tokens, "cols": [1536, 3420]},
            "rope": {"batch": 1, "seq": tokens, "heads": 16, "kv_heads": [2, 16], "head_dim": 128},
        },
    }
    direct, run = cost(params, direct=True), cost(params)
    assert direct.rows == run.rows, "the two sides must do the same work"
    ratio = run.seconds / direct.seconds
    print(f"direct {direct}\nrun    {run}\ntime: {ratio:.2f}x (target: at most {OVERHEAD_TARGET})")
    return ratio <= OVERHEAD_TARGET


def scaling(cases: int) -> bool:
    def params(count: int) -> dict[str, Any]:
        # Small tensors and a short budget, so that the batch's own cost for a row shows.
        shapes = {"rmsnorm": {"rows": [1, 2, 3, 4], "cols": list(range(256, 256 + count // 4))}}
        return {"ops": "rmsnorm", "backends": "cpp", "dtypes": "float32", "budget": 0.02, "shapes": shapes}

    small, large = cost(params(cases)), cost(params(10 * cases))
    times, memory = large.seconds / small.seconds, large.peak_mib / small.peak_mib
    print(f"{cases:5} shapes {small}\n{10 * cases:5} shapes {large}")
    print(f"time: {times:.2f}x (target: at most {TIME_TARGET})")
    print(f"memory: {memory:.2f}x (target: at most {MEMORY_TARGET})")
    return times <= TIME_TARGET and memory <= MEMORY_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["overhead", "scaling"])
    parser.add_argument("--budget", type=float, default=2.0, help="overhead: seconds of sampling a case")
    parser.add_argument("--cases", type=int, default=60, help="scaling: shapes in the smaller run")
    options = parser.parse_args()
    measure(
        [
            sys.executable,
            "-m",
            "opbench",
            "bench",
            "rmsnorm",
            "silu_and_mul",
            "rope",
            "-b",
            "cpp",
            "--budget",
            "0.01",
        ]
    )
    return int(not (overhead(options.budget) if options.which == "overhead" else scaling(options.cases)))


if __name__ == "__main__":
    sys.exit(main())
