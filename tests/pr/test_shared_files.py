"""Code that the base takes from the working tree or from outside git is named, and excuses no failure."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from repositories import commit, git, start, write

from opbench.pr import sharing
from opbench.report.pr.outcome import NEW_FAILURE, OLD_FAILURE, Outcome

DOUBLE = """
import torch, opbench

def inputs(dtype, device):
    return (torch.randn(4, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return x * 2
"""  # with no dimension, so that few probes apply and nothing is shrunk
VERSION = """
from __future__ import annotations
__all__ = ["__version__", "version", "commit_id"]
version: str
__version__ = version = "0.1.dev3"
__commit_id__ = commit_id = "g0123abc"
"""
HEADER = "constexpr float FACTOR = {};\n"
CPP = """
kernel = opbench.jit.CppKernel(
    '#include "{header}"\\nvoid f(const float* x, float* y, long n) {{ while (n--) y[n] = x[n] * FACTOR; }}',
    "f", "const float* x, float* y, long n", flags=["-I", {folder}],
)

@double.register("mine")
def _(x):
    y = torch.empty(x.shape)
    kernel(x.contiguous(), y, x.numel())
    return y
"""
LAZY = "@double.register('mine')\ndef _(x):\n    from {} import FACTOR\n    return x * FACTOR\n"
LOADER = "def load():\n    {}\n    return kernel\ndouble.register_lazy('mine', load{})\n"
LIBRARY = "import ctypes\nFACTOR = ctypes.CDLL({!r}).factor()\ndouble.register('mine')(lambda x: x * FACTOR)"


def imports(module, first=""):
    return f"{first}\nfrom {module} import FACTOR\ndouble.register('mine')(lambda x: x * FACTOR)\n"


def start_with(project, ops, files):
    """A repository inside the project's folder, with a file for each op."""
    project.folder /= "repository"
    sources = {f"{name}.py": (DOUBLE + text).replace("double", name) for name, text in ops.items()}
    params = {"ops": list(sources), "backends": ["mine"], "device": "cpu", "budget": 0.02, "threads": 1}
    params |= {"backward": False, "profile": False, "probes": "quick"}
    start(project.folder, sources | files | {"params.yaml": json.dumps(params)})


def compared(project, *words, **env):
    code, output = project.run("pr", "--threshold", "900%", "--results", project.results, *words, **env)
    assert code in (0, 1), output
    return code, output, Outcome.load(project.results / "latest")


def ops_of(outcome, kind):
    return {finding.op for finding in outcome.of_kind(kind)}


@pytest.mark.parametrize("text", [VERSION, "CONVERSION = 3", "KERNEL_VERSION = 2", "committed_rows = 8"])
def test_a_setting_is_not_taken_for_the_packages_version(tmp_path, text):
    write(tmp_path, {"made.py": text})
    assert sharing._holds_only_a_version(tmp_path / "made.py") == (text == VERSION)


@pytest.mark.slow
def test_every_kind_of_shared_file_is_named_and_excuses_nothing(project):
    top, repository = project.folder, project.folder / "repository"
    installed = {"own.py": "FACTOR = 3", "own-1.dist-info/METADATA": "Name: own\nVersion: 1\n"}
    write(top / "site-packages", installed | {"own-1.dist-info/RECORD": "own.py,,\n"})
    write(top, {"elsewhere/linked.py": "FACTOR = 3", "elsewhere/trusted.py": "FACTOR = 3"})
    repository.mkdir()
    (repository / "link").symlink_to("../elsewhere")
    ops = {
        "generated": imports("made_factor"),
        "crashing": LAZY.format("made_crash"),
        "unparsable": "double.register_lazy('mine', lambda: __import__('made_syntax').kernel)",
        "unloadable": imports("made_error"),
        "raising": LOADER.format("from made_error import kernel", ", devices='cuda'"),
        "nameless": LOADER.format("from made_factor import kernel", ""),
        "uninstalled": LOADER.format("from made_vendor import kernel", ""),
        "unlinked": LOADER.format("from made_library import kernel", ""),
        "by_library": LIBRARY.format(str(repository / "made_library.so")),
        "by_flag": CPP.format(header="factor.h", folder=repr(str(repository / "include"))),
        "unbuilt": CPP.format(header="renamed.h", folder=repr(str(repository / "include"))),
        "by_link": imports("link.linked"),
        "as_copy": imports("own"),
        "lacking": LAZY.format("out.factor"),
        "versioned": "import _version\n" + imports("known"),
        "vouched": imports("link.trusted"),
    }
    files = {".gitignore": "made_*\n_version.py\nout/\n.venv/", "known.py": "FACTOR = 3"}
    files |= {"include/factor.h": HEADER.format(2), "pyproject.toml": "[project]\nname = 'own'"}
    start_with(project, ops, files | {"include/renamed.h": HEADER.format(2)})
    write(repository, {"include/renamed.h": "constexpr float OTHER = 2;"})
    made = {"made_factor.py": "FACTOR = 3", "made_crash.py": "import os\nos.abort()", "made_syntax.py": "def"}
    made |= {"made_error.py": "1 / 0", "made_unused.py": "", "_version.py": VERSION, ".venv/lib/a.so": ""}
    made["made_vendor.py"] = "from no_such_vendor import kernel"
    command = ["g++", "-shared", "-nostdlib", "-xc++", "-", "-o", repository / "made_library.so"]
    subprocess.run(command, input=b'extern "C" int factor() { return 3; }', check=True)
    write(repository, made | {"out/factor.py": "FACTOR = None", "include/factor.h": HEADER.format(3)})

    path = f"{project.env.get('PYTHONPATH', '')}:{top / 'site-packages'}"
    code, output, outcome = compared(project, "--unchanged", "link/trusted.py", PYTHONPATH=path)
    unexcused = {*ops, "unloadable.py"} - {"unloadable", "uninstalled", "versioned", "vouched"}
    assert (code, ops_of(outcome, NEW_FAILURE)) == (1, unexcused), output
    assert ops_of(outcome, OLD_FAILURE) == {"versioned", "vouched"}
    assert {op: (each.kind, *each.files) for each in outcome.shared for op in each.ops} == {
        "generated": ("ignored", "made_factor.py"),
        "crashing": ("ignored", "made_crash.py"),
        "unparsable": ("ignored", "made_syntax.py"),
        "unloadable.py": ("ignored", "made_error.py"),
        "raising": ("ignored", "made_error.py"),
        "nameless": ("ignored", "made_factor.py"),
        "uninstalled": ("ignored", "made_vendor.py"),
        "by_library": ("working_tree", "made_library.so"),
        "by_flag": ("working_tree", "include/factor.h"),
        "unbuilt": ("working_tree", "include/renamed.h"),
        "by_link": ("outside", "../elsewhere/linked.py"),
        "as_copy": ("installed", "own"),
        "versioned": ("version", "_version.py"),
        "vouched": ("unchanged", "../elsewhere/trusted.py"),
    }
    run = project.results / "latest"
    for text in (output, *((run / name).read_text() for name in ("summary.md", "report.html", "junit.xml"))):
        assert all(
            words in text for words in ("made_factor.py", "out/factor.py", "cannot show", "--unchanged")
        )
        assert "made_unused" not in text and "a.so" not in text
    assert int(ElementTree.parse(run / "junit.xml").getroot().get("failures")) == len(unexcused)


@pytest.mark.slow
def test_with_its_own_generated_files_links_and_submodules_the_base_shares_nothing(project):
    inner = project.folder / "inner"
    start(inner, {"pinned.py": "FACTOR = 2"})
    ops = {"generated": imports("made"), "known": imports("made", "import _version") + "FACTOR = 5"}
    ops |= {"by_submodule": imports("vendored.pinned"), "by_link": imports("link.sizes")}
    files = {".gitignore": "made.py\n_version.py", "src/package/sizes.py": "FACTOR = 2"}
    files["src/package/__init__.py"] = ""
    files["generate.py"] = "from package.sizes import FACTOR\nopen('made.py', 'w').write(f'{FACTOR=}')"
    start_with(project, ops, files)
    repository = project.folder
    (repository / "link").symlink_to(repository / "src/package")
    git(repository, "submodule", "add", inner, "vendored")
    commit(repository)
    changes = {
        "src/package/sizes.py": "FACTOR = 3",
        "made.py": "FACTOR = 3",
        "vendored/pinned.py": "FACTOR = 3",
    }
    write(repository, changes | {"_version.py": VERSION})
    commit(repository / "vendored")

    editable = f"{project.env.get('PYTHONPATH', '')}:{repository / 'src'}"
    code, output, outcome = compared(project, "--build", f"{sys.executable} generate.py", PYTHONPATH=editable)
    assert (code, ops_of(outcome, NEW_FAILURE)) == (1, {"generated", "by_submodule", "by_link"}), output
    assert ops_of(outcome, OLD_FAILURE) == {"known"}
    assert "3 new failures" in output and "shared by both sides" not in output
    assert "git submodule update" in output
