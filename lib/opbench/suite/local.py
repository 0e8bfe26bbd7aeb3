"""The local engine: one job a GPU at a time. On the CPU, checks share the cores and a timing has them all."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from opbench.harness.errors import shorten
from opbench.store.files import slug
from opbench.store.journal import Journal
from opbench.store.writing import locked
from opbench.suite import tether
from opbench.suite.plan import Plan, Suite, make_plan
from opbench.suite.progress import Progress

MAX_CPU_WORKERS = 4  # each holds torch, a compiler and float64 copies of its tensors
POLL_SECONDS = 0.1
_GRACE_SECONDS = 5.0


class LocalEngine:
    def plan(self, suite: Suite) -> Plan:
        return make_plan(suite)

    def run(self, folder: Path, meta: dict[str, Any], jobs: list[dict[str, Any]], progress: Progress) -> None:
        """Returns when every job has ended. However it is left, no job is running afterwards."""
        timing = any(job["table"] == "timings" for job in jobs)
        free, waiting = slots(meta, alone=not any(job["table"] == "checks" for job in jobs)), list(jobs)
        if not any(job["table"] for job in jobs):
            free = free[:1]  # users' notebooks run in the order given
        running: list[_Process] = []
        try:
            while waiting or running:
                for gpu in list(free):
                    if waiting and (process := _start(folder, waiting[0], gpu, timing, progress)):
                        running.append(process)
                        free.remove(gpu)
                        del waiting[0]
                time.sleep(POLL_SECONDS)
                progress.refresh()
                for process in [process for process in running if process.popen.poll() is not None]:
                    running.remove(process)
                    process.close()
                    free.append(process.gpu)
                    progress.ended(process.name, process.last_words)
        finally:
            for process in running:
                process.popen.terminate()
            for process in running:
                process.close()

    def close(self) -> None:
        pass


def slots(meta: dict[str, Any], *, alone: bool) -> list[str | None]:
    """A GPU's entry for CUDA_VISIBLE_DEVICES, or None for the CPU, for each job that may run at once."""
    limit = meta["params"].get("workers")
    kind, _, index = meta["device"].partition(":")
    if kind == "cpu":
        return [None] * (1 if alone else limit or min(meta["hardware"]["cores"], MAX_CPU_WORKERS))
    count = len(meta["hardware"]["gpus"])
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus: list[str | None] = (
        [entry.strip() for entry in listed.split(",")] if listed else [*map(str, range(count))]
    )
    return [gpus[int(index)]] if index else gpus[:count][:limit]


def timing_lock(gpu: str | None) -> Path:
    """The file whose lock a run holds while it times on this slot."""
    return Path(tempfile.gettempdir()) / f"opbench-timing-{slug('cpu' if gpu is None else f'gpu{gpu}')}.lock"


def _start(
    folder: Path, job: dict[str, Any], gpu: str | None, timing: bool, progress: Progress
) -> "_Process | None":
    """None while another run is timing on that device."""
    with contextlib.ExitStack() as cleanup:
        device = "cpu" if gpu is None else f"gpu{gpu}"
        if timing and not cleanup.enter_context(locked(timing_lock(gpu), wait=False)):
            progress.say_once(f"Waiting for another run's timing on {device}.")
            return None
        environment = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        if job["table"] == "checks":  # spinning OpenMP threads would starve the job next door
            environment["OMP_WAIT_POLICY"] = "passive"
        progress.started(job["name"])
        process = _Process(folder, job["name"], gpu, environment, cleanup)
        process.cleanup = cleanup.pop_all()
        return process


class _Process:
    def __init__(
        self,
        folder: Path,
        name: str,
        gpu: str | None,
        environment: dict[str, str],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.name, self.gpu, self.cleanup = name, gpu, cleanup
        self.last_words = ""
        Journal(folder, name).forget_outcome()
        self.log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "opbench.suite.job", str(folder), name],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C reaches the driver alone, which stops jobs in order
        )
        cleanup.callback(self.popen.kill)
        cleanup.enter_context(tether.on_death(tether.kill_group(self.popen.pid)))

    def close(self) -> None:
        with self.cleanup:
            try:
                code = self.popen.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                self.popen.kill()
                code = self.popen.wait()
            self.log.seek(0)
            lines = self.log.read().decode(errors="replace").strip().splitlines()
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            self.last_words = shorten(": ".join([f"its process {ending}", *lines[-1:]]))
