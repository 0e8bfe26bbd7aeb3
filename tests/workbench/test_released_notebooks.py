"""`opbench init` copies the notebooks into users' repositories, so what released ones use must stay."""

import importlib
import typing
from types import SimpleNamespace

import pytest

# Each module of opbench that the notebooks of release a90388d import, and the names that they take from it.
MODULES = {
    "opbench": "FusionExecutor bench bisect capture check compare executors jit load_tuning op ops replacing "
    "swap vendor_status",
    "opbench.executors": "Descriptor Executor always defaults deregister register use",
    "opbench.harness.cases": "resolve_device",
    "opbench.harness.machine": "hardware versions",
    "opbench.jit": "CppKernel CudaKernel emulate",
    "opbench.models.programs": "generate load_model tokenize twin",
    "opbench.plots.checks": "margins matrix",
    "opbench.plots.quantisation": "errors_and_speed",
    "opbench.plots.savings": "one_pass",
    "opbench.plots.timings": "distribution latency roofline speedup",
    "opbench.report": "write_report",
    "opbench.report.findings": "counts fastest in_words overview skips",
    "opbench.report.news": "of_run",
    "opbench.report.savings": "of_run",
    "opbench.store.ranking": "failures ranked",
    "opbench.suite.driver": "start",
    "opbench.suite.explorer": "Explorer",
    "opbench.suite.history_notebook": "open_history",
    "opbench.suite.model_notebook": "Settings gains",
    "opbench.suite.notebook": "Study open_run parameters",
    "opbench.suite.quantisation_notebook": "Study require_right skips table",
    "opbench.suite.tune": "from_rows",
    "opbench.validation": "CheckReport",
}
# What they read from objects that the manual does not describe, by the notebooks' own variable.
OBJECTS = {
    "study": "checks_behind plan plot run with_whole_paths",
    "quantisation_study": "errors with_speed",
    "explorer": "show",
    "given": "backends budget device dtype folder model_name new_tokens prompt seconds",
    "view": "most_cases past",
    "past": "case_figures creep drift errors_figure events history in_words times_figure",
    "history": "errors times",
    "series": "keys",
    "run": "checks missing ok path timings",
    "found": "in_words verdict",
    "saved": "by_op for_reading headline",
    "tuned": "entries frame judged write",
}


def absent(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


@pytest.mark.parametrize("module", MODULES)
def test_their_imports_resolve(module):
    package, _, name = module.rpartition(".")
    imported = importlib.import_module(module)
    assert absent(imported, MODULES[module]) == []
    assert not package or getattr(__import__(package, fromlist=[name]), name) is imported


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    from opbench.suite import history_notebook, model_notebook, notebook, quantisation_notebook, tune
    from opbench.suite.explorer import Explorer

    from opbench.report import news, savings
    from opbench.workbench import simulation

    results = tmp_path_factory.mktemp("results")
    call = {"count": 1, "dtype": "float32", "shape": {"rows": 1, "cols": 2048}, "variant": {}}
    calls = {"rmsnorm": [call | {"direction": "forward", "arguments": {}}]}
    folder = simulation.write_night(results, 0, *simulation.small_frames(), params={"calls": calls})
    run = notebook.open_run({"run_folder": folder})
    view = history_notebook.open_history({"results": results, "threshold": "5%"})
    settings = {"model_name": "a", "prompt": "b", "new_tokens": 1, "dtype": "float32", "device": "cpu"}
    settings |= {"backends": "pytorch", "budget": 1, "seconds": 1, "folder": results}
    return SimpleNamespace(
        study=notebook.Study("checks", {"params": "quick"}),
        quantisation_study=quantisation_notebook.Study,
        explorer=Explorer,
        given=model_notebook.Settings.of(settings),
        view=view,
        past=view.past,
        history=view.past.history,
        series=view.past.history.times,
        run=run,
        found=news.of_run(run),
        saved=savings.of_run(run),
        tuned=tune.from_rows(run.checks, run.timings),
    )


@pytest.mark.parametrize("variable", OBJECTS)
def test_the_attributes_that_they_read_exist(objects, variable):
    assert absent(getattr(objects, variable), OBJECTS[variable]) == []


def test_starting_a_run_returns_an_object_that_holds_it():
    from opbench.suite import driver

    assert "run" in typing.get_type_hints(typing.get_type_hints(driver.start)["return"])
