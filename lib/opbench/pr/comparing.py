"""A comparison from start to end: load both sides, check, time, confirm, and write the run folder."""

import os
import shlex
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from opbench.batch import local
from opbench.batch.measuring import device_id
from opbench.changes import profiles
from opbench.changes.statuses import Pair
from opbench.errors import UsageError
from opbench.params.plan import RunConfig, make_plan, profile_job, tables
from opbench.pr import findings, git, preparing, profiling
from opbench.pr.checking import check_both
from opbench.pr.launch import Request
from opbench.pr.sharing import OutsideGit, Sharing
from opbench.pr.sides import Sides, load_sides
from opbench.pr.timing_pairs import PairedTimings
from opbench.process.signals import Interrupted
from opbench.report import pr as report
from opbench.report.findings import machine_in_words
from opbench.report.pr.outcome import DEFAULT_THRESHOLD, Finding, Outcome, Timed
from opbench.store import load_run, ranking, writing
from opbench.store.files import slug, write_json
from opbench.store.journal import Journal, Row
from opbench.targets import loading
from opbench.targets.cases import name_of_device, resolve_device
from opbench.targets.checkout import Checkout
from opbench.targets.target import Target
from opbench.text import listed
from opbench.timing import TIMING_KEY, rows
from opbench.timing.sides import BASE, HEAD
from opbench.validation import coverage
from opbench.validation.grouping import records


def compare(request: Request, scratch: Path) -> int:
    """Run the comparison and return its exit code. The run folder's path is left in `scratch`."""
    repository = Path(request.repository)
    base = Checkout(repository, scratch / "base" / repository.name, scratch / "used-at-base")
    head = Checkout(repository, repository, scratch / "used-at-head")
    state = git.describe_head(repository, Path(request.results))
    _say(f"Comparing the working tree with {request.base_name} at {request.base_commit[:10]}")
    notes = [*request.notes, *preparing.prepare_base(request, base)]
    sharing = Sharing(base, head, preparing.copy_ignored_modules(base), list(map(Path, request.unchanged)))
    if not base.holds_opbench:
        loading.builtin_ops()  # every worker needs them, and a forked one then has them already
    sides = load_sides(Path(request.params), sharing)
    if request.strict:
        sides.config = sides.config.strictly()
    notes += sides.config.unused.values()
    notes += preparing.shared_builtins(sides.config.targets, base)
    notes += [f"At the base: {problem}" for problem in sides.base_problems]
    comparison = _Comparison(request, sides, sharing, state, notes)
    (scratch / "folder").write_bytes(os.fsencode(comparison.folder))
    stopped, code = [], None
    try:
        comparison.measure(scratch)
    except Interrupted as interruption:
        stopped, code = [f"Stopped by {signal.Signals(interruption.number).name}."], 128 + interruption.number
    except (OSError, UsageError) as error:
        stopped, code = [f"Stopped: {error}"], 2 if isinstance(error, UsageError) else 1
    passed = comparison.finish(stopped)
    return code or int(not passed)


class _Comparison:
    def __init__(
        self, request: Request, sides: Sides, sharing: Sharing, state: dict[str, Any], notes: list[str]
    ) -> None:
        self.request, self.sides, self.sharing, self.notes = request, sides, sharing, notes
        self.checks: list[Pair] = []
        self.pairs = PairedTimings(request.threshold, _say)
        self.profiles: list[Pair] = []
        config = sides.config
        plan = make_plan(RunConfig(config.params | {"profile": None}, config.targets, config.at))
        jobs = [job for job in plan.meta["jobs"] if job["op"]]
        self.to_profile = {t.name: profiling.plan(config, t, sides.base.get(t.name)) for t in config.targets}
        for target in config.targets:
            if planned := self.to_profile[target.name]:
                jobs.append(profile_job(target, {}) | {"planned": len(planned)})
                plan.keys[jobs[-1]["name"]] = [item.key() for item in planned]
        self.meta: dict[str, Any] = plan.meta | state
        self.meta["tables"] = tables(with_profiles=any(self.to_profile.values()))
        self.meta["jobs"] = [job | {"notebook": None, "parameters": {}} for job in jobs]
        self.meta |= {"kind": "pr", "passed": False, "engine": "local", "cwd": str(Path.cwd())}
        self.meta |= {"params_file": request.params, "params": sides.config.params}
        self.device = resolve_device(sides.config.params["device"])
        index = {"device": self.device} if sides.config.has_card else {}  # which the plan leaves out
        keys = {job["name"]: [key | index for key in plan.keys[job["name"]]] for job in jobs}
        self.folder = writing.new_folder(Path(request.results))
        # All that a SIGKILL leaves: a summary that says "incomplete".
        self._outcome(["It has not run to its end."]).save(self.folder)
        writing.begin(self.folder, self.meta, keys)
        report.write(load_run(self.folder))

    def measure(self, scratch: Path) -> None:
        config = self.sides.config
        barred = {target.name: self._check(target, scratch) for target in config.targets}
        for target in config.targets:
            self._profile(target)
        with local.timing_alone(self.meta, _say):
            for target in config.targets:
                base = self.sides.base.get(target.name)
                self.pairs.screen(target, base, config.timing_options(target), barred[target.name])
            self.pairs.confirm()

    def _check(self, target: Target, scratch: Path) -> set[str]:
        """Validate both sides. Returns the backends that newly fail, which are not timed."""
        _say(f"Checking {target.name}")
        began, journal = time.monotonic(), Journal(self.folder, f"validation-{slug(target.name)}")
        options = self.sides.config.check_options(target, artifacts=self.folder / "artifacts")
        with journal.recorder() as record:

            def keep(row: Row) -> None:
                artifact = row.get("artifact") and os.path.relpath(row["artifact"], self.folder)
                record(row | {"device_id": device_id(row), "artifact": artifact})

            checked = check_both(
                target, self.sides.base.get(target.name), options, scratch / "failures", keep
            )
        journal.write_outcome("", time.monotonic() - began)
        self.checks += checked
        return findings.newly_failing(checked, self.sides, {target.name: self._outside_git(target)})

    def _outside_git(self, target: Target) -> OutsideGit:
        base = self.sides.base.get(target.name)
        return self.sharing.of(target.source, base.source if base else None)

    def _profile(self, target: Target) -> None:
        options = self.sides.config.profile_options(target, by_default=True)
        if not (options and (planned := self.to_profile[target.name])):
            return
        _say(f"Profiling {target.name}")
        began, journal = time.monotonic(), Journal(self.folder, profile_job(target, {})["name"])
        with journal.recorder() as record:
            base = self.sides.base.get(target.name)
            self.profiles += profiling.profile_both(target, base, planned, options, self.folder, record)
        journal.write_outcome("", time.monotonic() - began)

    def finish(self, stopped: list[str]) -> bool:
        """Seal the folder and write the report. Returns whether the change passed."""
        timings = [head for head, _ in self._timings()]
        for target in self.sides.config.targets:
            journal = Journal(self.folder, f"benchmark-{slug(target.name)}")
            with journal.recorder() as record:
                for row in timings:
                    if row["op"] == target.name:
                        record(row)
            journal.write_outcome(" ".join(stopped), 0)
        outcome = self._outcome(stopped)
        if not stopped:
            checks = load_run(self.folder).checks
            unchecked = ranking.unchecked_ops(checks)
            nothing = [f"Nothing could be checked of {listed(unchecked, 4)}."] if unchecked else []
            outcome = replace(
                outcome,
                unchecked=len(unchecked) == checks["op"].nunique(),
                gaps=" ".join([*nothing, coverage.gaps(records(checks))]).strip(),
                properties=list(findings.of_properties(records(checks))),
            )
        outcome.save(self.folder)
        write_json(self.folder / "run.json", load_run(self.folder).meta | {"passed": outcome.passed})
        report.write(writing.seal(self.folder, outcome.notes))
        writing.point_latest(self.folder)
        return outcome.passed

    def _timings(self) -> list[Pair]:
        identity = {"device_name": name_of_device(self.device)}
        found = [
            (rows.complete(series.item.key() | head | identity), series.row(BASE))
            for series in self.pairs.series.values()
            if (head := series.row(HEAD))
        ]
        return [(head | {"device_id": device_id(head)}, base) for head, base in found]

    def _outcome(self, stopped: list[str]) -> Outcome:
        timings = self._timings()
        targets = self.sides.config.targets
        outside = {target.name: self._outside_git(target) for target in targets}
        outside |= {op: self.sharing.of(None, source) for op, source in self.sides.unexcused.items()}
        found = list(findings.of_sides(self.sides, outside))
        found += findings.of_rows(self.checks, timings, self.sides, outside)
        limits = (self.sides.config.params["profile"] or {}).get("limits")
        moved = [replace(c, text=self._portable(c.text)) for c in profiles.compare(self.profiles, limits)]
        found += [*findings.of_profiles(moved), *findings.of_known_profiles(moved, outside)]
        compared = {t.name: self.sides.base[t.name].source for t in targets if t.name in self.sides.base}
        lacking = self.sharing.notes([target.source for target in targets], bool(self.request.build))
        return Outcome(
            base_name=self.request.base_name,
            base_commit=self.request.base_commit,
            head_commit=self.meta["commit"],
            dirty=self.meta["dirty"],
            hardware=machine_in_words(self.meta),
            unusable_gpu=self.meta.get("unusable_gpu", ""),
            threshold=self.request.threshold,
            command=_command(self.request),
            complete=not stopped,
            unchecked=False,
            notes=[self._portable(note) for note in (*stopped, *lacking, *self.notes)],
            findings=[self._with_portable_paths(finding) for finding in found],
            changes=self.pairs.changes(),
            profiles=moved,
            shared=self.sharing.for_report(compared | self.sides.unexcused),
            profiled=findings.profiled([head for head, _ in self.profiles]),
            head_only=[
                Timed(**{name: head[name] for name in TIMING_KEY}, head_us=head["median_us"])
                for head, base in timings
                if head["status"] == "ok" and not head["disturbed"] and not (base and base["status"] == "ok")
            ],
        )

    def _with_portable_paths(self, finding: Finding) -> Finding:
        return replace(
            finding, reason=self._portable(finding.reason), command=self._portable(finding.command)
        )

    def _portable(self, text: str) -> str:
        """Paths from the repository's root, since the reader is on another machine."""
        base = self.sharing.base
        return text.replace(f"{base.root}/", "").replace(f"{base.repository}/", "")


def _command(request: Request) -> str:
    """The command that repeats this comparison from the repository's root."""
    repository, here = Path(request.repository), Path.cwd()
    start = here if here.is_relative_to(repository) else repository

    def shown(path: str) -> str:
        return os.path.relpath(path, start) if Path(path).is_relative_to(repository) else path

    words = ["opbench", "pr", shown(request.params), "--base", request.base_commit[:12]]
    words += (
        ["--threshold", f"{100 * request.threshold:g}%"] if request.threshold != DEFAULT_THRESHOLD else []
    )
    words += ["--build", request.build] if request.build else []
    words += [word for path in request.unchanged for word in ("--unchanged", shown(path))]
    words += ["--strict"] if request.strict else []
    move = f"cd {shlex.quote(str(here.relative_to(repository)))} && " if repository in here.parents else ""
    return move + shlex.join(words)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
