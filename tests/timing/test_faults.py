"""Whatever a backend does to its process costs its own rows and no others."""

import ctypes
import os
import sys
import time

import pytest
import torch

import opbench
from opbench.machine import host
from opbench.targets.target import describe
from opbench.timing import TimingOptions, plan_timings, run_timings


def segfaults(x):
    ctypes.string_at(0)


def aborts_loudly(x):
    for _ in range(100):
        os.write(1, b"x" * 1_000_000)
    print("last words", flush=True)
    os.abort()


FAULTS = {
    "segfault": (segfaults, "crashed", "SIGSEGV"),
    "exit": (lambda x: sys.exit(0), "crashed", "sys.exit(0)"),
    "hard exit": (lambda x: os._exit(0), "crashed", "code 0"),
    "exception": (lambda x: {}["key"], "error", "KeyError"),
    "flood": (aborts_loudly, "crashed", "SIGABRT"),
}


def assert_only_bad_rows_are(rows, status, words, count):
    assert rows.loc[["bad"], "status"].tolist() == [status] * count
    assert all(words in reason and len(reason) < 3000 for reason in rows.loc[["bad"], "reason"])
    assert rows.drop("bad")["status"].tolist() == ["ok"] * 2 * count, rows["reason"].tolist()
    assert rows.loc[["good"], "speedup"].notna().all()


@pytest.mark.parametrize("call", [1, 5])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_the_first_call_or_a_later_one(square, bench, from_call, name, call):
    kernel, status, words = FAULTS[name]
    proxy = square(bad=from_call(call, kernel), good=torch.square)
    assert_only_bad_rows_are(bench(proxy, shapes={"rows": [1, 2]}, isolate=True), status, words, 2)


def test_a_fault_on_the_thousandth_call(square, bench, from_call):
    proxy = square(bad=from_call(1000, segfaults), good=torch.square)
    assert_only_bad_rows_are(bench(proxy, budget=1, isolate=True), "crashed", "SIGSEGV", 1)


@pytest.mark.parametrize("call", [pytest.param(1, marks=pytest.mark.slow), 5])
def test_a_hang(square, bench, from_call, call):
    proxy = square(bad=from_call(call, lambda x: time.sleep(600)), good=torch.square)
    assert_only_bad_rows_are(bench(proxy, timeout=6, isolate=True), "timeout", "6 s", 1)


def test_a_backend_that_eats_all_memory(square, bench, monkeypatch):
    def hoards(x):
        hoard = [torch.ones(1 << 24) for _ in range(16)]
        time.sleep(60)
        return hoard

    monkeypatch.setenv("OPBENCH_MEMORY_GIB", str(host.resident_bytes(os.getpid()) / 2**30 + 0.6))
    assert_only_bad_rows_are(
        bench(square(bad=hoards, good=torch.square), isolate=True), "crashed", "out of memory", 1
    )


def test_a_crash_while_loading(square, bench):
    proxy = square(good=torch.square)
    proxy.register_lazy("bad", lambda: segfaults(None))
    assert_only_bad_rows_are(bench(proxy, isolate=True), "crashed", "SIGSEGV", 1)


@pytest.mark.parametrize("checker", [segfaults, lambda x: 1 / 0, lambda x: sys.exit(0)])
def test_a_faulty_checker_of_a_backend_that_is_not_timed_costs_no_row(square, bench, checker):
    proxy = square(good=torch.square)
    proxy.register("bad", checker=checker)(torch.square)
    rows = bench(proxy, backends="good", shapes={"rows": [1, 2]}, isolate=True)
    assert rows[["status", "dispatched"]].to_numpy().tolist() == [["ok", ""]] * 2


def test_damage_that_shows_only_in_the_reference_is_traced_to_its_backend(square, bench):
    damaged = []

    def reference(x):
        return segfaults(x) if damaged else x * x

    proxy = opbench.op(inputs=square().spec.inputs)(reference)
    proxy.register("bad")(lambda x: (damaged.append(True), x * x)[1])
    proxy.register("good")(torch.square)
    assert_only_bad_rows_are(bench(proxy, isolate=True), "crashed", "SIGSEGV", 1)


def test_a_factory_that_crashes_costs_its_case(square, bench):
    def inputs(dtype, device, rows=1):
        return segfaults(None) if rows == 2 else torch.randn(rows)

    rows = bench(square({"inputs": inputs}, good=torch.square), shapes={"rows": [1, 2, 3]}, isolate=True)
    assert (
        rows.loc["good", "status"].tolist()
        == rows.loc["pytorch", "status"].tolist()
        == ["ok", "crashed", "ok"]
    )


def test_a_baseline_that_crashes_while_timed_leaves_the_others_timed(square, bench, from_call):
    good = square().spec.inputs
    rows = bench(from_call(8, segfaults), torch.square, inputs=good, isolate=True)
    assert rows["status"].to_dict() == {"candidate": "ok", "pytorch": "crashed"}
    assert rows.loc["candidate", "verdict"] == ""


def test_one_worker_serves_every_case_and_ends_with_the_iterator(square, tmp_path):
    def notes_its_process(x):
        (tmp_path / str(os.getpid())).touch()
        return x * x

    target = describe(square(mine=notes_its_process))
    options = TimingOptions(device="cpu", shapes={"rows": range(1, 500)}, budget=0.005, threads=1)
    rows = run_timings(target, plan_timings(target, options), options)
    assert [next(rows)["status"] for _ in range(6)] == ["ok"] * 6
    rows.close()
    (process,) = tmp_path.iterdir()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process.name), 0)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_cases(square, bench, tmp_path):
    def inputs(dtype, device, extra=0):
        (tmp_path / f"{extra:02}").write_text(str(host.resident_bytes(os.getpid())))
        return torch.ones((1 << 21) + extra)

    proxy = square({"inputs": inputs}, good=torch.square, bad=lambda x: x + x.sum().item() / 0)
    bench(proxy, shapes={"extra": range(16)}, budget=0.001, isolate=True)
    sizes = [int(path.read_text()) for path in sorted(tmp_path.iterdir())]
    assert min(sizes[-4:]) - max(sizes[1:5]) < 32 << 20  # a tensor is 8 MiB


@pytest.mark.slow
def test_freshly_started_workers_as_on_a_gpu(square, bench, monkeypatch):
    monkeypatch.setenv("OPBENCH_WORKERS", "spawn")
    options = {"inputs": lambda dtype, device: torch.randn(8)}
    proxy = square(options, bad=lambda x: os.abort(), good=torch.square)
    assert_only_bad_rows_are(bench(proxy, isolate=True), "crashed", "SIGABRT", 1)


def test_an_exception_that_leaves_the_process_broken_costs_no_rival(square, bench):
    broken = []

    def bad(x):
        broken.append(True)
        raise RuntimeError("CUDA error: an illegal memory access")

    proxy = square(bad=bad, good=lambda x: bad(x) if broken else x * x)
    assert_only_bad_rows_are(bench(proxy, shapes={"rows": [1, 2]}, isolate=True), "error", "illegal", 2)
