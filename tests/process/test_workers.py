import ctypes
import functools
import importlib.util
import linecache
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import opbench
from opbench import ops, progress
from opbench.errors import UsageError
from opbench.jit import host_compiler
from opbench.process.workers import WorkerDied, run_in_worker, set_phase
from opbench.statuses import Cause


def acts(action):
    yield "started"
    set_phase("the culprit")
    print("last words", flush=True)
    action()


def deep_segfault(depth=150):
    return deep_segfault(depth - 1) if depth else ctypes.string_at(0)


def flood():
    for _ in range(100):
        os.write(1, b"x" * 2**20)
    os.abort()


def hoard():
    kept = []
    for _ in range(200):
        kept.append(b"x" * 2**24)
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("action", "cause", "words"),
    [
        (lambda: ctypes.string_at(0), Cause.CRASH, ["SIGSEGV", "last words"]),
        (deep_segfault, Cause.CRASH, ["SIGSEGV", "last words", "deep_segfault"]),
        (lambda: sys.exit(0), Cause.CRASH, ["exited with code 0", "last words"]),
        (lambda: os._exit(0), Cause.CRASH, ["exited with code 0"]),
        (lambda: Path("/dev/null/below").read_text(), Cause.CRASH, ["NotADirectoryError"]),
        (lambda: ctypes.PyDLL(None).sleep(600), Cause.TIMEOUT, ["no answer within", "last words"]),
        (flood, Cause.CRASH, ["SIGABRT", "xxxx"]),
        (hoard, Cause.OUT_OF_MEMORY, ["out of memory", "for using more than"]),
        (lambda: signal.raise_signal(signal.SIGKILL), Cause.OUT_OF_MEMORY, ["SIGKILL (out of memory?)"]),
        (lambda: signal.raise_signal(signal.SIGTERM), Cause.TERMINATED, ["SIGTERM"]),
        (lambda: Path("/dev/full").write_text("x"), Cause.DISK_FULL, ["No space left", "last words"]),
    ],
)
def test_a_death_is_explained_and_earlier_messages_arrive(action, cause, words, monkeypatch):
    monkeypatch.setenv("OPBENCH_MEMORY_GIB", str(psutil.Process().memory_info().rss / 2**30 + 0.5))
    received, status = [], "timeout" if cause == Cause.TIMEOUT else "crashed"
    patience = 30 if status == "crashed" or torch.cuda.is_available() else 2
    with pytest.raises(WorkerDied) as caught:
        received.extend(run_in_worker(acts, action, timeout=patience))
    death = caught.value
    assert (received, death.status, death.cause, death.phase) == (["started"], status, cause, "the culprit")
    assert all(word in death.reason for word in words)
    assert len(death.reason) < 2100


def test_a_worker_that_cannot_start_on_a_full_disk_says_so(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", functools.partial(open, "/dev/full", "wb"))
    with pytest.raises(WorkerDied, match=r"could not start.*No space left") as caught:
        list(run_in_worker(range, 3, timeout=60))
    assert caught.value.cause == Cause.DISK_FULL


def sends_and_dies():
    yield os.getpid()
    yield from [None, [], bytes(50_000), bytes(50_000)]
    os.abort()


def test_a_slow_reader_gets_all_that_a_dead_worker_sent():
    values = run_in_worker(sends_and_dies, timeout=60)
    os.waitid(os.P_PID, next(values), os.WEXITED | os.WNOWAIT)
    time.sleep(0.2)  # so that the death is noticed after the first read
    assert [next(values) for _ in range(4)] == [None, [], bytes(50_000), bytes(50_000)]
    with pytest.raises(WorkerDied, match="SIGABRT"):
        next(values)


def test_time_spent_suspended_is_no_timeout(monkeypatch, tmp_path):
    def waits_to_be_resumed():
        yield "started"
        while not (tmp_path / "resumed").exists():
            time.sleep(0.01)
        yield "finished"

    def clock():
        """An hour passes between two checks, and the worker answers some checks later."""
        readings.append(monotonic())
        if len(readings) > 12:
            (tmp_path / "resumed").touch()
        return readings[-1] + 3600 * (len(readings) > 4)

    values, monotonic, readings = run_in_worker(waits_to_be_resumed, timeout=600), time.monotonic, []
    assert next(values) == "started"
    monkeypatch.setattr("opbench.process.workers.time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    assert list(values) == ["finished"]


def multiplies():
    square = torch.ones(512, 512)
    yield (square @ square).exp2().numel(), b"x" * 3_000_000


def test_a_worker_can_use_threads_after_its_parent_has():
    assert list(run_in_worker(multiplies, timeout=60)) == list(multiplies())


def test_nothing_outlives_a_killed_parent(project):
    code = """
        import os, subprocess, time
        from opbench.process.workers import run_in_worker
        def job():
            yield os.getpid(), subprocess.Popen(["sleep", "600"]).pid
            time.sleep(600)
        for pids in run_in_worker(job, timeout=600):
            print(*pids, flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert len(pids) == 2
        assert all(map(project.is_running, pids))
        parent.send_signal(signal.SIGKILL)
    project.wait_for(lambda: not any(map(project.is_running, pids)), 60)


CELL = """
import torch, triton, triton.language as tl, opbench

@triton.jit
def twice(values):
    return values * 2

@triton.jit
def kernel(source, target, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + at, twice(tl.load(source + at, at < count, 0)), at < count)

@opbench.op(inputs=lambda dtype, device, n=300: (torch.randn(n, dtype=dtype, device=device),))
def double(x):
    return x * 2

@double.register("triton", backward=False)
def _(x):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 256),)](x, out, len(x))
    return out
"""


@pytest.mark.slow
def test_a_triton_kernel_from_a_cell_reaches_a_fresh_process(monkeypatch):
    monkeypatch.setenv("OPBENCH_WORKERS", "spawn")
    monkeypatch.setitem(linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(True), "<cell>"))
    cell = {"__name__": "__main__"}
    exec(compile(CELL, "<cell>", "exec"), cell)
    frame = opbench.check(cell["double"], backends="triton", dtypes="float32", only="base").frame
    mode = "native" if torch.cuda.is_available() else "emulated"
    assert frame[["status", "mode"]].values.tolist() == [["ok", mode]], frame.reason[0]


def test_a_backend_added_to_a_builtin_reaches_a_fresh_process(monkeypatch):
    monkeypatch.setenv("OPBENCH_WORKERS", "spawn")
    monkeypatch.setattr(ops.rmsnorm, "_backends", dict(ops.rmsnorm.backends))
    ops.rmsnorm.register("mine")(lambda x, weight, eps: x * weight)
    report = opbench.check(ops.rmsnorm, backends="mine", dtypes="float32", only="base")
    assert set(report.frame.status) == {"wrong"}


def test_a_module_that_is_not_on_the_path_reaches_a_fresh_process(monkeypatch, tmp_path):
    monkeypatch.setenv("OPBENCH_WORKERS", "spawn")
    (tmp_path / "mine.py").write_text(
        "import opbench\n"
        "def helper(x): return x + 1\n"
        "@opbench.op()\n"
        "def following(x): return helper(x)\n"
        "def job(op): yield op(1)\n"
    )
    spec = importlib.util.spec_from_file_location("loaded_by_path", tmp_path / "mine.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert list(run_in_worker(module.job, module.following, timeout=120)) == [2]


EXTENSION = """
#include <Python.h>
static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "built_in_a_cell", nullptr, 0, methods};
PyMODINIT_FUNC PyInit_built_in_a_cell() { return PyModuleDef_Init(&definition); }
"""


@pytest.mark.slow
def test_an_extension_that_was_loaded_by_its_path_reaches_a_fresh_process(monkeypatch):
    monkeypatch.setenv("OPBENCH_WORKERS", "spawn")
    path = host_compiler.compile_library("built_in_a_cell", EXTENSION, [f"-I{sysconfig.get_path('include')}"])
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("built_in_a_cell", path))
    module.__spec__.loader.exec_module(module)
    assert list(run_in_worker(lambda: [module.answer()], timeout=120)) == [42]


def test_a_job_that_cannot_be_sent_says_what_to_do(monkeypatch):
    monkeypatch.setenv("OPBENCH_WORKERS", "spawn")
    with pytest.raises(UsageError, match="isolate=False"):
        list(run_in_worker(acts, ctypes.pointer(ctypes.c_int()), timeout=60))


@pytest.mark.slow
def test_a_worker_can_use_inductors_threads_after_its_parent_did():
    from torch._inductor.async_compile import AsyncCompile

    def submits(x):
        return AsyncCompile.submit(lambda: x + 1).result()

    with torch._inductor.config.patch(compile_threads=2):
        x = submits(torch.ones(2))
        report = opbench.check(lambda x: x + 1, submits, inputs=(x,), only="base", backward=False, timeout=20)
    assert report.ok, report


def builds_slowly():
    set_phase("the build")
    for _ in range(12):
        progress.heartbeat("half way")
        time.sleep(0.1)
    yield "built"
    time.sleep(60)


def test_heartbeats_put_the_timeout_off_and_show_their_status_once(capsys):
    job = run_in_worker(builds_slowly, timeout=0.8)
    assert next(job) == "built"
    assert capsys.readouterr().err == "half way\n"
    with pytest.raises(WorkerDied) as death:
        next(job)
    assert death.value.phase == "the build"
