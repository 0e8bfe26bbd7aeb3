"""`pr` and `post`: compare the working tree with a base revision, and put the result on the pull request."""

import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from opbench.cli import arguments
from opbench.cli.batch import report_options
from opbench.errors import UsageError
from opbench.store import Run, load_run

if TYPE_CHECKING:
    from opbench.report.github.destination import Destination
    from opbench.report.github.posting import Posted

_EXIT_NOT_POSTED = 2
_STEP_SUMMARY_BYTES = 1 << 20
_WHERE = ("repo", "pr", "label")


def pr_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("params", nargs="?", metavar="PARAMS", help="a params file; default: params/pr.yaml")
    add("--base", metavar="REVISION", help="compared from its merge base; default: the default branch")
    add(
        "--threshold",
        default="5%",
        metavar="SHARE",
        help="a confirmed slowdown past this fails; default: 5%%",
    )
    add(
        "--results",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="where the run's folder is made; default: results",
    )
    add("--build", metavar="COMMAND", help="run in the base's files first, to build or generate its own")
    add(
        "--unchanged",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="a file or folder that both sides share and that the change cannot affect; may be repeated",
    )
    arguments.add_strict(parser)
    add("--post", action="store_true", help="create or update the pull request's comment")
    _add_where(parser)


def _add_where(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="[HOST/]OWNER/NAME", help="default: GITHUB_REPOSITORY, or the remote `origin`")
    add("--pr", type=int, metavar="NUMBER", help="default: the Actions event's, or the branch's open one")
    add("--label", metavar="NAME", help="each label has a comment of its own, as for a matrix of GPUs")


def pr(given: Namespace) -> int:
    """Check and time the working tree against a base revision, side by side."""
    from opbench.changes.unpaired import read_threshold
    from opbench.pr import git, launch, same_commit
    from opbench.report import pr as report

    threshold = read_threshold("--threshold", given.threshold)
    if not given.post and (unused := [name for name in _WHERE if getattr(given, name) is not None]):
        raise UsageError(f"--{unused[0]} says where to post, so it goes with --post")
    unchanged = [str(path.expanduser().resolve()) for path in given.unchanged]
    if absent := [path for path in unchanged if not Path(path).exists()]:
        raise UsageError(f"--unchanged: no such file or folder: {absent[0]}")
    file = launch.find_params(given.params)
    repository = git.repository_of(file)
    base = git.find_base(repository, given.base)
    results = given.results.expanduser().resolve()
    notes = [*filter(None, [base.note]), *same_commit.check(repository, base, results)]
    where = _destination(given, repository) if given.post else None  # found out now, not after the work
    places = str(file), str(repository), str(results)
    request = launch.Request(
        *places, base.name, base.commit, threshold, given.build, notes, given.strict, unchanged
    )
    ending = launch.measure(request)
    if ending.code > 128 and ending.folder is None:
        print(f"Stopped by signal {ending.code - 128} before anything was measured.", file=sys.stderr)
    if ending.folder is None:
        return ending.code
    run, posted = load_run(ending.folder), None
    print(*report.in_words(run), sep="\n")
    try:
        if where and run.complete:  # half a run must not replace the comment of a whole one
            posted = _post(run, where, given)
    finally:
        _write_step_summary(run, posted)
    return ending.code or (_EXIT_NOT_POSTED if where and not posted else 0)


def post_options(parser: ArgumentParser) -> None:
    report_options(parser)
    _add_where(parser)
    parser.add_argument(
        "--job-result",
        metavar="RESULT",
        help="in a workflow: how the job that measured ended; if it left no run, the comment says so",
    )


def post(given: Namespace) -> int:
    """Post a run of `opbench pr` on its pull request, without measuring again."""
    if given.job_result is not None:
        return _post_job(given)
    run = load_run(given.run)
    if run.meta.get("kind") != "pr":
        raise UsageError(f"{run.path} was not made by `opbench pr`")
    return 0 if _post(run, _destination(given, Path.cwd()), given) else _EXIT_NOT_POSTED


def _destination(given: Namespace, repository: Path) -> "Destination":
    from opbench.report.github.destination import Destination

    if given.pr is not None and given.pr < 1:
        raise UsageError(f"--pr: a pull request's number is 1 or more, not {given.pr}")
    return Destination.from_environment(given.repo, given.pr, remote_url(repository))


def remote_url(folder: Path) -> str:
    """The URL of the remote `origin`, or else of the first remote. Empty if there is none."""
    from opbench.pr import git

    names = git.ask(folder, "remote").splitlines()
    return git.ask(
        folder, "remote", "get-url", "--", names[0] if names and "origin" not in names else "origin"
    )


def _post_job(given: Namespace) -> int:
    from opbench.report.github import posting
    from opbench.report.github.client import PostError

    where = _destination(given, Path.cwd())
    try:
        print(posting.post_job(Path(given.run), given.job_result, where, given.label or "").message)
    except PostError as error:
        print(f"error: the comment was not posted: {error}", file=sys.stderr)
        return _EXIT_NOT_POSTED
    return 0


def _post(run: Run, where: "Destination", given: Namespace) -> "Posted | None":
    from opbench.report.github import posting
    from opbench.report.github.client import PostError

    try:
        posted = posting.post(run, where, given.label or "")
    except PostError as error:
        chosen = {"repo": where.full_name, "pr": where.number, "label": given.label}
        options = [word for name, value in chosen.items() if value for word in (f"--{name}", str(value))]
        again = shlex.join(["opbench", "post", str(run.path), *options])
        print(
            f"error: the comment was not posted: {error}\nThe run is kept. To post it: {again}",
            file=sys.stderr,
        )
        return None
    print(posted.message)
    return posted


def _write_step_summary(run: Run, posted: "Posted | None") -> None:
    from opbench.report.pr import comment
    from opbench.report.pr.outcome import Outcome

    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with Path(path).open("ab") as file:
            room = _STEP_SUMMARY_BYTES - file.tell() - 1  # GitHub drops the whole summary past its limit
            plots = posted.plots if posted else {}
            text = comment.render(Outcome.load(run.path), plots, limit=max(1, room)).encode()
            if len(text) > room:
                raise OSError(0, "it is full")
            file.write(b"\n" + text)
    except OSError as error:
        print(f"warning: cannot write the step summary {path}: {error.strerror}", file=sys.stderr)
