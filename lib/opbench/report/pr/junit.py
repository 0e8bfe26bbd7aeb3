"""junit.xml: a test for each backend's correctness and profile, and one for each timing that was compared."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opbench.changes.profile_records import Kind, ProfileChange
from opbench.report.pr import comment, shared_files
from opbench.report.pr.outcome import (
    HARMLESS,
    NEW_CAVEAT,
    NEW_FAILURE,
    OLD_CAVEAT,
    OLD_FAILURE,
    PASSED,
    VANISHED,
    Finding,
    Outcome,
)
from opbench.text import listed, printable

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(outcome: Outcome) -> bytes:
    """The file's contents. It holds a failure or an error exactly when the run did not pass."""
    root = Element("testsuites", name="opbench pr")
    checks, timings = (SubElement(root, "testsuite", name=name) for name in ("correctness", "timings"))
    backends: dict[tuple[str, str], list[Finding]] = {}
    for finding in outcome.findings:
        if finding.status not in (Kind.UNFIT, Kind.OVER_LIMIT):
            backends.setdefault((finding.op, finding.backend), []).append(finding)
    for (op, backend), findings in backends.items():
        _judge(_case(checks, op, backend or "all backends"), findings)
    if outcome.unchecked or not outcome.complete:
        _remark(_case(checks, "opbench", "the run"), "error", comment.verdict(outcome), *outcome.notes)
    for shared in outcome.shared:
        case = _case(checks, "opbench.shared", listed(shared.files, 3))
        words = f"Both sides share {shared_files.describe(shared, len(shared.files) + len(shared.ops))}"
        if shared.kind in HARMLESS:
            SubElement(case, "system-out").text = _legal(words)
        else:
            _remark(case, "skipped", words, shared_files.CONSEQUENCE)
    for change in outcome.changes:
        case = _case(timings, f"{change.op}.{change.backend}", change.case)
        if outcome.is_regression(change):
            _remark(case, "failure", comment.describe(change))
        elif change.verdict == "inconclusive":
            _remark(case, "skipped", f"inconclusive: {comment.describe(change)}")
    if outcome.profiles:
        _add_profiles(SubElement(root, "testsuite", name="profiles"), outcome.profiles)
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True)


def _add_profiles(suite: Element, changes: list[ProfileChange]) -> None:
    backends: dict[tuple[str, str], list[ProfileChange]] = {}
    for change in changes:
        backends.setdefault((change.op, change.backend), []).append(change)
    for (op, backend), own in backends.items():
        case = _case(suite, op, f"{backend} profile")
        if failures := [change.about for change in own if change.fails]:
            _remark(case, "failure", *failures)
        elif gaps := [change.about for change in own if change.kind == Kind.NOT_COMPARED]:
            _remark(case, "skipped", *gaps)
        SubElement(case, "system-out").text = _legal("\n".join(change.about for change in own))


def _judge(case: Element, findings: list[Finding]) -> None:
    by_kind = {finding.kind: finding for finding in reversed(findings)}
    if failures := [finding for finding in findings if finding.kind == NEW_FAILURE]:
        details = [
            text for f in failures for text in (f"{f.status}: {f.reason}", f.unexcused, f.case, f.command)
        ]
        _remark(case, "failure", *details)
    elif old := by_kind.get(OLD_FAILURE):
        _remark(case, "skipped", f"it fails at the base too: {old.reason}")
    elif VANISHED in by_kind or PASSED not in by_kind:
        _remark(case, "skipped", by_kind.get(VANISHED, findings[-1]).reason)
    if caveats := [finding for finding in findings if finding.kind in (NEW_CAVEAT, OLD_CAVEAT)]:
        lines = [f"{'new' if f.kind == NEW_CAVEAT else 'old'} {f.level}: {comment.about(f)}" for f in caveats]
        SubElement(case, "system-out").text = _legal("\n".join(lines))


def _case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=_legal(group), name=_legal(name), time="0")


def _remark(case: Element, tag: str, message: str, *details: str) -> None:
    remark = SubElement(case, tag, message=_legal(message.partition("\n")[0]))
    remark.text = _legal("\n".join(filter(None, (message, *details))))


def _legal(text: str) -> str:
    """`text` without the control characters that XML cannot hold, even escaped."""
    return "\n".join(map(printable, text.split("\n")))
