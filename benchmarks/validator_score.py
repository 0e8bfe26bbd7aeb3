"""Score `opbench check FILE` on a folder of labelled cases.

    python benchmarks/validator_score.py FOLDER [--seeds 0 1 2 3 4] [--jobs 2] [--strict] [--reports DIR]

FOLDER holds .py files that define `inputs`, `reference` and `candidate`, and a `manifest.json` that maps
each file's name to {"faulty": true or false, "kind": ...}. Each run is the command line's own entry point,
in a process forked after the imports. A faulty case counts only if it exits 1 and shows the symptom of its
kind. A sound one must exit 0. With --strict, the faulty cases are checked so; sound ones never are.
"""

import argparse
import contextlib
import csv
import io
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import opbench.cli
import opbench.store.tables
from opbench.validation.plan import matches


class Symptom(NamedTuple):
    probes: str
    kinds: str
    reason: str = ""


NUMERIC = "value non-finite mismatch"
# How each kind of fault must show. Unless `base` is named, it must pass in that row's dtype: otherwise
# something else is wrong with the case, and every probe would report it.
SYMPTOMS = {
    "autocast": Symptom("contract.autocast", f"error metadata {NUMERIC}"),
    "autotune_config": Symptom("base shape", NUMERIC, "autotune configuration"),
    "autotune_trials": Symptom("base", "value"),
    "broadcasting": Symptom("argument.broadcast", f"error {NUMERIC}"),
    "cancellation": Symptom("values.large_mean values.tiny", NUMERIC),
    "double_backward": Symptom("gradient.second", "value", "second derivative"),
    "empty_dim": Symptom("shape.empty", "error metadata"),
    "eps": Symptom("base values.tiny", NUMERIC),
    "flaky": Symptom("base contract.repeat", "flaky"),
    "global_race": Symptom("base", "error", "race"),
    "global_state": Symptom("base contract.state", "global state"),
    "grid_limit": Symptom("gpu.grid shape.long", "error", "grid"),
    "half_accumulation": Symptom("shape.long", "value"),
    "input_layout": Symptom("layout", NUMERIC),
    "input_mutated": Symptom("base layout", "mutation"),
    "int32_offset": Symptom("gpu.stride", "error", "overflow"),
    "integer_input_values": Symptom("argument.index", f"error {NUMERIC}"),
    "lazy_conjugate": Symptom("argument.conjugate", "value"),
    "masked_inf": Symptom("values.masked values.huge", NUMERIC),
    "memory_retention": Symptom("contract.memory", "kept memory"),
    "mixed_dtypes": Symptom("argument.dtype", NUMERIC),
    "nan_swallowed": Symptom("values.nan", "lost NaN"),
    "one_dtype": Symptom("base shape", "value"),
    "one_gradient": Symptom("base gradient.all", "value", "^gradient of"),
    "one_output": Symptom("base", "value", "^output"),
    "optional_none": Symptom("argument.none", NUMERIC),
    "output_aliasing": Symptom("base", "aliasing"),
    "output_metadata": Symptom("base", "metadata"),
    "overflow": Symptom("values.large values.huge values.large_mean", NUMERIC),
    "random_op": Symptom("base contract.random", "constant seed"),
    "reduced_precision": Symptom("base", "value"),
    "relative_error_in_tail": Symptom("argument.shift", "value"),
    "rounding_bias": Symptom("base shape values.ties", "bias mismatch"),
    "saved_overwritten": Symptom("gradient.twice", "value error", "second backward"),
    "scalar_argument": Symptom("argument.scalar", NUMERIC),
    "single_element": Symptom("shape", NUMERIC),
    "size_one_dim": Symptom("shape.one", "mutation metadata value"),
    "stale_cache": Symptom("base contract.stale", "value", "changed in place"),
    "tail_mask": Symptom("shape.odd shape.block", NUMERIC),
    "ties_duplicates": Symptom("base values.ties shape", "mismatch value"),
    "tiny_output": Symptom("shape.long values.large", "value"),
    "triton_specialisation": Symptom("shape.one", "error", "did not compile"),
    "undefined_lanes": Symptom("gpu.masked_load", "undefined lanes"),
    "uninitialised": Symptom("shape", "non-finite mismatch"),
    "upstream_assumed": Symptom("base gradient.all", "value", "^gradient of"),
    "upstream_layout": Symptom("upstream", NUMERIC),
    "upstream_mutated": Symptom("base gradient.all", "mutation", "overwrites the upstream"),
    "weight_gradient": Symptom("shape", "value", "^gradient of"),
    "wide_row": Symptom("shape.long", NUMERIC),
    "zero_row": Symptom("values.zeros", NUMERIC),
}


class Result(NamedTuple):
    code: object
    seconds: float
    text: str
    rows: list[dict[str, str]]


def run_command(path: Path, seed: int, strict: bool) -> Result:
    """The case's own code runs in the command's workers, so one process can serve case after case."""
    output, code = io.StringIO(), None
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "rows.csv")
        sys.argv = ["opbench", "check", str(path), "--seed", str(seed), "--artifacts", folder]
        sys.argv += ["--csv", str(table)] + ["--strict"] * strict
        start = time.perf_counter()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                opbench.cli.main()
            except SystemExit as leaving:
                code = leaving.code
        seconds = time.perf_counter() - start
        rows = list(csv.DictReader(io.StringIO(table.read_text()))) if table.exists() else []
    return Result(code, seconds, output.getvalue(), [row for row in rows if row["backend"] == "candidate"])


def shows(symptom: Symptom, rows: list[dict[str, str]]) -> dict[str, str] | None:
    """The first failure that is this symptom."""
    probes = symptom.probes.split()
    plainly_right = {row["dtype"] for row in rows if row["probe"] == "base" and row["status"] == "ok"}
    for row in (each | other for each in rows for other in [{}, *json.loads(each["also"] or "[]")]):
        if (
            row["status"] in ("wrong", "error")
            and matches(row["probe"], probes)
            and f" {row['kind']} " in f" {symptom.kinds} "
            and re.search(symptom.reason, row["reason"])
            and ("base" in probes or row["dtype"] in plainly_right)
        ):
            return row
    return None


def score(
    folder: Path, manifest: dict, seed: int, pool: ProcessPoolExecutor, given: argparse.Namespace
) -> bool:
    strict, reports = [given.strict and case["faulty"] for case in manifest.values()], given.reports
    results = pool.map(run_command, [folder / name for name in manifest], [seed] * len(manifest), strict)
    flagged, caught, accused, seconds = 0, 0, 0, []
    for (name, case), result in zip(manifest.items(), results, strict=True):
        seconds.append(result.seconds)
        if case["faulty"]:
            row = shows(SYMPTOMS[case["kind"]], result.rows) if result.code == 1 else None
            flagged, caught = flagged + (result.code == 1), caught + bool(row)
            verdict = f"{row['probe']} {row['dtype']}: {row['reason'][:90]}" if row else "MISSED"
        else:
            accused += result.code != 0
            verdict = "passes" if result.code == 0 else "ACCUSED"
        print(f"  {name:40} exit {result.code} {result.seconds:5.1f} s  {verdict}", flush=True)
        if reports:
            reports.mkdir(parents=True, exist_ok=True)
            (reports / f"{name}.{seed}.txt").write_text(result.text)
    faulty = sum(case["faulty"] for case in manifest.values())
    print(
        f"seed {seed}: {flagged} of {faulty} faulty cases exit 1, {caught} for the stated fault; "
        f"{accused} of {len(manifest) - faulty} sound ones accused; "
        f"median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s",
        flush=True,
    )
    return caught == faulty and not accused


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--jobs", type=int, default=1, help="cases at a time; they share torch's threads")
    parser.add_argument("--strict", action="store_true", help="check the faulty cases with --strict")
    parser.add_argument("--match", default="", help="only files whose name matches this regular expression")
    parser.add_argument("--reports", type=Path, help="keep each run's report here, to read the causes")
    given = parser.parse_args()
    manifest = json.loads((given.folder / "manifest.json").read_text())
    manifest = {name: case for name, case in manifest.items() if re.search(given.match, name)}
    if not manifest:
        parser.error("no case to run")
    if unknown := {case["kind"] for case in manifest.values() if case["faulty"]} - SYMPTOMS.keys():
        parser.error(f"SYMPTOMS does not say how these kinds must show: {', '.join(sorted(unknown))}")
    torch.set_num_threads(max(torch.get_num_threads() // given.jobs, 1))
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("fork")) as pool:
        perfect = [score(given.folder, manifest, seed, pool, given) for seed in given.seeds]
    return int(not all(perfect))


if __name__ == "__main__":
    sys.exit(main())
