"""Find the entry of `ops` by which a params file can load an op of this process."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from opbench.dispatch import OpsProxy
from opbench.targets.loading import builtin_ops


@dataclass(frozen=True)
class OpSource:
    name: str
    file: Path | None = None
    left_out: tuple[str, ...] = ()  # backends that loading it may not bring

    def seen_from(self, folder: Path) -> str:
        return self.name if self.file is None else f"{os.path.relpath(self.file, folder)}:{self.name}"


def source_of(proxy: OpsProxy) -> OpSource | None:
    """Where to load `proxy` from. None for an op that no file holds, such as one in a notebook."""
    if builtin_ops().get(proxy.name) is proxy:
        return _built_in(proxy)
    home = sys.modules.get(proxy.__module__)
    others = sorted(sys.modules.copy().items(), key=lambda item: item[0] == "__main__")
    for module in (home, *(module for _, module in others)):
        if type(module) is not ModuleType or not (file := _file_of(module)):
            continue
        if attribute := next((name for name, value in vars(module).copy().items() if value is proxy), None):
            if module.__package__ and module.__spec__:  # its relative imports need the package
                return OpSource(f"{module.__spec__.name}:{attribute}")
            return OpSource(proxy.name, file)
    return None


def _built_in(proxy: OpsProxy) -> OpSource:
    """The source of a built-in op: its name, or the file that has added backends to it."""
    files: dict[str, Path | None] = {}
    for name, backend in proxy.backends.items():
        code = backend.origins[0] if backend.origins else None
        home = getattr(getattr(code, "func", code), "__module__", None) or "opbench"
        if home.partition(".")[0] != "opbench":
            module = sys.modules.get(home)
            files[name] = None if module is None or module.__package__ else _file_of(module)
    file = next(filter(None, files.values()), None)
    return OpSource(
        proxy.name, file, tuple(name for name, own in files.items() if own is None or own != file)
    )


def _file_of(module: ModuleType) -> Path | None:
    file = Path(vars(module).get("__file__") or "")
    return file.resolve() if file.suffix == ".py" and file.is_file() else None
