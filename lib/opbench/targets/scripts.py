"""A module for a user's file to run in."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType


def module_for(path: Path) -> ModuleType:
    module = ModuleType(f"opbench_target_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # as for a script: the file may import its neighbours
    return module
