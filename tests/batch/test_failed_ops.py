"""An op whose file, factory or reference misbehaves costs the run that op alone, and one timeout."""

import json
import shutil

import pytest
from projects import DOUBLE

import opbench
from opbench.batch import driver
from opbench.changes.runs import diff_runs
from opbench.errors import UsageError
from opbench.report import diff
from opbench.store.journal import Journal

pytestmark = pytest.mark.slow

MINE = "double.register('mine')(lambda x: x + x)\n"
# Each has its fault on line 2.
UNLOADABLE = {
    "raises": ("import os\n1 / 0", "error", "ZeroDivisionError"),
    "syntax": ("import os\ndef (", "error", "SyntaxError"),
    "exits": ("import sys\nsys.exit(0)", "error", "SystemExit"),
    "asks": ("import os\ninput()", "error", "EOFError"),
    "segfaults": ("import ctypes\nctypes.string_at(0)", "crashed", "SIGSEGV"),
    "hangs": (
        "import ctypes; open('waits', 'a').write('import ')\nctypes.PyDLL(None).sleep(600)",
        "timeout",
        "`timeout`",
    ),
    "hoards": ("hoard = []\nwhile True: hoard.append(b'x' * 2**27)", "crashed", "out of memory"),
}
STUCK = """
import time, torch, opbench

def inputs(dtype, device, n=8):
    open("waits", "a").write("factory ")
    time.sleep(600)

stuck = opbench.op(inputs=inputs, name="stuck")(lambda x: x * 2)
stuck.register("mine")(lambda x: x + x)
"""
ONLY_IN_PLANNING = "import os; assert 'JPY_PARENT_PID' not in os.environ, 'in a job'\n"


@pytest.fixture(scope="module")
def night(module_project):
    project = module_project
    project.op(MINE)
    for name, (text, _, _) in UNLOADABLE.items():
        project.write(f"{name}.py", text)
    project.write("leaves.py", "import os; os._exit(0)")
    project.write("package.py", "import os\nimport not_installed")
    project.write("stuck.py", STUCK)
    project.write("late.py", ONLY_IN_PLANNING + (DOUBLE + MINE).replace("double", "late"))
    files = [f"{name}.py" for name in (*UNLOADABLE, "leaves", "kernels", "stuck", "late")]
    file = project.params(
        ops=[*files, "hangs.py:other", "package:thing"],
        timeout=6,
        backward=False,
        backends=["pytorch", "mine", "theirs"],
        shapes={"stuck": {"n": [1, 2]}, "unheard_of": {"n": 1}},
        profile={"backends": ["theirs", "mine"]},
    )
    code, output = project.run("run", file, "--results", project.results, OPBENCH_MEMORY_GIB="1")
    assert code == 1, output
    return output, opbench.load_run(project.results / "latest")


def test_the_sound_op_has_its_night(night):
    output, run = night
    assert run.complete, output
    for rows in (run.checks, run.timings):
        assert "ok" in set(rows.query("op == 'double' and backend == 'mine'")["status"])
    assert "could not be drawn" not in (run.path / "report.html").read_text()
    assert Journal(run.path, "report").outcome()["problem"] == ""


@pytest.mark.parametrize("op", UNLOADABLE)
def test_a_file_that_does_not_load_is_one_failure_with_its_line(night, op):
    output, run = night
    _, status, words = UNLOADABLE[op]
    (row,) = run.checks.query("op == @op").to_dict("records")
    assert (row["status"], row["cause"], row["line"]) == (status, "load_failure", f"{op}.py:2")
    for text in (output, *((run.path / name).read_text() for name in ("summary.md", "report.html"))):
        assert f"{op}: {status} on import" in text and f"{op}.py, line 2" in text and words.strip("`") in text


def test_so_is_a_module_a_hard_exit_and_a_file_that_loads_only_in_planning(night):
    failed = night[1].checks.query("cause == 'load_failure'").set_index("op")
    assert list(failed.loc[["thing", "late"], "line"]) == ["package.py:2", "late.py:1"]
    assert "exited with code 0" in failed.loc["leaves", "reason"]
    assert set(night[1].availability.query("op == 'late'")["cause"]) == {"load_failure"}


def test_each_hang_is_waited_for_once_and_not_in_silence(night, module_project):
    output, run = night
    assert (module_project.folder / "waits").read_text().split() == ["import", "factory"]
    assert "Still loading" in output
    headline = (run.path / "summary.md").read_text().partition("\n")[0]
    assert "the input factory of stuck hung" in headline and "mine" not in headline
    for rows in (run.timings, run.profiles):
        assert set(rows.query("op == 'stuck'")["cause"]) == {"after_failure"}


def test_a_resume_finishes_the_run_and_does_not_wait_again(night, module_project, monkeypatch, capsys):
    project = module_project
    folder = shutil.copytree(night[1].path, project.folder / "copy" / night[1].path.name)
    for job in ("benchmark-stuck", "validation-hangs", "benchmark-late"):
        for file in (folder / "jobs" / job).glob("[ro]*"):
            file.unlink()
    meta = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(meta | {"state": "incomplete"}))
    monkeypatch.setattr(driver, "_report_by_notebook", lambda *_: True)  # it takes longer than all the rest
    resumed = driver.resume(folder).run
    assert resumed.complete and not resumed.ok
    assert list(resumed.checks["status"]) == list(night[1].checks["status"])
    assert len((project.folder / "waits").read_text().split()) == 2
    assert "Only a new run tries the ops that failed as a whole again: " in capsys.readouterr().err
    project.write("raises.py", DOUBLE)
    with pytest.raises(UsageError, match=r"code has changed: .*raises\.py.* Only a new run tries .*raises"):
        driver.resume(folder)


def test_diff_gives_the_cause_and_line_for_the_ops_of_the_file(night, tmp_path):
    head = night[1]
    base = opbench.load_run(shutil.copytree(head.path, tmp_path / "base"))
    for name in ("checks", "timings"):  # a night on which raises.py held the op `triple`
        getattr(head, name).query("op == 'double'").assign(op="triple").to_parquet(
            base.path / f"{name}.parquet"
        )
    job = next(job for job in base.meta["jobs"] if job["op"] == "raises")
    base.meta["jobs"] = [job | {"op": "triple", "unloaded": False}]
    lines = diff.opening(diff_runs(base, head))
    for start in ("raises: newly failing", "triple / mine: vanished"):
        assert any(line.startswith(start) and "(raises.py, line 2): ZeroDiv" in line for line in lines), lines
    assert "raises" not in {change.op for change in diff_runs(head, base).changes}  # once it is mended
