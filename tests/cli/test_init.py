"""What `opbench init` writes. test_github_workflows.py runs its workflows."""

import os
import runpy
import subprocess
import tomllib
import zipfile
from argparse import Namespace
from email import message_from_bytes

import nbformat
import pytest
import yaml
from packaging.requirements import Requirement

from opbench.cli import init
from opbench.errors import UsageError
from opbench.params import resolving

ADDRESS = "opbench @ git+https://example.invalid/opbench@abc"
OWN = "-r .github/opbench.txt"


def start(folder, requirement=None, host=None):
    return init.init(Namespace(folder=folder, requirement=requirement, host=host))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def workflows_in(folder):
    return {file.stem: yaml.safe_load(file.read_text()) for file in folder.glob(".github/workflows/*")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_it_writes_is_usable(tmp_path):
    start(tmp_path / "new folder", ADDRESS)
    folder = tmp_path / "new folder"
    for name in ("quick", "pr", "nightly"):
        assert list(resolving.load(folder / f"params/{name}.yaml").params["shapes"]) == ["relu2"]
    assert set(workflows_in(folder)) == {"opbench-pr", "opbench-comment", "opbench-nightly"}
    assert not list(folder.rglob("*.whl"))
    assert (folder / ".github/opbench.txt").read_text().endswith("opbench@abc\n")
    for file in folder.glob("notebooks/*"):
        nbformat.validate(notebook := nbformat.read(file, 4))
        (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
        exec(cell.source, {}, typed := {})
        assert typed == notebook.metadata.opbench.defaults  # a run starts from the latter
    assert "../params/quick.yaml" in (folder / "notebooks/benchmark.ipynb").read_text()


def test_it_never_overwrites(tmp_path, capsys):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/pr.yaml").write_text("mine")
    (tmp_path / ".gitignore").symlink_to(tmp_path / "absent")
    start(tmp_path, ADDRESS)
    assert "kept  params/pr.yaml" in capsys.readouterr().out
    assert ((tmp_path / "params/pr.yaml").read_text(), (tmp_path / "absent").exists()) == ("mine", False)
    (tmp_path / "kernels/relu2.py").write_text("edited")
    before = contents(tmp_path)
    start(tmp_path, ADDRESS)
    assert contents(tmp_path) == before
    with pytest.raises(UsageError, match="cannot write"):
        start(tmp_path / "params/pr.yaml", ADDRESS)


def test_a_copy_without_an_address_gives_the_workflows_itself(tmp_path):
    start(tmp_path)
    lines = (tmp_path / ".github/opbench.txt").read_text().splitlines()
    named = [line for line in lines if not line.startswith("#")]
    assert len(named) == 1
    assert "opbench/cli/init.py" in zipfile.ZipFile(tmp_path / named[0]).namelist()


def test_its_workflows_take_names_that_are_free(tmp_path):
    theirs = {"pr.yml": "name: pr", "opbench-pr.yml": "name: lint", "tests.yaml": "name: 'opbench-pr-2'"}
    write(tmp_path / ".github/workflows", theirs)
    start(tmp_path, ADDRESS)
    start(tmp_path, ADDRESS)
    found = workflows_in(tmp_path)
    assert sum("opbench pr params/pr.yaml" in str(workflow) for workflow in found.values()) == 1
    assert len(found) == 6 and found["opbench-pr"] == {"name": "lint"}
    on = found["opbench-comment"][True]  # YAML 1.1 reads `on` so
    assert on["workflow_run"]["workflows"] == [found["opbench-pr-3"]["name"]] == ["opbench-pr-3"]


def test_the_workflows_of_an_earlier_release_are_not_doubled(tmp_path, capsys):
    earlier = "run: pip install -r .github/opbench.txt && opbench pr params/pr.yaml"
    write(tmp_path / ".github", {"workflows/pr.yml": earlier, "opbench.txt": "# For example\n"})
    start(tmp_path)
    assert set(workflows_in(tmp_path)) == {"pr", "opbench-nightly"}
    line = capsys.readouterr().out.partition("add this line to .github/opbench.txt: ")[2].splitlines()[0]
    assert zipfile.is_zipfile(tmp_path / line)


@pytest.mark.parametrize(
    ("remote", "host", "is_server"),
    [
        ("git@github.com:team/kernels.git", None, False),
        ("https://acme.ghe.com/team/kernels", None, False),
        ("https://git.example.invalid/team/kernels", None, True),
        ("https://git.example.invalid/team/kernels", "github.com", False),
    ],
)
def test_an_enterprise_server_gets_actions_that_run_there(tmp_path, remote, host, is_server):
    for words in (["init"], ["remote", "add", "upstream", remote]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)
    start(tmp_path, ADDRESS, host)
    text = "".join(file.read_text() for file in tmp_path.glob(".github/workflows/*"))
    assert text.count("upload-artifact@v3" if is_server else "upload-artifact@v7") == 2
    assert ("ubuntu-latest" in text) != is_server


def test_it_says_what_would_stop_the_workflows(tmp_path, capsys):
    subprocess.run(["git", "init"], cwd=tmp_path, check=True, capture_output=True)
    write(tmp_path, {".gitignore": "*.whl", "pyproject.toml": "[project]\nname = 'flat'"})
    start(tmp_path)
    output = capsys.readouterr().out
    assert "git add --force .github/opbench/opbench-" in output and "setuptools cannot tell" in output
    start(tmp_path, "opbench")
    output = capsys.readouterr().out
    assert "not this project" in output and "names another opbench" in output


@pytest.mark.parametrize(
    ("files", "folder", "warning"),
    [
        ({"setup.py": "setup(ext_modules=[CUDAExtension('a', ['a.cu'])])"}, ".", "no nvcc"),
        ({"pyproject.toml": "[project]", "setup.cfg": "[flake8]"}, ".", "setuptools cannot tell"),
        ({".gitignore": "kernels/"}, ".", "git add --force kernels/relu2.py"),
        ({}, "benchmarks", "only at a repository's root"),
        ({"pyproject.toml": "[project]", "setup.py": "setup(packages=['a'])"}, ".", "tutorial.ipynb"),
    ],
)
def test_its_last_word_is_what_stands_in_the_way(tmp_path, capsys, files, folder, warning):
    subprocess.run(["git", "init"], cwd=tmp_path, check=True, capture_output=True)
    write(tmp_path, files)
    start(tmp_path / folder, ADDRESS)
    assert warning in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("setup", "requires", "tool", "expected"),
    [
        ("", "poetry-core", "[tool.poetry]\npackage-mode = false", []),
        ("", "hatchling", "[tool.uv]\npackage = false", []),
        ("", "hatchling", "", ["--editable ."]),
        ("", "torch", "", ["setuptools wheel ninja torch", OWN, "--no-build-isolation --editable ."]),
        ("setup(ext_modules=[])", "pybind11", "", ["setuptools wheel ninja pybind11", OWN, "--editable ."]),
    ],
)
def test_what_pip_is_asked_for_each_kind_of_package(tmp_path, monkeypatch, setup, requires, tool, expected):
    start(tmp_path, ADDRESS)
    write(tmp_path, {"setup.py": setup} if setup else {})
    monkeypatch.chdir(tmp_path)
    settings = tomllib.loads(f"[build-system]\nrequires = ['{requires}']\n{tool}")
    pip = ["sh", "-c", 'echo "$*" >> asked', "pip"]
    (asked := tmp_path / "asked").touch()
    runpy.run_path(".github/opbench/install.py")["install_package"](pip, settings)
    assert asked.read_text().splitlines() == expected


def test_a_package_that_cannot_be_built_ends_the_job_with_a_remedy(tmp_path, monkeypatch):
    start(tmp_path, ADDRESS)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="OPBENCH_RUNNER"):
        runpy.run_path(".github/opbench/install.py")["install_package"](["false"], {"build-system": {}})


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [False, True], ids=["checkout", "installed"])
def test_its_wheel_holds_what_pip_installs(tmp_path, installed_site, is_installed):
    if is_installed:
        env = os.environ | {"PYTHONPATH": str(installed_site)}
        subprocess.run([installed_site / "bin/opbench", "init", tmp_path], env=env, check=True)
    else:
        start(tmp_path)
    with zipfile.ZipFile(tmp_path / (tmp_path / ".github/opbench.txt").read_text().split()[-1]) as archive:
        packed = {name: archive.read(name) for name in archive.namelist()}
    installed = {
        str(path.relative_to(installed_site)): data for path, data in contents(installed_site).items()
    }

    def package(files):
        return {name for name in files if name.startswith("opbench/") and not name.endswith(".pyc")}

    def needs(files):
        (fields,) = (message_from_bytes(files[name]) for name in files if name.endswith("/METADATA"))
        return set(map(Requirement, fields.get_all("Requires-Dist"))), set(fields.get_all("Provides-Extra"))

    assert package(packed) == package(installed)
    assert needs(packed) == needs(installed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["explorer", "validation"])
def test_its_notebooks_run_on_its_op(project, name):
    start(project.folder)
    code, output = project.run(
        f"notebooks/{name}.ipynb", "out.ipynb", "--cwd", "notebooks", module="papermill"
    )
    assert code == 0, output
    cells = nbformat.read(project.folder / "out.ipynb", 4).cells
    texts = [each.data["text/plain"] for cell in cells for each in cell.get("outputs", []) if "data" in each]
    assert any(text.startswith("OK (") and "product" in text for text in texts)
