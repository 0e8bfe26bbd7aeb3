"""A worker that keeps an object between calls."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest
import torch

from opbench.errors import UsageError
from opbench.machine import host
from opbench.process.persistent import PersistentWorker
from opbench.process.workers import WorkerDied, set_phase
from opbench.statuses import Cause

needs_fork = pytest.mark.skipif(torch.cuda.is_available(), reason="a spawned worker takes seconds to start")


class Store:
    def __init__(self, *items):
        self.items = list(items)

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    def apply(self, function, *args):
        return function(*args)

    def grow(self, size):
        self.items.append(b"x" * size)

    def refuse(self):
        raise UsageError("not like that")

    def crash(self):
        set_phase("the culprit")
        print("last words", flush=True)
        ctypes.string_at(0)

    def start_thread(self):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()


@pytest.fixture
def start():
    workers = []

    def start(*items, timeout=120, **options):
        workers.append(PersistentWorker(Store, *items, timeout=timeout, **options))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()


def test_each_worker_keeps_its_own_object_in_its_own_process(start):
    one, other = start("a"), start()
    assert [one.call("add", "b"), other.call("add", "b"), one.call("add", "c")] == [2, 1, 3]
    assert one.call("apply", os.getpid) == one.pid
    assert len({one.pid, other.pid, os.getpid()}) == 3


def test_freeze_stops_every_thread_until_the_next_call(start):
    worker = start()
    worker.call("start_thread")
    for count in (1, 2):
        worker.freeze()
        worker.freeze()
        threads = psutil.Process(worker.pid).threads()
        assert len(threads) > 1
        assert {psutil.Process(thread.id).status() for thread in threads} == {psutil.STATUS_STOPPED}
        assert worker.call("add", None) == count


def test_close_ends_a_frozen_worker_and_leaves_no_descriptor(start):
    before = psutil.Process().num_fds()
    worker = start()
    worker.freeze()
    worker.close()
    assert not psutil.pid_exists(worker.pid)
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("workers", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_request_may_be_large_or_hold_a_lambda(start, monkeypatch, workers):
    monkeypatch.setenv("OPBENCH_WORKERS", workers)
    worker, values = start(), torch.arange(2**20)
    worker.freeze()
    assert torch.equal(worker.call("apply", lambda x: x + values, values), 2 * values)


@needs_fork
def test_a_large_request_to_a_worker_that_does_not_read_times_out(start):
    worker = start(timeout=2)
    os.kill(worker.pid, signal.SIGSTOP)
    with pytest.raises(WorkerDied, match="no answer within"):
        worker.call("add", bytes(2**23))


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_usage_error_leaves_the_worker_as_it_was(start):
    worker = start("a")
    with pytest.raises(UsageError, match="not like that"):
        worker.call("refuse")
    for argument in (threading.Lock(), Unloadable()):
        with pytest.raises(UsageError, match="cannot be sent"):
            worker.call("add", argument)
    assert worker.call("add", "b") == 2


def test_without_isolation_the_object_is_in_this_process(start):
    worker, lock = start("a", isolate=False), threading.Lock()
    worker.freeze()
    assert (worker.pid, worker.call("add", lock)) == (os.getpid(), 2)
    assert worker.call("apply", lambda: lock) is lock
    with pytest.raises(ZeroDivisionError):
        worker.call("apply", divmod, 1, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="about a machine without a GPU")
def test_the_virtual_gpu_is_switched_on_in_the_worker_alone(start):
    assert start(virtual=True).call("apply", lambda: str(torch.ones(1, device="cuda").device)) == "cuda:0"
    assert not torch.cuda.is_available()


def test_memory_is_read_by_the_clock_and_not_at_each_call(start, monkeypatch):
    readings = []
    monkeypatch.setattr("opbench.process.workers.CHECK_SECONDS", 600)
    monkeypatch.setattr(host, "resident_bytes", lambda pid: readings.append(pid) or 0)
    worker = start()
    assert [worker.call("add", None) for _ in range(100)] == [*range(1, 101)]
    assert readings == []


def test_a_crash_is_raised_with_its_phase_and_log(start):
    with pytest.raises(WorkerDied, match=r"(?s)SIGSEGV.*last words") as caught:
        start().call("crash")
    assert (caught.value.cause, caught.value.phase) == (Cause.CRASH, "the culprit")


def test_a_worker_killed_between_calls_fails_the_next(start):
    worker = start()
    os.kill(worker.pid, signal.SIGKILL)
    for _ in range(2):
        worker.freeze()
        with pytest.raises(WorkerDied, match="SIGKILL"):
            worker.call("add", None)


def test_an_error_in_making_the_object_is_raised_by_the_constructor():
    with pytest.raises(WorkerDied, match="ZeroDivisionError"):
        PersistentWorker(divmod, 1, 0, timeout=120)
    with pytest.raises(UsageError, match="not like that"):
        PersistentWorker(Store().refuse, timeout=120)


@needs_fork
def test_the_timeout_counts_calls_and_not_the_time_between_them(start):
    worker = start(timeout=2)
    time.sleep(2.2)
    assert worker.call("add", None) == 1
    with pytest.raises(WorkerDied, match="no answer within") as caught:
        worker.call("apply", time.sleep, 600)
    assert caught.value.cause == Cause.TIMEOUT


def test_the_memory_limit_holds_over_many_short_calls(start, monkeypatch):
    monkeypatch.setenv("OPBENCH_MEMORY_GIB", str(psutil.Process().memory_info().rss / 2**30 + 0.1))
    worker = start()
    with pytest.raises(WorkerDied, match="for using more than") as caught:
        for _ in range(2**15):
            worker.call("grow", 2**15)
    assert caught.value.cause == Cause.OUT_OF_MEMORY
