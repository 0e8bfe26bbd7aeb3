"""Time a quick check of the built-in Triton backends here and in another checkout, taking turns op by op.

    python benchmarks/emulator_speed.py OTHER_CHECKOUT [OP ...]

Run it twice: the first run fills the build caches.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from opbench import ops

CHECK = """
import json, sys, time, opbench.validation.api
start = time.perf_counter()
frame = opbench.check(sys.argv[1], backends="triton", probes="quick").frame
print(json.dumps([time.perf_counter() - start, len(frame), int((frame["status"] == "skipped").sum())]))
"""


def measure(checkout: Path, op: str) -> list[float]:
    """Seconds, rows and skipped rows."""
    environment = os.environ | {"PYTHONPATH": str(checkout / "lib")}
    return json.loads(subprocess.check_output([sys.executable, "-c", CHECK, op], env=environment))


def main() -> None:
    checkouts = Path(sys.argv[1]).absolute(), Path(__file__).absolute().parents[1]
    names = sys.argv[2:] or [
        name for name in ops.__all__ if "triton" in getattr(getattr(ops, name), "backends", ())
    ]
    totals = [0.0] * 6
    print(
        " " * 20 + "".join(f"{side + ': seconds':>16}{'rows':>8}{'skipped':>8}" for side in ("other", "here"))
    )
    for name in [*names, "total"]:
        row = totals if name == "total" else [value for each in checkouts for value in measure(each, name)]
        print(
            f"{name:20}"
            + "{:16.1f}{:8.0f}{:8.0f}".format(*row[:3])
            + "{:16.1f}{:8.0f}{:8.0f}".format(*row[3:]),
            flush=True,
        )
        if name != "total":
            totals = [total + value for total, value in zip(totals, row, strict=True)]
    print(f"here it takes {totals[3] / totals[0]:.2f} times as long")


if __name__ == "__main__":
    main()
