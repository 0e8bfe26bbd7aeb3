"""Run a function once a module has been imported, without importing it. Standard library only."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` now if the module is loaded, or else right after its import. Returns how to cancel."""
    watcher = _Watcher(name, action)
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _Watcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action = name, action

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.cancel()
                self.action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
