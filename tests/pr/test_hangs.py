"""`opbench pr` where a reference or an import hangs."""

import pytest
from projects import DOUBLE
from repositories import commit, git

from opbench.report.pr.outcome import NEW_FAILURE, Outcome

WAIT = """import time
def wait(word):
    print(word, file=open({log!r}, "a"), flush=True)
    time.sleep(600)
"""
OP = """
{name} = opbench.op(inputs=inputs, name="{name}", dtypes=[torch.float32])(lambda x: {reference})
{name}.register("mine")(lambda x: x * {factor})
"""


@pytest.mark.slow
def test_each_hang_costs_one_timeout_and_one_at_the_base_excuses_no_backend(project):
    log = project.folder / "tmp/waits"
    wait = WAIT.format(log=str(log))
    head = wait + DOUBLE.partition("@opbench.op")[0]
    project.write(
        "kernels.py",
        head
        + OP.format(name="stuck", reference="x * 2", factor=2)
        + OP.format(name="freed", reference="wait('base')", factor=2),
    )
    project.write("other.py", DOUBLE)
    project.params(ops=["other.py", "kernels.py"], backward=False, threads=1, timeout=4)
    project.write(".gitignore", "results/\ntmp/\n")
    git(project.folder, "init", "--initial-branch=main")
    commit(project.folder)
    project.write(
        "kernels.py",
        head
        + OP.format(name="stuck", reference="wait('reference')", factor=2)
        + OP.format(name="freed", reference="x * 2", factor=3),
    )
    project.write("other.py", wait + "wait('import')")
    code, output = project.run("pr")
    assert code == 1, output
    assert sorted(log.read_text().split()) == ["base", "import", "reference"]
    failures = {
        each.subject: each.reason for each in Outcome.load(project.results / "latest").of_kind(NEW_FAILURE)
    }
    assert set(failures) == {"double", "stuck / pytorch", "freed / mine"}, output
    assert "the reference hung (kernels.py, line 4)" in failures["stuck / pytorch"]
    assert "(other.py, line 4): no answer within 4 s" in failures["double"]
