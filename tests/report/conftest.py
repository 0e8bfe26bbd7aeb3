import pytest

from opbench.report.pr.outcome import Change, Outcome


@pytest.fixture(scope="session")
def outcome_of():
    """A made-up comparison with a timing for each ratio."""

    def make(ratios, findings=(), name="op", **more):
        changes = []
        for rows, ratio in enumerate(ratios, 1):
            verdict = "same" if ratio == 1 else "slower" if ratio > 1 else "faster"
            key = (name, name, "float32", "cpu", f"rows={rows}", "default", "forward", "wall")
            changes.append(
                Change(*key, 10 * ratio, 10, verdict, ratio, ratio * 0.99, ratio * 1.01, [ratio], "")
            )
        values = {"base_name": name, "base_commit": "b" * 40, "head_commit": "a" * 40, "dirty": False}
        values |= {"hardware": "Made-up CPU", "threshold": 0.05, "command": f"opbench pr {name}", "notes": []}
        values |= {"complete": True, "unchecked": False, "head_only": []}
        return Outcome(**values | more, findings=list(findings), changes=changes)

    return make
