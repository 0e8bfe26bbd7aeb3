"""The Slurm engine: the same jobs, as arrays through submitit, writing into the same run folder."""

import contextlib
import functools
import math
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opbench.batch.job import execute
from opbench.batch.progress import Progress
from opbench.errors import UsageError, os_error_means, shorten
from opbench.params.plan import Plan, RunConfig, make_plan
from opbench.process.child import watchdog
from opbench.store.journal import Journal

_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
_ENDED |= {"BOOT_FAIL", "DEADLINE"}
_FORGOTTEN = "gone from the queue"
_POLL_SECONDS = (1.0, 15.0)  # at first, and at most: the controller serves a whole cluster
_CANCEL_SECONDS = 40.0  # Slurm's default KillWait is 30
_RESULT_SECONDS = 30.0  # a shared file system may show a new file late


class SlurmEngine:
    def __init__(self, params: dict[str, Any], results: Path) -> None:
        try:
            import submitit
        except ImportError:
            raise UsageError(
                "--engine slurm needs submitit: install opbench with its `slurm` extra"
            ) from None
        if not shutil.which("sbatch"):
            raise UsageError("--engine slurm needs Slurm's commands, and sbatch is not on PATH")
        if params["device"].startswith("cuda:"):
            raise UsageError("Slurm chooses each job's GPU: write `device: cuda`, with no index")
        self.submitit = submitit
        self.options = params["slurm"]
        needs_gpu = params["device"] not in ("cpu", "virtual")
        self.gpus = int(needs_gpu) if self.options["gpus"] is None else self.options["gpus"]
        with os_error_means(f"cannot write in {results}"):
            # Beside the run folder, not in it: Slurm's logs name hosts.
            results.mkdir(parents=True, exist_ok=True)
            self.logs = Path(tempfile.mkdtemp(prefix=".slurm-", dir=results)).resolve()
        self.keep_logs = False

    def plan(self, config: RunConfig) -> Plan:
        """Plan the run in a Slurm job: the node that submits may have no GPU, and another CPU."""
        with self._array("plan", _plan_or_error, [config], exclusive=False) as (job,):
            ((_, state),) = _as_completed([job], lambda: None)
        if not (state == "COMPLETED" and _wait_until(job.paths.result_pickle.exists)):
            self.keep_logs = True
            raise UsageError(f"the Slurm job that plans the run ended as {state}; see {job.paths.stderr}")
        if isinstance(made := job.result(), str):
            raise UsageError(f"on the Slurm node: {made}")
        return made

    def run(self, folder: Path, meta: dict[str, Any], jobs: list[dict[str, Any]], progress: Progress) -> None:
        names = [job["name"] for job in jobs]
        if not any(job["table"] for job in jobs) and len(jobs) > 1:
            for job in jobs:  # users' notebooks run in the order given
                self.run(folder, meta, [job], progress)
            return
        for name in names:
            Journal(folder, name).forget_outcome()
        # A GPU belongs to its job alone. For a timing on the CPU, the whole node must.
        exclusive = meta["device"] == "cpu" and any(job["table"] == "timings" for job in jobs)
        title = names[-1].partition("-")[0]
        with self._array(title, functools.partial(execute, folder), names, exclusive) as array:
            progress.say(f"Submitted Slurm job {_array_id(array)}: {', '.join(names)}")
            for task, state in _as_completed(array, progress.refresh):
                name = names[array.index(task)]
                self._record_if_lost(Journal(folder, name), task, state)
                progress.ended(name, "")

    def _record_if_lost(self, journal: Journal, task: Any, state: str) -> None:
        if state == "COMPLETED":
            _wait_until(lambda: journal.outcome() is not None)
        outcome = journal.outcome()
        if outcome is None or (outcome["problem"] and state != "COMPLETED"):
            self.keep_logs = True
            where = f"its log is in {self.logs.name}, beside the run"
            lost = f"Slurm job {task.job_id} was lost ({state}); {where}"
            journal.write_outcome(lost, outcome["seconds"] if outcome else 0.0)

    @contextlib.contextmanager
    def _array(
        self, name: str, function: Callable[[Any], Any], arguments: list[Any], exclusive: bool
    ) -> Iterator[list[Any]]:
        """Submit `function(argument)` for each argument. Cancels them if the block or this process fails."""
        executor = self.submitit.SlurmExecutor(folder=self.logs, max_num_timeout=0)
        executor.update_parameters(job_name=f"opbench-{name}", **self._resources(exclusive))
        cluster = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
        try:
            with self.submitit.helpers.clean_env():  # a driver inside an allocation must not pass that on
                os.environ.update(cluster)  # it clears these too, and sbatch finds its controller by them
                array = executor.map_array(function, arguments)
        except self.submitit.core.utils.FailedJobError as error:
            raise UsageError(shorten(f"sbatch refused the job: {str(error).strip()}")) from None
        cancel = ["scancel", _array_id(array)]
        with watchdog(shlex.join(cancel)):
            try:
                yield array
            except BaseException:
                subprocess.run(cancel, capture_output=True, check=False)
                _wait_until(lambda: all(map(_has_ended, _states(array).values())), _CANCEL_SECONDS)
                raise

    def _resources(self, exclusive: bool) -> dict[str, Any]:
        options = self.options
        resources = {
            "partition": options["partition"],
            "account": options["account"],
            "constraint": options["constraint"],
            "time": math.ceil(options["time"] / 60),
            "cpus_per_task": options["cpus"],
            "mem": options["memory"],
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "exclusive": exclusive or None,
            "array_parallelism": options["max_parallel"],
            "setup": options["setup"],
            "signal_delay_s": 0,  # submitit would end a job 90 s before its time
            "additional_parameters": {"no-requeue": True} | options["sbatch"],
        }
        return {name: value for name, value in resources.items() if value is not None}

    def close(self) -> None:
        if not self.keep_logs:
            shutil.rmtree(self.logs, ignore_errors=True)


def _plan_or_error(config: RunConfig) -> Plan | str:
    try:
        return make_plan(config)
    except UsageError as error:
        return str(error)


def _array_id(array: list[Any]) -> str:
    return array[0].job_id.partition("_")[0]


def _states(array: list[Any]) -> dict[str, str]:
    """Each task's state, from squeue. Submitit would ask sacct, which many clusters lack."""
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i %T"]
    command += ["--jobs", _array_id(array)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode and "Invalid job id" not in done.stderr:
        return {task.job_id: "UNKNOWN" for task in array}  # the controller is busy or restarting
    listed = dict(line.split()[:2] for line in done.stdout.splitlines() if line.strip())
    return {task.job_id: listed.get(task.job_id, _FORGOTTEN) for task in array}


def _has_ended(state: str) -> bool:
    return state in _ENDED or state == _FORGOTTEN


def _as_completed(array: list[Any], tick: Callable[[], None]) -> Iterator[tuple[Any, str]]:
    waiting, began = list(array), time.monotonic()
    while waiting:
        shortest, longest = _POLL_SECONDS
        time.sleep(min(longest, max(shortest, (time.monotonic() - began) / 30)))
        tick()
        states = _states(array)
        for task in [task for task in waiting if _has_ended(states[task.job_id])]:
            waiting.remove(task)
            yield task, states[task.job_id]


def _wait_until(condition: Callable[[], bool], seconds: float = _RESULT_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True
