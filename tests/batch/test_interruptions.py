"""Signals and a full disk lose no finished row, leave no process, and can be resumed."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import nbformat
import pytest

import opbench
from opbench.batch import driver
from opbench.errors import UsageError
from opbench.jit import host_compiler

# It stalls at the shape named in the file `stall`, so that a signal arrives at a known point.
BACKENDS = """
import ctypes, pathlib, time
import helper

HERE = pathlib.Path(__file__).parent

@double.register("mine")
def _(x):
    stall = HERE / "stall"
    if stall.exists() and stall.read_text() == str(tuple(x.shape)):
        (HERE / "stalled").touch()
        while stall.exists():
            ctypes.PyDLL(None).sleep(1)
    return helper.twice(x)
"""


def set_up(project):
    project.op(BACKENDS)
    project.write("helper.py", "def twice(x):\n    return x + x\n")
    return project.params(
        backward=False,
        check_shapes={"double": {"rows": 41, "cols": 43}},
        shapes={"double": {"rows": [51, 52, 53], "cols": 47}},
    )


def start_until_stalled(project, shape, *arguments):
    (project.folder / "stalled").unlink(missing_ok=True)
    project.write("stall", str(shape))
    process = project.start("run", *arguments)
    project.wait_for(lambda: (project.folder / "stalled").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()[0]
    return process


def stop(project, process, number):
    os.killpg(process.pid, number)  # as a terminal does
    output = process.communicate(timeout=120)[0]
    project.wait_for(lambda: not project.survivors(), 10)
    assert "Traceback" not in output
    run = opbench.load_run(project.runs()[-1])
    assert run.meta["state"] == "incomplete"
    assert "Incomplete" in (run.path / "report.html").read_text()
    return run


def journal_lines(folder):
    return [line for path in folder.glob("jobs/*/rows-*.jsonl") for line in path.read_text().splitlines()]


@contextlib.contextmanager
def edited(path, change):
    before = path.read_text()
    path.write_text(change(before))
    yield
    path.write_text(before)


@pytest.mark.slow
def test_a_run_survives_sigkill_sigterm_and_ctrl_c(project):
    file = set_up(project)
    process = start_until_stalled(project, (41, 43), file)
    (folder,) = project.runs()
    project.wait_for(lambda: "mine" in set(opbench.load_run(folder).checks["backend"]))
    with pytest.raises(UsageError, match="still running"):
        driver.resume(folder)
    killed = stop(project, process, signal.SIGKILL)
    assert set(killed.checks["status"]) <= {"ok", "skipped"}
    assert len(killed.missing) > 0
    assert not (project.results / "latest").exists()

    process = start_until_stalled(project, (52, 47), "--resume", project.results)
    project.wait_for(lambda: len(opbench.load_run(folder).timings) == 2)
    terminated = stop(project, process, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert list(terminated.missing["table"]) == ["timings"] * 4
    notebook = nbformat.read(folder / "notebooks/benchmark-double.ipynb", 4)
    assert "did not run to its end" in notebook.cells[0].source
    assert notebook.cells[-1].metadata.papermill.status == "pending"
    first_timings = list(terminated.timings["median_us"])

    refuses_changes(project, folder)

    process = start_until_stalled(project, (53, 47), "--resume", project.results / "latest")
    project.wait_for(lambda: len(opbench.load_run(folder).timings) == 4)
    stop(project, process, signal.SIGINT)
    assert process.returncode == 128 + signal.SIGINT

    finished_before = set(journal_lines(folder))
    (project.folder / "stall").unlink()
    file.unlink()  # run.json holds the params
    code, output = project.run("run", "--resume", folder)
    run = opbench.load_run(folder)
    assert (code, run.meta["state"], run.meta["notes"]) == (0, "complete", []), output
    assert finished_before < set(journal_lines(folder))
    assert len(journal_lines(folder)) == sum(job["planned"] for job in run.meta["jobs"])  # none made twice
    assert list(run.timings["median_us"][:2]) == first_timings
    assert list(run.timings["status"]) == ["ok"] * 6


def refuses_changes(project, folder):
    def other(section, name):
        def change(text):
            meta = json.loads(text)
            meta[section][name] = "another"
            return json.dumps(meta)

        return change

    for path, change, words in [
        (project.folder / "kernels.py", lambda text: text + "#", r"code has changed: .*kernels\.py"),
        (project.folder / "helper.py", lambda text: text + "#", r"code has changed: .*helper\.py"),
        (
            project.folder / "params.yaml",
            lambda text: text.replace("0.02", "1"),
            "params have changed: budget",
        ),
        (folder / "run.json", other("code", "opbench"), "code has changed: opbench"),
        (folder / "run.json", other("hardware", "cpu"), "hardware has changed: cpu was another"),
        (folder / "run.json", other("versions", "torch"), "versions have changed: torch"),
    ]:
        with edited(path, change), pytest.raises(UsageError, match=words):
            driver.resume(folder)


@pytest.fixture
def simulated_disk(project):
    """A function that fills the results folder, as the run's processes see it through the C library."""
    library = project.folder / "full_disk.so"
    source = Path(__file__).with_name("full_disk.cpp")
    subprocess.run(
        [*host_compiler.find_compiler(), "-shared", "-fPIC", source, "-ldl", "-o", library], check=True
    )
    project.env |= {"LD_PRELOAD": str(library), "FULL_DISK": str(project.results.resolve())}
    return (project.results / "ballast").touch


@pytest.fixture
def mounted_disk(project):
    """A function that fills the results folder, which is a small file system."""
    project.results.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", project.results]).returncode:
        pytest.skip("mounting a small disk needs root")

    def fill():
        with pytest.raises(OSError, match="No space"):
            (project.results / "ballast").write_bytes(b"x" * 2**25)

    yield fill
    project.end()
    subprocess.run(["umount", "--lazy", project.results], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "disk",
    ["simulated_disk", pytest.param("mounted_disk", marks=pytest.mark.special("root, to mount a disk"))],
)
def test_a_run_survives_a_full_disk(project, request, disk):
    fill = request.getfixturevalue(disk)
    process = start_until_stalled(project, (52, 47), set_up(project))
    (folder,) = project.runs()
    project.wait_for(lambda: len(opbench.load_run(folder).timings) == 2)
    before = opbench.load_run(folder)
    rows_before = len(before.checks), list(before.timings["median_us"])
    fill()
    (project.folder / "stall").unlink()
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 1
    assert "No space left" in output
    assert "--resume" in output
    assert "Traceback" not in output
    project.wait_for(lambda: not project.survivors(), 10)
    assert opbench.load_run(folder).meta["state"] == "incomplete"

    (project.results / "ballast").unlink()
    code, output = project.run("run", "--resume", folder)
    run = opbench.load_run(project.results / "latest")
    assert (code, run.meta["state"]) == (0, "complete"), output
    assert (len(run.checks), list(run.timings["median_us"][:2])) == rows_before
    assert list(run.timings["status"]) == ["ok"] * 6
