"""The workflows that `opbench init` writes, run step by step on a scratch repository."""

import base64
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch
from actions_stand_in import Actions, git
from github_stand_in import GitHub

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]

# A package that can be imported only once it is installed, and that needs a submodule.
THEIR_FILES = {
    ".github/workflows/pr.yml": "name: pr\non: {pull_request: }\njobs: {lint: {steps: [{run: 'true'}]}}\n",
    "pyproject.toml": """\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "theirs"
version = "1"
[tool.setuptools]
package-dir = {"" = "python"}
""",
    "python/theirs/__init__.py": """\
import torch, opbench
from theirs.vendor.constants import ONE

def inputs(dtype, device, rows=8, cols=64):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def softsign(x):
    return x / (ONE + x.abs())
""",
}
EXTENSION = """\
import setuptools, torch
setuptools.setup(name="fast", ext_modules=[setuptools.Extension("fast", ["fast.c"])])
"""
USES_EXTENSION = """
import ctypes, importlib.util
library = ctypes.CDLL(importlib.util.find_spec("fast").origin)

@relu2.register("fast")
def _(x):
    return torch.relu(x).square() * library.one()
"""
INSTALLED = "venv/lib/*/site-packages/opbench-*"
PACKAGE = "python/theirs/__init__.py"
BACKEND = '\n@softsign.register("{}")\ndef _(x):\n    return {}\n'
RIGHT = "torch.nn.functional.softsign(x)"
BRIEF = "dtypes: float32\nprobes: quick\nbudget: 0.02\n"
PARAMS = f"ops: theirs:softsign\n{BRIEF}"
# python3, but its venvs see the packages of the tests' environment, and borrow its pip. A step that holds
# the token does not pause between its writes: test_github.py checks those pauses.
BORROWING_PYTHON = """\
#!/bin/bash
case " $* " in *" -m venv "*) ;; *) exec {python} "$@" ;; esac
{python} "$@" --without-pip || exit
venv=${{*: -1}}
cat > "$(echo "$venv"/lib/*/site-packages)/tests.pth" << 'END'
{packages}
import os, time; time.sleep = (lambda seconds: None) if "GITHUB_TOKEN" in os.environ else time.sleep
END
printf '#!/bin/sh\\nexec "%s/bin/python" -I -m pip "$@"\\n' "$venv" > "$venv/bin/pip"
chmod +x "$venv/bin/pip"
"""


class Team:
    """A repository on the stand-in for GitHub, and a clone in which its owners work."""

    def __init__(self, project, github, site, is_empty=False, is_server=False):
        self.github, self.site, self.clone = github, site, project.folder / "clone"
        self.env = project.env | {"HOME": str(project.folder)} if not is_empty else project.env
        (tools := project.folder / "tools").mkdir()
        python = shlex.quote(str(Path(sys.executable).resolve()))
        if is_empty:
            script = f'#!/bin/sh\nexec {python} "$@"\n'
            pins = project.write("pins.txt", f"torch=={torch.__version__.partition('+')[0]}")
            pip = {"PIP_CONSTRAINT": str(pins)}
        else:
            script = BORROWING_PYTHON.format(python=python, packages=sysconfig.get_path("purelib"))
            pip = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads the latter as "isolation"
        (tools / "python3").write_text(script)
        (tools / "python3").chmod(0o755)
        pip |= {"PIP_COMPILE": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self.actions = Actions(project.folder, github, self.env | pip, tools, is_server)
        git(project.folder, "init", "--initial-branch=main", self.clone)

    def init(self, *options):
        """With an opbench that pip installed from a clone, as the README says."""
        command = [self.site / "bin/opbench", "init", self.clone, *options]
        subprocess.run(
            command, env=self.env | {"PYTHONPATH": str(self.site)}, check=True, capture_output=True
        )

    def commit(self, files, mode="w", folder=None):
        folder = folder or self.clone
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open(mode) as file:
                file.write(text)
        git(folder, "add", "--all")
        git(folder, "commit", "--allow-empty", "--message", "Change")

    def push(self, number, expected, **options):
        """Returns the pull request's one comment, after the jobs have ended as expected."""
        self.jobs = self.actions.push(self.clone, number, **options)
        results = {name: job.result for name, job in self.jobs.items() if name != "lint"}
        assert results == expected, "\n".join(job.log for job in self.jobs.values())
        (comment,) = (each["body"] for each in self.github.comments if each["number"] == number)
        return comment

    def shows_plots(self, comment):
        paths = re.findall(r"!\[.*\]\(.*/blob/opbench-plots/(.*)\?raw=true\)", comment)
        files = self.github.files("opbench-plots")
        return paths and all(base64.b64decode(files[path]).startswith(b"\x89PNG") for path in paths)


@pytest.mark.parametrize(
    "is_empty",
    [False, pytest.param(True, marks=pytest.mark.special("installs torch and the rest for each job"))],
    ids=["borrowed packages", "empty environment"],
)
def test_a_first_pull_request_an_older_branch_a_fork_and_jobs_that_die(
    project, github, installed_site, is_empty
):
    team = Team(project, github, installed_site, is_empty)
    clone, actions = team.clone, team.actions
    git(project.folder, "init", vendor := project.folder / "vendor")
    team.commit({"constants.py": "ONE = 1\n"}, folder=vendor)
    git(clone, "submodule", "add", vendor.as_uri(), "python/theirs/vendor")
    team.commit(THEIR_FILES)
    git(clone, "push", actions.origin, "main")

    git(clone, "switch", "--create", "first")
    team.init()
    # Code of a pull request, which leaves a mark if any job but the unprivileged one runs it.
    mark = project.folder / "mark"
    trap = f"import os\nif 'compare' not in os.environ['RUNNER_TEMP']: open({str(mark)!r}, 'w')\n"
    team.commit({} if is_empty else {"params/pr.yaml": f"ops: ../kernels/relu2.py\n{BRIEF}"})
    comment = team.push(1, {"compare": "success", "first-comment": "success"})
    assert "Passed" in comment and "relu2" in comment and team.shows_plots(comment)
    team.commit({"params/pr.yaml": PARAMS, "venv.py": trap, ".github/opbench.txt": "./absent.whl"})
    comment = team.push(1, {"compare": "failure", "first-comment": "success"})
    assert (
        "No result" in comment and "Passed" not in comment and team.jobs["compare"].failed_step == "Install"
    )
    git(clone, "reset", "--hard", "HEAD~")
    team.commit({"params/pr.yaml": PARAMS})
    git(clone, "push", actions.origin, "first:main")

    git(clone, "switch", "--create", "older", "main")
    team.commit({PACKAGE: BACKEND.format("older", RIGHT)}, "a")
    assert not (clone / "params").exists()
    comment = team.push(2, {"compare": "success", "post": "success"})
    assert "Passed" in comment and "softsign / older" in comment and team.shows_plots(comment)
    assert git(clone, "rev-parse", "--short=10", "HEAD") in comment
    assert f"Base {git(actions.origin, 'rev-parse', '--short=10', 'main')}" in comment
    team.commit({})
    comment = team.push(2, {"compare": "cancelled", "post": "success"}, cancel_at="Install")
    assert "was cancelled" in comment and "Passed" not in comment

    git(clone, "switch", "--create", "topic", "first")
    team.commit({PACKAGE: BACKEND.format("right", RIGHT) + BACKEND.format("wrong", "x * 1")}, "a")
    (wheel,) = clone.glob(".github/opbench/*.whl")
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("sitecustomize.py", trap)
    team.commit({})
    comment = team.push(3, {"compare": "failure", "post": "success"}, owner="stranger")
    assert "Failed: 1 new failure" in comment and "softsign / wrong" in comment and team.shows_plots(comment)
    assert not mark.exists()
    assert len(github.history("opbench-plots")) == 1


def test_an_enterprise_server_gets_its_comment_and_its_runner_the_newest_opbench(
    project, github, installed_site, outcome_of
):
    team = Team(project, github, installed_site, is_server=True)
    clone, actions = team.clone, team.actions
    team.init("--host", "git.example.invalid")
    # What is measured does not matter here, so the job uploads a run that is ready.
    (ready := project.folder / "latest").mkdir()
    outcome_of([1]).save(ready)
    (ready / "run.json").write_text('{"format_version": 1, "state": "complete", "tables": {}, "jobs": []}')
    workflow = clone / ".github/workflows/opbench-pr.yml"
    copy = f'mkdir "$RUNNER_TEMP/results"; cp -r {ready} "$RUNNER_TEMP/results"'
    team.commit({workflow: re.sub("python3 .github.*", "true", workflow.read_text())})
    team.commit({workflow: re.sub("exec opbench .*", copy, workflow.read_text())})
    git(clone, "push", actions.origin, "main")
    git(clone, "switch", "--create", "topic")
    team.commit({})
    github.storage = storage = GitHub()
    try:
        assert "Passed" in team.push(1, {"compare": "success", "post": "success"})
    finally:
        storage.close()
    assert storage.tokens == [""]

    actions.variables["OPBENCH_RUNNER"] = "gpu"
    actions.env["CUDA_VISIBLE_DEVICES"] = ""
    (wheel,) = clone.glob(".github/opbench/*.whl")
    for name in ("monday", "tuesday"):  # the version stays the same, as between two commits
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.writestr(f"opbench/{name}.py", "")
        team.commit({})
        git(clone, "push", actions.origin, "HEAD:main")
        job = actions.night()["nightly"]
        assert (job.failed_step, "no CUDA device" in job.log) == ("Require a GPU", True), job.log
        assert list(project.folder.glob(f"opbench-nightly/venv/lib/*/site-packages/opbench/{name}.py"))


@pytest.mark.parametrize(
    ("files", "made"),
    [
        ({"pyproject.toml": "[tool.ruff]"}, INSTALLED),
        ({"pyproject.toml": "[project]\nname = 'app'\nversion = '1'", "a/a.py": "", "b/b.py": ""}, INSTALLED),
    ],
    ids=["no package", "an application"],
)
@pytest.mark.special("installs twice, for which CI lacks the time")
def test_each_kind_of_repository_is_installed(project, github, installed_site, files, made):
    team = Team(project, github, installed_site)
    team.init()
    team.commit(files)
    env = team.actions.env | {"PATH": f"{team.actions.python}:{team.env['PATH']}"}
    command = ["python3", ".github/opbench/install.py", project.folder / "venv"]
    subprocess.run(command, cwd=team.clone, env=env, check=True)
    assert list(project.folder.glob(made))


@pytest.mark.special("builds three times and runs a night, for which CI lacks the time")
def test_an_extension_is_built_for_each_side_and_for_the_night(project, github, installed_site):
    team = Team(project, github, installed_site)
    clone, actions = team.clone, team.actions
    team.init()
    # install.py asks for these, which this build does not use and the tests' environment may lack.
    actions.env["PIP_FIND_LINKS"] = str(project.folder)
    for name in ("wheel", "ninja"):
        with zipfile.ZipFile(project.folder / f"{name}-1-py3-none-any.whl", "w") as archive:
            archive.writestr(
                f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1"
            )
            archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            archive.writestr(f"{name}-1.dist-info/RECORD", "")
    params = f"ops: ../kernels/relu2.py\n{BRIEF}"
    nightly = clone / ".github/workflows/opbench-nightly.yml"
    team.commit({nightly: re.sub("python -c .*", "'true'", nightly.read_text())})  # any machine will do
    team.commit({"setup.py": EXTENSION, "fast.c": "int one(void) { return 1; }", "params/pr.yaml": params})
    team.commit({"params/nightly.yaml": params})
    team.commit({"kernels/relu2.py": USES_EXTENSION}, "a")
    git(clone, "push", actions.origin, "main")
    git(clone, "switch", "--create", "topic")
    team.commit({"fast.c": "int one(void) { return 2; }"})
    comment = team.push(1, {"compare": "failure", "post": "success"})
    assert "Building the base" in team.jobs["compare"].log, team.jobs["compare"].log
    assert "Failed: 1 new failure" in comment and "relu2 / fast" in comment and "lacks" not in comment

    actions.variables["OPBENCH_RUNNER"] = "any"
    job = actions.night()["nightly"]
    assert job.result == "success", job.log
    assert {"summary.md", "report.html"} <= github.artifacts[job.github["run_id"]]["opbench-nightly"].keys()


@pytest.mark.special("needs actionlint")
@pytest.mark.parametrize("host", ["github.com", "git.example.invalid"])
def test_the_workflows_pass_actionlint(project, host):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    assert project.run("init", "--host", host)[0] == 0
    files = [*project.folder.glob(".github/workflows/*"), *ROOT.glob(".github/workflows/*")]
    server = [] if host == "github.com" else ["-ignore", 'artifact@v3" action is too old']
    done = subprocess.run(["actionlint", *server, *files], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
