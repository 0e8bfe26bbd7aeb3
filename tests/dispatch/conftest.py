import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opbench
from opbench import executors


@pytest.fixture(autouse=True)
def restored_executors():
    known, defaults, always = executors.registered(), list(executors.defaults), list(executors.always)
    joined = opbench.dispatch.executors.registry.joined
    yield
    for executor in executors.registered():
        executor.fuel = None
        if executor not in known:
            executors.deregister(executor)
    executors.defaults.set([executor for executor in defaults if executor.name not in joined])
    executors.always.set(always)
    opbench.dispatch.executors.registry.joined = joined
    opbench.load_tuning(None)


@pytest.fixture
def race():
    """Calls `work(index)` in 32 threads that start together."""

    def run(work):
        start = threading.Barrier(32)

        def one(index):
            start.wait()
            return work(index)

        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(one, range(32)))

    return run
