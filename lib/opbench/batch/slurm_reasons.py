"""Why Slurm keeps a job waiting or has ended it, in plain words, and how long each wait is worth."""

import math
import re
from dataclasses import dataclass

from opbench.batch.slurm_commands import Status
from opbench.text import printable

# Seconds after which a wait is given up.
_NEVER_STARTS = 15.0  # not at once: Slurm shows some of these for a moment while it is reconfigured
_NEEDS_A_PERSON = 1800.0
_PASSES = math.inf

NO_ANSWER = "Slurm does not answer"

# The first pattern that matches the start of squeue's reason applies. Some reasons are whole sentences.
_REASONS = (
    ("None$|$|SchedDefer", "Slurm has not considered it yet", _PASSES),
    ("Priority", "jobs of higher priority are ahead in the queue", _PASSES),
    ("Resources", "the CPUs, memory or GPUs that it needs are in use", _PASSES),
    ("JobArrayTaskLimit", "`slurm.max_parallel` jobs are running", _PASSES),
    ("BeginTime", "its earliest start time has not come", _PASSES),
    ("Cleaning|Prolog", "its node is being prepared or cleaned", _PASSES),
    ("Licenses", "a licence that it needs is in use", _PASSES),
    ("DependencyNeverSatisfied", "it depends on a job that did not end as required", _NEVER_STARTS),
    ("Dependency", "it depends on another job", _PASSES),
    ("ReqNodeNotAvail.*maintenance", "it would not end before maintenance; try less `slurm.time`", _PASSES),
    ("ReqNodeNotAvail|NodeDown|Nodes required", "the nodes that it needs are down or reserved", _PASSES),
    ("Reservation(Deleted|Invalid| .* was deleted)", "its reservation is gone", _NEVER_STARTS),
    ("Reservation", "its reservation has not begun, or is full", _PASSES),
    ("Partition(Down|Inactive)", "its partition is not starting jobs", _PASSES),
    ("PartitionTimeLimit", "`slurm.time` is more than its partition allows", _NEVER_STARTS),
    ("PartitionNodeLimit", "its partition has too few working nodes, or requires more", _NEEDS_A_PERSON),
    ("PartitionConfig|MaxMemPerLimit", "it asks for more than its partition allows", _NEVER_STARTS),
    ("BadConstraints", "no node has what it asks for", _NEVER_STARTS),
    ("Constraints", "no node that is free has what it asks for", _PASSES),
    ("BurstBuffer", "its burst buffer is not ready", _PASSES),
    ("Invalid(Account|QOS)", "its account or QOS is not valid", _NEEDS_A_PERSON),
    ("(Account|QOS)NotAllowed|.* permitted to use", "its partition is not open to it", _NEVER_STARTS),
    (r"\w+MaxWallDuration", "`slurm.time` is more than its account or QOS allows", _NEVER_STARTS),
    (r"(Assoc|QOS)Max\w+Per(Job|Node)", "it asks for more than its account or QOS allows", _NEVER_STARTS),
    ("QOSMin", "it asks for less than its QOS requires", _NEVER_STARTS),
    (r"\w+Grp\w+(?<!Run)Minutes|\w+GrpWall", "its account or QOS has too little time left", _PASSES),
    (r"Assoc|Accounting|QOS|Max\w+Per", "a limit of its user, account or QOS is reached", _PASSES),
    ("JobHoldMaxRequeue|.*failed requeued held", "it failed to launch, and is held", _NEEDS_A_PERSON),
    ("JobHeld|job requeued in", "it is held until someone runs `scontrol release`", _NEEDS_A_PERSON),
)
_STATES = {
    "CONFIGURING": "its node is starting up",
    "COMPLETING": "Slurm is cleaning up after it",
    "SUSPENDED": "Slurm has suspended it",
    "STOPPED": "it was sent SIGSTOP",
}
_ENDINGS = {
    "TIMEOUT": "it needs more `slurm.time`",
    "OUT_OF_MEMORY": "it needs more `slurm.memory`",
    "DEADLINE": "it could not end by its deadline",
}


@dataclass(frozen=True)
class Wait:
    words: str
    slurms: str = ""  # Slurm's own term or message, to search its manual for
    patience: float = _PASSES
    start: str = ""

    def __str__(self) -> str:
        slurms = f" ({printable(self.slurms, 200)})" if self.slurms else ""
        return self.words + slurms + (f"; Slurm expects it to start at {self.start}" if self.start else "")


def of_status(status: Status) -> Wait | None:
    """What keeps a job that has not ended from running. None if it runs."""
    if status.state == "RUNNING":
        return None
    if status.state in _STATES:
        return Wait(_STATES[status.state], status.state)
    reason = status.reason.partition(", UnavailableNodes")[0]  # a run folder names no host
    for pattern, words, patience in _REASONS:
        if re.match(pattern, reason):
            # Of several partitions, the reason speaks of one, and another may yet take the job.
            has_others = "," in status.partitions and patience == _NEVER_STARTS
            return Wait(words, reason, _PASSES if has_others else patience, status.start)
    return Wait("Slurm has not started it", reason, start=status.start)


def no_answer(message: str) -> Wait:
    return Wait(NO_ANSWER, message, _NEEDS_A_PERSON)


def of_refusal(message: str) -> Wait | None:
    """The wait after which sbatch may accept what it has refused. None if it never will."""
    if limit := re.search(r"\w*SubmitJob\w*", message):
        return Wait("the queue holds as many of your jobs as Slurm allows", limit[0])
    busy = "Unable to contact|Socket timed out|Zero Bytes|standby mode|Rate limit|temporarily|MaxJobCount"
    line = re.search(f".*({busy}).*", message)
    return no_answer(line[0]) if line else None


def may_take_fewer(message: str) -> bool:
    """Whether sbatch refused an array for its size: by MaxArraySize, max_array_tasks or MaxSubmitJobs."""
    return "Invalid job array specification" in message or "SubmitJob" in message


def of_ending(state: str) -> str:
    return f"{state}: {_ENDINGS[state]}" if state in _ENDINGS else state
