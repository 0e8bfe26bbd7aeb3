"""Everything that needs a GPU, into one folder, in ten minutes: checks, timings and the GPU tests.

Needs torch and triton. It installs nothing, uses no network and runs no notebook. The folder is a run folder:
where a package for plots or Parquet is missing, `opbench report FOLDER` finishes it on another machine.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from opbench.harness.cases import FAILURES
from opbench.harness.errors import describe_error
from opbench.harness.targets import resolve_targets
from opbench.store import load_run, writing
from opbench.store.journal import Journal
from opbench.store.runs import read_job
from opbench.suite import measuring, plan, provenance, tether

ROOT = Path(__file__).resolve().parents[1]
CHECK_SHARE, TIMING_SHARE = 0.35, 0.4  # of the time; the tests get the rest
REPORT_SECONDS = 30.0
FEW_OPS = 4  # for more, there is time for one dtype only

TOKENS = [1, 256, 4096]
HEADS = {"batch": 1, "heads": 16, "kv_heads": 2, "head_dim": 128}
IMAGES = {"images": [1, 8], "frames": 1, "height": 16, "width": 16}
LAYER = {"batch": 16, "channels": 256, "filters": 256, "height": 14, "width": 14}
PROJECTION = {"m": TOKENS, "n": 2560, "k": 2048}
SHAPES = {  # Qwen2.5-VL-3B, Qwen3-30B-A3B's experts and ResNet-50
    "rmsnorm": {"rows": TOKENS, "cols": 2048},
    "add_rmsnorm": {"rows": TOKENS, "cols": 2048},
    "silu_and_mul": {"rows": TOKENS, "cols": 11008},
    "layernorm": {"rows": TOKENS, "cols": 1280},
    "rope": {"seq": TOKENS, **HEADS},
    "m_rope": {"seq": TOKENS, **HEADS},
    "rot_pos_emb": IMAGES,
    "get_window_index": IMAGES,
    "get_rope_index": {"batch": [1, 8], "text": 512, "height": 16, "width": 16},
    "permute": {"tokens": TOKENS, "cols": 2048, "topk": 8, "experts": 128},
    "unpermute": {"tokens": TOKENS, "cols": 2048, "topk": 8},
    "cross_entropy": {"rows": [1, 256], "classes": 151936},
    "sdpa": {"seq": 2048, "kv_seq": 2048, **HEADS},
    **dict.fromkeys(
        ("conv2d", "conv2d_input_grad", "conv2d_filter_grad", "fused_conv2d", "graph_conv2d"), LAYER
    ),
    **dict.fromkeys(("fused_matmul", "scaled_mm", "quant_matmul"), PROJECTION),
    "scaled_fp8_quant": {"rows": TOKENS, "cols": 2048},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, try every step on the CPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="for everything (default: %(default)s)")
    parser.add_argument("--op", action="append", choices=SHAPES, help="only this op; repeatable")
    parser.add_argument("--backend", action="append", help="only this backend; repeatable")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    out = options.out.resolve()
    if options.job:
        return do_job(out, options.job)
    if not (torch.cuda.is_available() or options.rehearse):
        parser.exit(2, f"No CUDA device is visible to torch {torch.__version__}. REHEARSE=1 tries the CPU.\n")
    if (out / "run.json").exists():
        parser.exit(2, f"{out} already holds a report. Move it, or name another folder with OUT=.\n")
    deadline = time.monotonic() + options.minutes * 60 - REPORT_SECONDS
    try:
        jobs = begin(out, options.op or list(SHAPES), options.backend)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    tests = run_steps(out, jobs, deadline)
    return finish(out, tests)


def begin(out: Path, ops: list[str], backends: list[str] | None) -> list[dict[str, Any]]:
    params = {"ops": ops, "backends": backends, "device": "auto", "probes": "quick", "shapes": SHAPES}
    params |= {"budget": 0.2, "compile_shapes": 1, "dtypes": ["bfloat16"]}
    if len(ops) <= FEW_OPS:
        params |= {"compile_shapes": 2, "dtypes": None}
    if not torch.cuda.is_available():
        params["check_shapes"] = {op: [] for op in ops}  # float64 at these sizes is slow on a CPU
    made = plan.make_plan(plan.Suite(params, resolve_targets(ops)))
    meta = {"params": params, "engine": "gpu-report"} | provenance.commit(ROOT) | made.meta
    writing.begin(out, meta, made.keys)
    return meta["jobs"]


def do_job(out: Path, name: str) -> int:
    began, meta = time.monotonic(), load_run(out).meta
    job = next(job for job in meta["jobs"] if job["name"] == name)
    suite = plan.Suite(meta["params"], resolve_targets(job["op"] or meta["params"]["ops"]))
    measuring.record_missing(suite, job["table"], out, name)
    Journal(out, name).write_outcome("", time.monotonic() - began)
    return 0


def run_steps(out: Path, jobs: list[dict[str, Any]], deadline: float) -> str:
    """Each step has a share of the time, and none stops another. Returns what went wrong in the tests."""
    total = deadline - time.monotonic()
    timings = [job for job in jobs if job["table"] == "timings"]
    checks = [job for job in jobs if job not in timings]
    if torch.cuda.is_available():
        fields = "name,driver_version,memory.total,clocks.max.sm,power.limit,compute_mode"
        step(out, "nvidia-smi", ["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], 15)
    with ThreadPoolExecutor(len(checks)) as pool:  # checks mostly wait for compilers
        list(pool.map(lambda job: job_step(out, job, total * CHECK_SHARE), checks))
    for job in timings:
        job_step(out, job, total * TIMING_SHARE / len(timings))
    tests = "pytest is not installed"
    if importlib.util.find_spec("pytest"):
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-rs", "-p", "no:cacheprovider"]
        tests = step(out, "tests", [*command, *gpu_test_files()], deadline - time.monotonic())
    for job in jobs:  # what time is left goes to jobs that ran out of it
        if (Journal(out, job["name"]).outcome() or {}).get("problem", "").startswith("out of time"):
            job_step(out, job, deadline - time.monotonic())
    return tests


def gpu_test_files() -> list[str]:
    """Only these are collected: other tests import packages that may be absent."""
    files = sorted(ROOT.glob("tests/*/test_*.py"))
    return [str(path) for path in files if re.search(r"mark\.gpu|each_backend\(", path.read_text())]


def job_step(out: Path, job: dict[str, Any], seconds: float) -> None:
    command = [sys.executable, __file__, str(out), "--job", job["name"]]
    if problem := step(out, job["name"], command, seconds):
        Journal(out, job["name"]).write_outcome(problem, 0.0)


def step(out: Path, name: str, command: list[str], seconds: float) -> str:
    """What went wrong, or nothing."""
    began, log = time.monotonic(), out / "logs" / f"{name}.txt"
    log.parent.mkdir(exist_ok=True)
    try:
        with log.open("ab") as file:
            code = _run(command, file, seconds) if seconds > 1 else None
        problem = "out of time" if code is None else f"exit code {code}" if code else ""
    except OSError as error:
        problem = describe_error(error)
    problem = problem and f"{problem}; see logs/{log.name}"
    print(f"{name:<28} {time.monotonic() - began:5.0f} s  {problem or 'done'}", flush=True)
    return problem


def _run(command: list[str], log: Any, seconds: float) -> int | None:
    process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True)
    with tether.on_death(tether.kill_group(process.pid)):
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def finish(out: Path, tests: str) -> int:
    on_gpu = torch.cuda.is_available()
    notes = [] if on_gpu else ["A rehearsal on the CPU: nothing here ran on a GPU, and the GPU tests skip."]
    notes += [f"GPU tests: {tests}."] if tests else []
    absent = [
        name for name in ("pandas", "pyarrow", "jinja2", "matplotlib") if not importlib.util.find_spec(name)
    ]
    if absent:
        notes.append(
            f"Without {', '.join(absent)}: rows are in CSV. `opbench report` elsewhere draws the page."
        )
    run = writing.seal(out, notes, parquet=not {"pandas", "pyarrow"} & set(absent))
    lines, failed = summary(out, run.meta)
    text = "\n".join([f"{run.meta['state']} on {run.meta['device']}", *notes, *lines])
    (out / "summary.txt").write_text(text + "\n")
    print(text)
    if not absent:
        from opbench.report import write_report

        write_report(run)
    print(f"Written to {out}")
    return int(failed or bool(tests) or not run.complete)


def summary(out: Path, meta: dict[str, Any]) -> tuple[list[str], bool]:
    """Failures, unfinished jobs, then a tally for each backend. Also whether any row failed."""
    failures, unfinished, tallies = {}, [], {}
    for job in meta["jobs"]:
        record = read_job(out, meta, job)
        unfinished += [f"UNFINISHED {job['name']}: {record.problem}"] if record.problem else []
        for row in record.rows if job["op"] else []:
            name = f"{job['table']:<8} {row['op']:<13} {row['backend']:<15}"
            tallies.setdefault(name, Counter())[row["status"]] += 1
            if row["status"] in FAILURES:
                failures.setdefault(name, f"FAILED {name} {row['status']}: {row['reason'][:300]}")
    counted = [
        name + ", ".join(f"{n} {status}" for status, n in tally.items()) for name, tally in tallies.items()
    ]
    return [*failures.values(), *unfinished, *counted], bool(failures)


if __name__ == "__main__":
    sys.exit(main())
