"""Slurm's commands: the environment that they get, what squeue says of a job, and cancelling."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

FORGOTTEN = "gone from the queue"
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
_ENDED |= {"BOOT_FAIL", "DEADLINE", FORGOTTEN}
_FIELDS = "JobArrayID:40,State:20,RestartCnt:10,PreemptTime:24,StartTime:24,Partition:500,Reason:300"
_ANSWER_SECONDS = 60.0

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# Variables that a user or a site sets for every job, each with the options that take its place.
_DEFAULTS = {
    "SBATCH_ACCOUNT": ("account",),
    "SBATCH_PARTITION": ("partition",),
    "SBATCH_QOS": ("qos",),
    "SBATCH_RESERVATION": ("reservation",),
    "SBATCH_CONSTRAINT": ("constraint",),
    "SBATCH_WCKEY": ("wckey",),
    "SBATCH_MEM_PER_NODE": _MEMORY,
    "SBATCH_MEM_PER_CPU": _MEMORY,
    "SBATCH_MEM_PER_GPU": _MEMORY,
    "SBATCH_CLUSTERS": ("clusters",),
    "SLURM_CLUSTERS": ("clusters",),
}
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_FILTERS = ("SQUEUE_", "SCANCEL_", "SLURM_TIME_FORMAT", "SLURM_CLUSTERS")


class NoAnswer(Exception):
    """squeue failed. The text is what it said."""


@dataclass(frozen=True)
class Status:
    state: str
    restarts: int = 0
    was_preempted: bool = False
    start: str = ""  # of a pending job, when Slurm expects it
    partitions: str = ""
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def was_taken_away(self) -> bool:
        """Whether it ended by preemption or a node's failure, and so may succeed if it is submitted again."""
        # A job that exits within the grace time of a preemption can end as COMPLETED or FAILED.
        in_grace = self.was_preempted and self.state != "CANCELLED"
        return in_grace or self.state in ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")


def sbatch_variables(options: Mapping[str, Any]) -> dict[str, str]:
    """Those of Slurm's variables that sbatch should see. It would let a variable override `options`."""
    names = [name for name, rivals in _DEFAULTS.items() if not any(rival in options for rival in rivals)]
    return {name: os.environ[name] for name in (*names, *_CONNECTION) if os.environ.get(name)}


class Queue:
    """squeue and scancel, for jobs that were submitted with the sbatch `options`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        variables = sbatch_variables(options)
        self._cluster = (
            options.get("clusters") or variables.get("SLURM_CLUSTERS") or variables.get("SBATCH_CLUSTERS")
        )

    def command(self, program: str) -> list[str]:
        """The start of a command line that no variable can make skip a job, or ask a question."""
        unset = [word for name in os.environ if name.startswith(_FILTERS) for word in ("-u", name)]
        return ["env", *unset, program, *([f"--clusters={self._cluster}"] if self._cluster else [])]

    def statuses(self, jobs: Iterable[str]) -> dict[str, Status]:
        """Each job's status, from squeue. Submitit would ask sacct, which many clusters lack."""
        found = dict.fromkeys(jobs, Status(FORGOTTEN))
        which = [f"--user={os.getuid()}", f"--jobs={','.join(array_ids(found))}", "--states=all"]
        done = self._run("squeue", "--noheader", "--array", f"--Format={_FIELDS}", *which)
        if done.returncode and "Invalid job id" not in done.stderr:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise NoAnswer(last_line or f"squeue exited with code {done.returncode}")
        for job, *fields in (line.split(maxsplit=6) for line in done.stdout.splitlines() if line.strip()):
            if job in found:
                state, restarts, preempted, start, partitions, *reason = fields
                found[job] = Status(
                    state,
                    int(restarts),
                    was_preempted=preempted[0].isdigit(),
                    start=start[:16].replace("T", " ") if start[0].isdigit() else "",
                    partitions=partitions,
                    reason="".join(reason).strip(),
                )
        return found

    def cancel(self, jobs: Iterable[str]) -> None:
        self._run("scancel", *jobs)

    def _run(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*self.command(program), *arguments]
        try:
            return subprocess.run(
                command, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, "", f"{program} hung for {_ANSWER_SECONDS:g} s")


def array_ids(jobs: Iterable[str]) -> list[str]:
    """The arrays that these jobs belong to. A job outside any array stands for itself."""
    return list(dict.fromkeys(job.partition("_")[0] for job in jobs))
