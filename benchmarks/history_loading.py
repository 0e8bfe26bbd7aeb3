"""How long a year of nightly runs takes to load, to search for steps, and to report on.

    python benchmarks/history_loading.py results/latest

The given run is copied to each of 365 nights, with 2% of noise on its times.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import opbench
from opbench.report import page, recent_changes
from opbench.report.history import HistoryReport
from opbench.store.history import load_history
from opbench.workbench import simulation


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--nights", type=int, default=365)
    given = parser.parse_args()
    real, random = opbench.load_run(given.run), np.random.default_rng(0)
    print(f"{given.nights} nights of {len(real.checks):,} checks and {len(real.timings):,} timings")
    with tempfile.TemporaryDirectory() as results:
        for night in range(given.nights):
            medians = real.timings["median_us"] * np.exp(random.normal(0, 0.02, len(real.timings)))
            timings = simulation.with_medians(real.timings, medians)
            last = simulation.write_night(Path(results), night, real.checks, timings)
        with timed("load every night"):
            past = HistoryReport(load_history(results))
        with timed("find steps and drifting errors"):
            past.events(), past.drift()
        with timed("the last night's page, without drawing its plots"):
            run = opbench.load_run(last)
            found = recent_changes.of_run(run)
            page.render(run, [], found)
        assert len(past.history.runs) == given.nights and not found.warnings


if __name__ == "__main__":
    main()
