"""What a run records of its code, and what a resume then refuses."""

import contextlib
import os
import signal
import subprocess

import pytest

import opbench
from opbench.batch import provenance, resuming
from opbench.errors import UsageError

BACKENDS = """
import ctypes, importlib, pathlib, sys, time
from torch.utils import cpp_extension

HERE = pathlib.Path(__file__).parent
sys.path[:0] = [str(HERE / "far"), str(HERE / "vendored")]
import at_the_top

def never_called():
    import unrelated

def load():
    build = str(HERE / "build")
    cpp_extension.load("two", [str(HERE / "csrc/two.cpp")], build_directory=build, is_python_module=False)
    return kernel

def kernel(x):
    import fast_vendor
    importlib.import_module("in_" + "a_worker")
    if x.shape[0] == 42:
        import just_before_the_kill
        (HERE / "stalled").touch()
        while (HERE / "stall").exists():
            time.sleep(0.05)
    return x + x

double.register_lazy("mine", load)
"""
# One edit stays. The other is undone, but only after it was loaded.
EDITS = """
import os, sys, of_notebook
os.system("echo >> of_notebook.py; echo >> far/in_a_worker.py")
sys.path.insert(0, "far")
import in_a_worker
os.system("echo > far/in_a_worker.py")
"""
LOADED = [
    "far/at_the_top.py",
    "far/in_a_worker.py",
    "far/just_before_the_kill.py",
    "csrc/two.cpp",
    "csrc/two.h",
]
METADATA = "vendored/fast_kernels-1.0.dist-info/METADATA"


@contextlib.contextmanager
def edited(path, old="\n", new="\n\n"):
    before = path.read_text()
    path.write_text(before.replace(old, new))
    yield
    path.write_text(before)


@pytest.mark.slow
def test_a_resume_goes_by_what_a_killed_run_had_loaded(project, subtests):
    files = dict.fromkeys(
        [*LOADED, "unrelated.py", "vendored/fast_vendor.py", "of_notebook.py", "stall"], "\n"
    )
    files["csrc/two.cpp"] = "#define HEADER(name) #name\n#include HEADER(two.h)\n"
    files[METADATA] = "Name: fast-kernels\nVersion: 1.0\n"
    files[METADATA.replace("METADATA", "RECORD")] = "fast_vendor.py,,\n"
    for name, text in (files | {"build/.keep": ""}).items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        project.write(name, text)
    project.op(BACKENDS)
    params = project.params(
        backward=False,
        probes="quick",
        check_shapes={"double": {"rows": 41}},
        shapes={"double": {"rows": 42}},
        notebooks=[project.notebook("mine.ipynb", EDITS)],
    )
    process = project.start("run", params)
    project.wait_for(lambda: (project.folder / "stalled").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()[0]
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    project.wait_for(lambda: not project.survivors(), 30)
    (folder,) = project.runs()

    run = opbench.load_run(folder)
    for name in LOADED:
        with (
            subtests.test(name),
            edited(project.folder / name),
            pytest.raises(UsageError, match=f"{name}. Undo"),
        ):
            resuming.unchanged_config(run, None)
    downgraded = edited(project.folder / METADATA, "1.0", "0.9")
    with downgraded, pytest.raises(UsageError, match=r"fast-kernels was 1\.0, is 0\.9"):
        resuming.unchanged_config(run, None)

    (project.folder / "stall").unlink()
    project.write("unrelated.py", "# edited")
    code, output = project.run("run", "--resume", folder)
    assert code == 0, output
    (note,) = opbench.load_run(folder).meta["notes"]
    assert "may mix versions" in note and "in_a_worker.py" in note and "of_notebook.py" in note


def test_commit(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    git("init", "--initial-branch=work")
    assert provenance.commit(tmp_path)["commit"] is None
    (tmp_path / "file").write_text("one")
    git("add", "file")
    git("commit", "-m", "one")
    assert provenance.commit(tmp_path) == {
        "commit": git("rev-parse", "HEAD"),
        "branch": "work",
        "dirty": False,
    }
    (tmp_path / "file").write_text("two")
    assert provenance.commit(tmp_path)["dirty"]
