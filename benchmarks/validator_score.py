"""Score `opbench check FILE` on a folder of labelled cases.

    python benchmarks/validator_score.py FOLDER [--seeds 0 1 2 3 4]

FOLDER holds .py files that define `inputs`, `reference` and `candidate`, and a `manifest.json` that maps
each file's name to {"faulty": true or false, "kind": ...}. Each run is the command line's own entry point,
in a process forked after the imports.
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import opbench.cli
import opbench.validation
from opbench.harness.workers import run_in_worker


def run_command(path: Path, seed: int) -> Iterator[tuple[object, float, str]]:
    output, code = io.StringIO(), None
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as artifacts, contextlib.redirect_stdout(output):
        sys.argv = ["opbench", "check", str(path), "--seed", str(seed), "--artifacts", artifacts]
        try:
            opbench.cli.main()
        except SystemExit as leaving:
            code = leaving.code
    yield code or 0, time.perf_counter() - start, output.getvalue()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--reports", type=Path, help="keep each run's report here, to read the causes")
    arguments = parser.parse_args()
    manifest = json.loads((arguments.folder / "manifest.json").read_text())
    faulty = sum(case["faulty"] for case in manifest.values())
    mistakes = 0
    for seed in arguments.seeds:
        caught, accused, seconds = 0, 0, []
        for name, case in manifest.items():
            ((code, took, report),) = run_in_worker(run_command, arguments.folder / name, seed, timeout=1800)
            seconds.append(took)
            caught += case["faulty"] and code == 1
            accused += not case["faulty"] and code != 0
            if code != int(case["faulty"]):
                mistakes += 1
                print(f"seed {seed}: {name} ({case['kind']}) exits {code}\n{report}", flush=True)
            if arguments.reports:
                arguments.reports.mkdir(parents=True, exist_ok=True)
                (arguments.reports / f"{name}.{seed}.txt").write_text(report)
        print(
            f"seed {seed}: caught {caught} of {faulty}, accused {accused} of {len(manifest) - faulty}; "
            f"median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s",
            flush=True,
        )
    return int(mistakes > 0)


if __name__ == "__main__":
    sys.exit(main())
