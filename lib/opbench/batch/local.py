"""The local engine: one job a GPU at a time. On the CPU, checks share the cores and a timing has them all."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from opbench.batch.progress import Progress
from opbench.errors import shorten
from opbench.params.plan import Plan, Suite, make_plan
from opbench.process import watchdog
from opbench.store.files import slug
from opbench.store.journal import Journal
from opbench.store.writing import locked

MAX_CPU_WORKERS = 4  # each holds torch, a compiler and float64 copies of its tensors
POLL_SECONDS = 0.05
_GRACE_SECONDS = 5.0


class LocalEngine:
    def __init__(self) -> None:
        self._idle: list[_Server] = []

    def plan(self, suite: Suite) -> Plan:
        return make_plan(suite)

    def run(self, folder: Path, meta: dict[str, Any], jobs: list[dict[str, Any]], progress: Progress) -> None:
        """Returns when every job has ended. However it is left, no job is running afterwards."""
        checking = any(job["table"] == "checks" for job in jobs)
        free, waiting = slots(meta, alone=not checking), list(jobs)
        if not any(job["table"] for job in jobs):
            free = free[:1]  # users' notebooks run in the order given
        running: list[_Server] = []
        try:
            while waiting or running:
                for gpu in list(free):
                    if waiting and (server := self._start(folder, waiting[0], gpu, checking, progress)):
                        running.append(server)
                        free.remove(gpu)
                        del waiting[0]
                time.sleep(POLL_SECONDS)
                progress.refresh()
                for server in list(running):
                    if last_words := server.job_ending():
                        running.remove(server)
                        self._idle.append(server)
                        free.append(server.gpu)
                        progress.ended(server.job, last_words)
        finally:
            for server in running:
                server.stop_job()
            for server in running:
                server.job_ending(_GRACE_SECONDS)
                server.close()

    def _start(
        self, folder: Path, job: dict[str, Any], gpu: str | None, checking: bool, progress: Progress
    ) -> "_Server | None":
        """None while another run is timing on that device."""
        with contextlib.ExitStack() as held:
            if job["table"] == "timings" and not held.enter_context(locked(timing_lock(gpu), wait=False)):
                progress.say_once(f"Waiting for another run's timing on {_slot_name(gpu)}.")
                return None
            server = self._server(gpu, checking)
            progress.started(job["name"])
            Journal(folder, job["name"]).forget_outcome()
            server.start_job(folder, job["name"], held.pop_all())
            return server

    def _server(self, gpu: str | None, checking: bool) -> "_Server":
        for server in [server for server in self._idle if server.gpu == gpu]:
            self._idle.remove(server)
            if server.checking == checking and server.is_alive():
                return server
            server.close()
        return _Server(gpu, checking)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def slots(meta: dict[str, Any], *, alone: bool) -> list[str | None]:
    """A GPU's entry for CUDA_VISIBLE_DEVICES, or None for the CPU, for each job that may run at once."""
    limit = meta["params"].get("workers")
    kind, _, index = meta["device"].partition(":")
    if kind != "cuda":
        return [None] * (1 if alone else limit or min(meta["hardware"]["cores"], MAX_CPU_WORKERS))
    count = len(meta["hardware"]["gpus"])
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus: list[str | None] = (
        [entry.strip() for entry in listed.split(",")] if listed else [*map(str, range(count))]
    )
    return [gpus[int(index)]] if index else gpus[:count][:limit]


def timing_lock(gpu: str | None) -> Path:
    """The file whose lock a run holds while it times on this slot."""
    return Path(tempfile.gettempdir()) / f"opbench-timing-{slug(_slot_name(gpu))}.lock"


def _slot_name(gpu: str | None) -> str:
    return "cpu" if gpu is None else f"gpu{gpu}"


class _Server:
    """A `job_server` for one slot. It runs one job at a time."""

    def __init__(self, gpu: str | None, checking: bool) -> None:
        self.gpu, self.checking, self.job = gpu, checking, ""
        environment = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        if checking:  # spinning OpenMP threads would starve the job next door
            environment["OMP_WAIT_POLICY"] = "passive"
        self._held_for_job = contextlib.ExitStack()
        with contextlib.ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile())
            self._process: Any = subprocess.Popen(
                [sys.executable, "-P", "-m", "opbench.batch.job_server"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C reaches the driver alone, which stops jobs in order
            )
            cleanup.enter_context(self._process)
            cleanup.enter_context(watchdog.on_death(watchdog.kill_group(self._process.pid)))
            cleanup.callback(self._signal, signal.SIGKILL)
            self._cleanup = cleanup.pop_all()

    def start_job(self, folder: Path, name: str, held: contextlib.ExitStack) -> None:
        self.job, self._held_for_job = name, held
        self._log.seek(0)
        self._log.truncate()
        with contextlib.suppress(BrokenPipeError):  # `job_ending` will say why
            self._process.stdin.write(json.dumps([str(folder), name]).encode() + b"\n")

    def stop_job(self) -> None:
        self._signal(signal.SIGTERM)

    def job_ending(self, wait: float = 0.0) -> str | None:
        """How the job's process ended, or None while it runs."""
        if not select.select([self._process.stdout], [], [], wait)[0]:
            return None
        if answer := self._process.stdout.readline():
            code = int(answer)
        else:  # the server has died, and its job must not go on unwatched
            self._signal(signal.SIGKILL)
            code = self._process.wait()
        self._held_for_job.close()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return shorten(": ".join([f"its process {ending}", *lines[-1:]]))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        with self._held_for_job:
            self._cleanup.close()

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
