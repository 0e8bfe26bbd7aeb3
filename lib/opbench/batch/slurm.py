"""The Slurm engine: the same jobs, as arrays through submitit, writing into the same run folder."""

import contextlib
import functools
import io
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opbench.batch.job import execute
from opbench.batch.progress import Progress
from opbench.batch.slurm_commands import Queue, sbatch_variables
from opbench.batch.slurm_waiting import Refused, Watch, Work
from opbench.errors import UsageError, os_error_means
from opbench.params.plan import Plan, RunConfig, make_plan
from opbench.store.journal import Journal

# Takes a function and one argument for each job, and returns submitit's jobs.
Submit = Callable[[Callable[[Any], Any], list[Any]], list[Any]]


class SlurmEngine:
    def __init__(self, params: dict[str, Any], results: Path) -> None:
        try:
            import submitit  # noqa: F401
        except ImportError:
            raise UsageError(
                "--engine slurm needs submitit: install opbench with its `slurm` extra"
            ) from None
        if not shutil.which("sbatch"):
            raise UsageError("--engine slurm needs Slurm's commands, and sbatch is not on PATH")
        if params["device"].startswith("cuda:"):
            raise UsageError("Slurm chooses each job's GPU: write `device: cuda`, with no index")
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
        planning = _Planning(functools.partial(self._submit, "plan", False), config)
        self._watch(planning, ["plan"])
        if planning.lost:
            log = planning.job.paths.stderr
            self.keep_logs = log.exists()
            where = f"; see {log}" if self.keep_logs else ""
            raise UsageError(f"the run could not be planned: {planning.lost}{where}")
        if isinstance(made := planning.job.result(), str):
            raise UsageError(f"on the Slurm node: {made}")
        return made

    def run(self, folder: Path, meta: dict[str, Any], jobs: list[dict[str, Any]], progress: Progress) -> None:
        names = [job["name"] for job in jobs]
        if not any(job["table"] for job in jobs) and len(jobs) > 1:
            for job in jobs:  # users' notebooks run in the order given
                self.run(folder, meta, [job], progress)
            return
        # A GPU belongs to its job alone. For a timing on the CPU, the whole node must.
        exclusive = meta["device"] == "cpu" and any(job["table"] == "timings" for job in jobs)
        submit = functools.partial(self._submit, names[0].partition("-")[0], exclusive)
        notebooks = _Notebooks(submit, folder, progress, self.logs)
        try:
            self._watch(notebooks, names)
        finally:
            self.keep_logs |= notebooks.has_lost_one

    def _watch(self, work: Work, names: list[str]) -> None:
        limits = {name: self.options[name] for name in ("max_parallel", "max_wait")}
        Watch(work, names, Queue(self._sbatch_options()), **limits).run(self.logs / "ids")

    def _submit(
        self, title: str, exclusive: bool, function: Callable[[Any], Any], arguments: list[Any]
    ) -> list[Any]:
        """Submit `function(argument)` for each argument, as one array."""
        import submitit

        options = ({"exclusive": True} if exclusive else {}) | self._sbatch_options()
        cpus = options.get("cpus-per-task")
        executor = submitit.SlurmExecutor(folder=self.logs, max_num_timeout=0)
        executor.update_parameters(
            job_name=f"opbench-{title}",
            time=math.ceil(self.options["time"] / 60),
            array_parallelism=self.options["max_parallel"],
            setup=self.options["setup"],
            wckey=None,  # a cluster that checks these keys does not know submitit's
            # Slurm 22.05 and 23.02 do not pass `cpus` on. Srun would fill an exclusive node with tasks.
            srun_args=["--ntasks=1", *([f"--cpus-per-task={cpus}"] if cpus else [])],
            additional_parameters=options,
        )
        variables = sbatch_variables(options)
        try:
            # A driver inside an allocation must not pass that on. Submitit would print every refusal.
            with submitit.helpers.clean_env(), contextlib.redirect_stderr(io.StringIO()):
                os.environ.update(variables)
                return executor.map_array(function, arguments)
        except submitit.core.utils.FailedJobError as error:
            raise Refused(str(error).strip()) from None

    def _sbatch_options(self) -> dict[str, Any]:
        options = {name: self.options[name] for name in ("partition", "account", "constraint")}
        options |= {"cpus-per-task": self.options["cpus"], "mem": self.options["memory"]}
        options |= {"gres": f"gpu:{self.gpus}" if self.gpus else None}
        # Submitit's SIGUSR2 would end a job 90 s before its time, and look like a backend's crash.
        options |= {"signal": "TERM@0"}
        options |= {name.replace("_", "-"): value for name, value in self.options["sbatch"].items()}
        return {name: value for name, value in options.items() if value is not None and value is not False}

    def close(self) -> None:
        if not self.keep_logs:
            shutil.rmtree(self.logs, ignore_errors=True)


class _Planning:
    """The `Work` of making a plan, which comes back as the result of submitit's `job`."""

    job: Any

    def __init__(self, submit: Submit, config: RunConfig) -> None:
        self._submit, self.config, self.lost = submit, config, ""

    def submit(self, names: list[str]) -> list[str]:
        (self.job,) = self._submit(_plan_or_error, [self.config])
        return [self.job.job_id]

    def succeeded(self, name: str) -> bool | None:
        return self.job.exception() is None if self.job.paths.result_pickle.exists() else None

    def ended(self, name: str, lost: str) -> None:
        self.lost = lost or ("" if self.succeeded(name) else f"Slurm job {self.job.job_id} failed")

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full log must not end the run
            print(line, file=sys.stderr, flush=True)

    def show(self, activities: list[str]) -> None:
        """There is no bar before there is a plan, so the lines must do."""


class _Notebooks:
    """The `Work` of running notebooks, each of which goes on from the rows in its journal."""

    def __init__(self, submit: Submit, folder: Path, progress: Progress, logs: Path) -> None:
        self._submit, self.folder, self.progress, self.logs = submit, folder, progress, logs
        self.jobs: dict[str, Any] = {}
        self.has_lost_one = False

    def submit(self, names: list[str]) -> list[str]:
        for name in names:
            Journal(self.folder, name).forget_outcome()
        array = self._submit(functools.partial(execute, self.folder), names)
        self.jobs.update(zip(names, array, strict=True))
        return [job.job_id for job in array]

    def succeeded(self, name: str) -> bool | None:
        outcome = Journal(self.folder, name).outcome()
        return None if outcome is None else not outcome["problem"]

    def ended(self, name: str, lost: str) -> None:
        if lost:
            if self.jobs[name].paths.stderr.exists():
                self.has_lost_one = True
                lost += f"; its log is in {self.logs.name}, beside the run"
            journal = Journal(self.folder, name)
            journal.write_outcome(lost, (journal.outcome() or {}).get("seconds", 0.0))
        self.progress.ended(name, "")

    def say(self, line: str) -> None:
        self.progress.say(line)

    def show(self, activities: list[str]) -> None:
        self.progress.running = activities
        self.progress.refresh()


def _plan_or_error(config: RunConfig) -> Plan | str:
    try:
        return make_plan(config)
    except UsageError as error:
        return str(error)
