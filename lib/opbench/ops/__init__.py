"""The built-in ops: those that the modules `<folder>/*_op.py` define. docs/ops.md says how to add one."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING
from warnings import warn

from opbench.dispatch import OpsProxy
from opbench.dispatch.executors import registry

if TYPE_CHECKING:

    def __getattr__(name: str) -> OpsProxy: ...


def _discover() -> dict[str, OpsProxy]:
    found: dict[str, OpsProxy] = {}
    root = Path(__file__).parent
    paths = sorted(root.glob("*/[!._]*_op.py"))
    for init in root.glob("*/__init__.py"):
        if init.parent not in (root / "common", *(path.parent for path in paths)):
            warn(f"{init.parent} adds no op, since none of its files is named NAME_op.py", stacklevel=1)
    for path in paths:
        module = import_module(f"{__name__}.{path.parent.name}.{path.stem}")
        for op in vars(module).values():
            if isinstance(op, OpsProxy) and found.setdefault(op.name, op) is not op:
                raise ImportError(f"{found[op.name].__module__} and {module.__name__} both define {op.name}")
    return found


with registry.built_in():
    _found = _discover()
globals().update(_found)  # last, since importing a folder binds its name here too
__all__ = sorted(_found)
