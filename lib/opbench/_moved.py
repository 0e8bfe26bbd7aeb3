"""Keep the old module names importable that users' copies of the notebooks (`opbench init`) use."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "opbench.harness.cases": "opbench.targets.cases",
    "opbench.harness.machine": "opbench.machine.host",
    "opbench.report.news": "opbench.report.recent_changes",
    "opbench.suite.driver": "opbench.batch.driver",
    "opbench.suite.explorer": "opbench.workbench.explorer",
    "opbench.suite.history_notebook": "opbench.workbench.history_notebook",
    "opbench.suite.model_notebook": "opbench.workbench.model_notebook",
    "opbench.suite.notebook": "opbench.workbench.notebook",
    "opbench.suite.quantisation_notebook": "opbench.workbench.quantisation_notebook",
    "opbench.suite.tune": "opbench.batch.tune",
}
_PACKAGES = ("opbench.harness", "opbench.suite")


class MovedModules:
    """A finder and loader that gives the new module for an old name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in MOVED or name in _PACKAGES:
            return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
