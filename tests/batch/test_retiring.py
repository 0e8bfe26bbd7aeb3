"""A tuning entry goes by what its backends really loaded, wherever the checkout lies now."""

import contextlib
import json
import linecache
import shutil
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from projects import DOUBLE

import opbench
from opbench.batch import tune
from opbench.dispatch import tuning
from opbench.dispatch.devices import device_name
from opbench.dispatch.tuning.table import read_entries
from opbench.targets.loading import load_source

FORMATS = Path(__file__).parents[1] / "store/formats"
KERNELS = """
import functools, importlib, importlib.util, sys, torch, opbench
from pathlib import Path
from opbench.jit import CppKernel

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "far"))
from r_top import TWO

COPY = CppKernel(HERE / "csrc/copy.cpp", "copy", "float* x", flags=["-isystem", str(HERE / "headers")])

def inputs(dtype, device, rows=2, cols=8):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return x * TWO

def never_called():
    import r_unrelated

@functools.cache
def settings():
    spec = importlib.util.spec_from_file_location("settings", HERE / "by/its/path.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))

def load(name):
    sys.path.insert(0, str(HERE / "lazy"))
    return importlib.import_module("r_space." + name).run

# The first backend loads all that it shares with the third, which then finds it loaded.
@double.register("first", automatic=False)
def first(x):
    import r_shared, r_vendor, r_first, r_other_vendor
    settings(), COPY(torch.ones(1))
    return x + x

double.register_lazy("second", functools.partial(load, "second"), automatic=False)

@double.register("third", automatic=False)
def third(x):
    import r_shared, r_vendor
    settings(), COPY(torch.ones(1))
    return x + x

double.register_lazy("usual", functools.partial(load, "usual"))
"""
RUN = "def run(x):\n    return x + x\n"
USED = {
    "kernels.py": KERNELS,
    "far/r_top.py": "from r_constants import TWO",
    "far/r_constants.py": "TWO = 2",
    "far/r_shared.py": "from pathlib import Path\n(Path(__file__).parent / ('text' + '.cu')).read_text()",
    "far/text.cu": "",
    "by/its/path.py": "",
    "lazy/r_space/usual.py": f"from . import helper\n{RUN}",
    "lazy/r_space/helper.py": "",
    "csrc/copy.cpp": "#include <mine.tpp>\nvoid copy(float* x) {}",
    "headers/mine.tpp": "",
}
UNUSED = {"r_unrelated.py": "", "far/r_first.py": "", "lazy/r_space/second.py": RUN, "headers/other.h": ""}
VENDORS = {"r_vendor": "import r_beneath, filelock", "r_beneath": "", "r_other_vendor": ""}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def install(site, **versions):
    """As pip would leave them, under names that differ from those of their modules."""
    for module, text in VENDORS.items():
        version = versions.get(module, "1.0")
        info = f"{module}_kernels-{version}.dist-info"
        described = {f"{info}/METADATA": f"Name: {module}_kernels\nVersion: {version}\n"}
        write(
            site, described | {f"{module}/__init__.py": text, f"{info}/RECORD": f"{module}/__init__.py,,\n"}
        )


@contextlib.contextmanager
def loaded(folder):
    """The op of a checkout, as a new process in its environment would have it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "venv/site-packages")
        try:
            yield load_source(str(folder / "kernels.py"))[0]
        finally:
            opbench.load_tuning(None)
            for name in [name for name in sys.modules if name.startswith("r_")]:
                del sys.modules[name]


def write_table(op, winner, path):
    timings = opbench.bench(op, device="cpu", budget=0.001, threads=1).frame
    assert set(timings["status"]) == {"ok"}, list(timings["reason"])
    samples = [[1.0 if name == winner else 2.0] * 8 for name in timings["backend"]]
    timings = timings.assign(samples_us=samples, disturbed=False, suspect=False, flags="")
    tune.from_rows(timings.assign(mode="native", probe="base"), timings).write(path)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """A checkout, with a table in which `third` beats `usual`."""
    folder = tmp_path_factory.mktemp("timed")
    write(folder, USED | UNUSED)
    install(folder / "venv/site-packages")
    with loaded(folder) as op:
        write_table(op, "third", folder / "tuning.json")
    return folder


@pytest.fixture
def moved(timed, tmp_path):
    return Path(shutil.copytree(timed, tmp_path / "moved", ignore=shutil.ignore_patterns("__pycache__")))


def why_retired(op, table):
    """The warning, or "" if the entry applies."""
    opbench.load_tuning(table)
    with warnings.catch_warnings(record=True, action="always") as caught:
        entry = tuning.entry_for(op, (torch.ones(2, 8),), {})
    assert len(caught) == (entry is None)
    return "" if entry else str(caught[0].message)


def verdict(folder):
    with loaded(folder) as op:
        return why_retired(op, folder / "tuning.json")


@pytest.mark.parametrize("name", USED)
def test_an_edit_to_a_loaded_file_retires_the_entry(moved, name):
    write(moved, {name: USED[name] + "\n"})
    assert f"{moved / name} has changed" in verdict(moved)


def test_so_does_deleting_one(moved):
    (moved / "lazy/r_space/helper.py").unlink()
    assert "helper.py is gone" in verdict(moved)


@pytest.mark.parametrize(
    ("module", "version"), [("r_vendor", "1.1"), ("r_vendor", "0.9"), ("r_beneath", "2")]
)
def test_another_version_of_an_imported_package_retires_it(moved, module, version):
    shutil.rmtree(moved / "venv")
    install(moved / "venv/site-packages", **{module: version})
    assert f"{module}_kernels was 1.0, is {version}" in verdict(moved)


def test_nothing_else_retires_it_and_judging_loads_nothing(moved):
    write(moved, dict.fromkeys(UNUSED, "# edited"))
    shutil.rmtree(moved / "venv")
    install(moved / "venv/site-packages", r_other_vendor="2")
    with loaded(moved) as op:
        before = set(sys.modules)
        assert why_retired(op, moved / "tuning.json") == ""
        assert not [name for name in set(sys.modules) - before if name.startswith("r_")]
        assert not op.backends["usual"].kernel and not op._pytorch_fallback.__globals__["COPY"]._loaded


def test_no_file_of_this_machine_counts(timed):
    (entry,) = read_entries(timed / "tuning.json")
    files = [Path(source.name) for own in entry.sources.values() for source in own if source.kind == "file"]
    assert [file.name for file in files if not file.is_relative_to(timed)] == ["abi.h"]


def test_a_package_that_runs_no_kernel_does_not_count(timed):
    (entry,) = read_entries(timed / "tuning.json")
    packages = {source.name for source in entry.sources["third"] if source.kind == "package"}
    assert packages == {"torch", "r_vendor_kernels", "r_beneath_kernels"}


def test_a_table_does_not_name_the_home_folder(timed, moved, monkeypatch):
    (entry,) = read_entries(timed / "tuning.json")
    monkeypatch.setenv("HOME", str(timed))
    tune.Tuned(buckets={("any",): entry}).write(table := moved / "tuning.json")
    assert str(timed) not in table.read_text() and read_entries(table) == [entry]
    monkeypatch.setenv("HOME", str(moved / "another"))
    assert verdict(moved) == ""
    write(moved, {"far/r_constants.py": "TWO = 2.0"})
    assert "r_constants.py has changed" in verdict(moved)


def test_a_notebooks_entry_goes_by_the_cells_of_its_functions(tmp_path, monkeypatch):
    namespace = {"__name__": "__main__"}

    def run_cell(text):
        name = str(tmp_path / f"cell-{len(linecache.cache)}-{len(text)}.py")
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), namespace)

    run_cell(DOUBLE)
    run_cell("def twice(x):\n    return x + x\n")
    run_cell("double.register('mine', automatic=False)(lambda x: twice(x))")
    write_table(op := namespace["double"], "mine", table := tmp_path / "tuning.json")
    try:
        run_cell("def twice(x):\n    return x + x\n")
        assert why_retired(op, table) == ""
        run_cell("def twice(x):\n    return 2 * x\n")
        assert "the cell that defines twice has changed" in why_retired(op, table)
    finally:
        opbench.load_tuning(None)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_table_applies_until_its_code_changes(tmp_path, version):
    folder = Path(shutil.copytree(FORMATS / "tuned", tmp_path / "tuned"))
    table = json.loads((folder / f"tuning-{version}.json").read_text())
    table["entries"][0]["hardware"] = device_name("cpu")
    for source in (each for own in table.get("sources", {}).values() for each in own):
        source["version"] = str(torch.__version__) if source["name"] == "torch" else source["version"]
    (folder / "tuning.json").write_text(json.dumps(table))
    assert verdict(folder) == ""
    tune.Tuned(buckets={("any",): read_entries(folder / "tuning.json")[0]}).write(folder / "tuning.json")
    assert verdict(folder) == ""
    write(folder, {"r_helper.py": "TWO = 2.0"})
    assert "has changed" in verdict(folder)
