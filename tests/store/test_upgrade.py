"""Runs that were stored before a column was added get it when they are read."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import opbench
from opbench.store.history import load_history
from opbench.store.upgrade import with_new_columns
from opbench.validation import CHECK_COLUMNS, CheckReport

KILLED = "killed by SIGKILL (out of memory?)"
SEGFAULT = "killed by SIGSEGV (Segmentation fault)"

# As the release a90388d worded them.
WORDINGS = [
    ("ok", "in part: declined: strided", ""),
    ("skipped", "declined: it needs 16 KiB of shared memory", "declined"),
    ("skipped", "it refuses to keep its graph: it raises in backward: RuntimeError: twice", "declined"),
    (
        "skipped",
        "over the time budget: it would take more than 4 s; a longer timeout raises that",
        "over_budget",
    ),
    ("skipped", "over the memory budget: a tensor of about 9 elements; the limit is 8", "over_budget"),
    ("skipped", "over the emulation budget: add launches 41 programs, above 40", "over_budget"),
    (
        "skipped",
        "compiles for each shape, and this one is outside its budget (compile_shapes=1)",
        "over_budget",
    ),
    ("skipped", "outside the domain: the reference failed: no answer within 120 s", "over_budget"),
    ("skipped", f"outside the domain: the reference failed: {KILLED}", "out_of_memory"),
    ("skipped", f"outside the domain: the reference failed: {SEGFAULT}", "outside_domain"),
    ("skipped", "outside the domain: the input factory raises ValueError: odd", "outside_domain"),
    ("skipped", "the reference rejects this case: ValueError: odd", "outside_domain"),
    ("skipped", "too large for memory: the oracle raises MemoryError:", "out_of_memory"),
    ("skipped", "too large for memory to check: MemoryError:", "out_of_memory"),
    ("skipped", f"not run, after base ended with: {KILLED}", "after_failure"),
    ("skipped", "not run: it does not compile", "after_failure"),
    ("skipped", "known deviation (flushes NaN): output is finite", "known_deviation"),
    ("skipped", "unavailable: BuildError: add did not compile:\nerror", "broken_source"),
    ("skipped", "unavailable: NameError: name 'tl' is not defined", "broken_source"),
    ("skipped", "unavailable: no CUDA device is visible", "unavailable"),
    ("skipped", "unavailable, and cannot be emulated: ImportError: triton", "unavailable"),
    ("skipped", "unavailable: OSError: [Errno 28] No space left on device", "disk_full"),
    ("skipped", "runs on cuda, and this timing is on cpu", "other_device"),
    ("skipped", "it is declared forward-only, or gradients were left out", "no_backward"),
    ("skipped", "the op has no backward: no output depends on a differentiable input", "no_backward"),
    ("skipped", "not supported on the virtual GPU: CUDA graphs", "unsupported"),
    ("skipped", "does not apply to this op", "not_applicable"),
    ("skipped", "a GPU kernel would be emulated on the CPU, and is never timed", "emulated"),
    ("skipped", "cannot be captured in a CUDA graph: it waits for the device", "not_capturable"),
    ("skipped", "its inputs differ: float32[8], now float32[9]", "inputs_differ"),
    ("skipped", "it failed validation", "failed_validation"),
    ("skipped", "words that no release wrote", "unknown"),
    ("wrong", "output is off by up to 0.1 (RMS 0.1), 93 times what rounding explains", "wrong_result"),
    ("wrong", "x transposed: it overwrites x, which the reference leaves alone", "mutates_input"),
    ("wrong", "changed x in place while it was being timed", "mutates_input"),
    ("wrong", "it changes grad mode, and does not put it back", "changes_state"),
    ("wrong", "changes the thread count for the whole process", "changes_state"),
    ("error", "it raises ZeroDivisionError: division by zero", "exception"),
    ("error", "it raises CompilationError: add did not compile:", "broken_source"),
    ("error", "the op's flops function gave -1", "broken_op"),
    ("crashed", f"{SEGFAULT}. The log ends:\nout of memory: killed", "crash"),
    ("crashed", "out of memory: killed by SIGKILL for using more than 3.0 GiB", "out_of_memory"),
    ("crashed", "killed by SIGTERM (Terminated)", "terminated"),
    ("timeout", "no answer within 120 s", "timeout"),
]


def test_each_old_wording_gives_its_cause():
    rows = pd.DataFrame(WORDINGS, columns=["status", "reason", "cause"])
    pd.testing.assert_frame_equal(with_new_columns("checks", rows.drop(columns="cause"))[list(rows)], rows)


def test_what_was_recorded_stands():
    rows = pd.DataFrame({"status": "skipped", "reason": "declined: no", "cause": ["over_budget", ""]})
    rows = rows.assign(flags="busy_cpu", threads=2, disturbed=pd.array([False, None], "boolean"))
    filled = with_new_columns("timings", rows)
    assert (list(filled["cause"]), list(filled["disturbed"])) == (["over_budget", "declined"], [False, True])


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(Path(__file__).with_name("formats") / "run-1", tmp_path / "run")


@pytest.mark.parametrize("from_journals", [False, True])
def test_an_old_run_has_the_columns(old_run, from_journals):
    for file in old_run.glob("*.parquet") if from_journals else ():
        file.unlink()
    run = opbench.load_run(old_run)
    for rows in (run.checks, run.timings):
        assert list(rows["cause"] == "") == list(rows["status"] == "ok")
        assert set(rows.query("status == 'wrong'")["cause"]) == {"wrong_result"}
        assert "unknown" not in set(rows["cause"])
    assert list(run.availability["cause"] == "") == list(run.availability["available"])
    assert run.timings["disturbed"].dtype == bool
    assert set(CHECK_COLUMNS) <= set(run.checks)
    assert list(run.checks["level"] == "failure") == list(run.checks["status"] == "wrong")
    assert CheckReport(run.checks).summary().count("reproduce: ") == 1


@pytest.mark.parametrize(("threads", "disturbed"), [(1, False), (2, True)])
def test_an_old_timing_on_a_busy_cpu_is_disturbed_if_it_was_threaded(old_run, threads, disturbed):
    file = old_run / "timings.parquet"
    pd.read_parquet(file).assign(flags="busy_cpu suspect", threads=threads).to_parquet(file)
    assert set(opbench.load_run(old_run).timings["disturbed"]) == {disturbed}
    assert load_history(old_run.parent).times.keys.empty == disturbed
