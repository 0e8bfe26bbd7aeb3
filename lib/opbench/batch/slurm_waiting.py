"""See jobs through Slurm's queue: submit what it will take, say what is waited for, and give up in time."""

import shlex
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from opbench.batch import slurm_reasons as reasons
from opbench.batch.slurm_commands import FORGOTTEN, NoAnswer, Queue, Status, array_ids
from opbench.batch.slurm_reasons import Wait
from opbench.errors import UsageError, shorten
from opbench.process.child import watchdog
from opbench.text import listed, plural

MAX_SUBMISSIONS = 5  # of one job. Slurm's own requeues do not count.
_POLL_SECONDS = (1.0, 15.0)  # at first, and at most: the controller serves a whole cluster
_RETRY_SECONDS = 30.0  # after sbatch has refused
_CANCEL_SECONDS = 40.0  # Slurm's default KillWait is 30
_RESULT_SECONDS = 60.0  # by default, NFS may take this long to show a new file
_BRIEF_SECONDS = 5.0  # a shorter wait gets no line
_REMINDER_SECONDS = (300.0, 3600.0)  # the first gap between reminders, which doubles, and the longest
_UNSENT = Wait("`slurm.max_parallel` jobs are in the queue")
_NO_RESULT = Wait("it has left the queue, and its result has yet to appear")


class Refused(Exception):
    """sbatch failed. The text is what it said."""


class Work(Protocol):
    """What the jobs do, and where their news goes."""

    def submit(self, names: list[str]) -> list[str]:
        """Submit one array, and return Slurm's id for each name. Raises Refused."""

    def succeeded(self, name: str) -> bool | None:
        """What the job's own result says, or None if it has left none."""

    def ended(self, name: str, lost: str) -> None:
        """`lost` says how Slurm lost the job, and is empty if the job's own result stands."""

    def say(self, line: str) -> None: ...

    def show(self, activities: list[str]) -> None:
        """Replace what a terminal shows of the present."""


@dataclass
class _Job:
    name: str
    id: str = ""  # while it is in Slurm's hands
    submissions: int = 0
    restarts: int = 0
    wait: Wait | None = _UNSENT  # None while it runs
    since: float = field(default_factory=lambda: time.monotonic())

    def waits(self, wait: Wait | None) -> float:
        """Record what it waits for. Returns the seconds for which it has waited for that."""
        if (wait and wait.words) != (self.wait and self.wait.words):
            self.since = time.monotonic()
        self.wait = wait
        return time.monotonic() - self.since


class Watch:
    """Runs the jobs `names`, of which at most `max_parallel` run at once."""

    def __init__(
        self, work: Work, names: list[str], queue: Queue, *, max_parallel: int, max_wait: float
    ) -> None:
        self.work, self.queue, self.max_parallel, self.max_wait = work, queue, max_parallel, max_wait
        self.jobs = [_Job(name) for name in names]  # those that have not ended
        self.array_size = len(names)
        self.began = self.last_ran = self.next_try = time.monotonic()
        self.lines = _Lines(work)

    def run(self, ids: Path) -> None:
        """Return when all have ended. They are cancelled if this fails, or this process dies.

        `ids` is a file in which to keep their ids for that.
        """
        with watchdog(f"xargs {shlex.join(self.queue.command('scancel'))} <{shlex.quote(str(ids))}"):
            try:
                while self.jobs:
                    while self._submit():
                        ids.write_text("\n".join(array_ids(self._sent())))
                    shortest, longest = _POLL_SECONDS
                    time.sleep(min(longest, max(shortest, (time.monotonic() - self.began) / 30)))
                    self._poll()
                    self.lines.update(self.jobs)
                    self._stop_if_hopeless()
            except BaseException:
                self._cancel()
                raise

    def _sent(self) -> dict[str, _Job]:
        return {job.id: job for job in self.jobs if job.id}

    def _submit(self) -> bool:
        """Offer sbatch one array. Returns whether to offer another at once.

        The limits on an array's size are found by halving it, since some are not for users to read.
        """
        unsent, sent = [job for job in self.jobs if not job.id], len(self._sent())
        # Slurm holds one array to max_parallel, but not several together.
        room = max(0, self.max_parallel - sent) if sent else len(unsent)
        array = unsent[: min(room, self.array_size)]
        if not array or time.monotonic() < self.next_try:
            return False
        try:
            ids = self.work.submit([job.name for job in array])
        except Refused as refusal:
            if len(array) > 1 and reasons.may_take_fewer(str(refusal)):
                self.array_size = (len(array) + 1) // 2
                return True
            if not (wait := reasons.of_refusal(str(refusal))):
                raise UsageError(shorten(f"sbatch refused the job: {refusal}")) from None
            self.next_try = time.monotonic() + _RETRY_SECONDS
            for job in unsent:
                job.waits(wait)
            return False
        for job in unsent:
            job.waits(_UNSENT)
        for job, given in zip(array, ids, strict=True):
            job.id, job.submissions, job.restarts = given, job.submissions + 1, 0
        self.work.say(f"Submitted Slurm job {array_ids(ids)[0]}: {', '.join(job.name for job in array)}")
        return True

    def _poll(self) -> None:
        if not (sent := self._sent()):
            return
        try:
            statuses = self.queue.statuses(sent)
        except NoAnswer as error:
            for job in sent.values():  # jobs run on without the controller
                if self.work.succeeded(job.name):
                    self._end(job)
                else:
                    job.waits(reasons.no_answer(str(error)))
            return
        for job in sent.values():
            status = statuses[job.id]
            if status.restarts > job.restarts:
                job.restarts = status.restarts
                self.work.say(f"Slurm requeued job {job.id} ({job.name}). Finished rows are kept.")
            if status.has_ended:
                self._after_ending(job, status)
            else:
                self._before_ending(job, status)

    def _before_ending(self, job: _Job, status: Status) -> None:
        wait = reasons.of_status(status)
        seconds = job.waits(wait)
        if wait and (status.state == "COMPLETING" or status.restarts) and self.work.succeeded(job.name):
            self.queue.cancel([job.id])  # it was requeued as it finished, or its node is slow to clean up
            self._end(job)
        elif wait and seconds >= wait.patience:
            self.queue.cancel([job.id])
            self._end(job, f"cannot start, and was cancelled: {wait}")

    def _after_ending(self, job: _Job, status: Status) -> None:
        succeeded = self.work.succeeded(job.name)
        if succeeded:
            self._end(job)
        elif status.was_taken_away:
            cause = "its node failed" if status.state.endswith("_FAIL") else "it was preempted"
            if job.submissions < MAX_SUBMISSIONS:
                self.work.say(f"Submitting {job.name} again, as {cause}. Finished rows are kept.")
                job.id = ""
                self.last_ran = self.next_try = time.monotonic()
                job.waits(_UNSENT)
            else:
                self._end(job, f"was lost ({cause}, after {job.submissions} submissions)")
        elif status.state not in ("COMPLETED", FORGOTTEN):
            self._end(job, f"was lost ({reasons.of_ending(status.state)})")
        elif succeeded is not None:
            self._end(job)
        elif job.waits(_NO_RESULT) >= _RESULT_SECONDS:
            self._end(job, f"was lost ({status.state}, with no result)")

    def _end(self, job: _Job, lost: str = "") -> None:
        self.jobs.remove(job)
        self.last_ran = self.next_try = time.monotonic()
        self.work.ended(job.name, lost and f"Slurm job {job.id} {lost}")

    def _stop_if_hopeless(self) -> None:
        now = time.monotonic()
        waits = [(job.wait, now - job.since) for job in self.jobs if job.wait]
        for wait, seconds in waits:
            if wait.words == reasons.NO_ANSWER and seconds >= wait.patience:
                raise UsageError(f"gave up after {_duration(seconds)}: {wait}")
        if len(waits) < len(self.jobs):
            self.last_ran = now
        elif waits and now - self.last_ran >= self.max_wait:
            why = "; ".join({wait.words: str(wait) for wait, _ in waits if wait != _UNSENT}.values())
            raise UsageError(f"gave up after {_duration(self.max_wait)}, which is `slurm.max_wait`: {why}")

    def _cancel(self) -> None:
        if not (sent := self._sent()):
            return
        arrays, deadline = array_ids(sent), time.monotonic() + _CANCEL_SECONDS
        self.work.say(f"Cancelling Slurm job {', '.join(arrays)}.")
        self.queue.cancel(arrays)
        try:
            while time.monotonic() < deadline:
                if all(status.has_ended for status in self.queue.statuses(sent).values()):
                    return
                time.sleep(_POLL_SECONDS[0])
        except NoAnswer:
            self.work.say(f"{reasons.NO_ANSWER}. When it does, run: scancel {' '.join(arrays)}")


class _Lines:
    """Says each reason for waiting once, and then all that is going on at lengthening intervals."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.said: set[tuple[str, bool]] = set()
        self.began = time.monotonic()
        self.gap = _REMINDER_SECONDS[0]
        self.next_reminder = self.began + self.gap

    def update(self, jobs: list[_Job]) -> None:
        now = time.monotonic()
        running = [job.name for job in jobs if not job.wait]
        groups: dict[str, list[tuple[_Job, Wait]]] = defaultdict(list)
        for job in jobs:
            if job.wait:
                groups[job.wait.words].append((job, job.wait))
        shown, waiting = list(running), []
        for words, group in groups.items():
            wait = min((wait for _, wait in group), key=lambda wait: (not wait.start, wait.start))
            names = listed([f"{job.name} (job {job.id})" if job.id else job.name for job, _ in group], 3)
            shown.append(f"{len(group)} waiting: {wait}")
            waiting.append(f"for {names}: {wait}.")
            news = words, bool(wait.start)  # an expected start moves all the time, so only the first is news
            if news not in self.said and any(now - job.since >= _BRIEF_SECONDS for job, _ in group):
                self.said |= {news, (words, False)}
                self.work.say(f"Waiting {waiting[-1]}")
        self.work.show(shown)
        if jobs and now >= self.next_reminder:
            self.gap = min(2 * self.gap, _REMINDER_SECONDS[1])
            self.next_reminder = now + self.gap
            parts = [f"Running {listed(running, 3)}."] if running else []
            parts += [f"Still waiting {each}" for each in waiting]
            self.work.say(f"After {_duration(now - self.began)}: {' '.join(parts)}")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return plural(round(seconds), "second")
    return plural(round(seconds / 60), "minute") if seconds < 7200 else plural(round(seconds / 3600), "hour")
