"""Where a `torch.nn.Module` keeps its weights. Going through its attributes would be slow enough to time."""

import re
from typing import Any

from torch import nn

from opbench._compat import attribute

_FEATURE = "checking a module"
_IN_STORE = re.compile(r"\._(?:parameters|buffers|modules)\['([^']*)'\]")


def parameters_of(module: nn.Module) -> Any:
    return attribute(module, "torch.nn.Module._parameters", _FEATURE)


def buffers_of(module: nn.Module) -> Any:
    return attribute(module, "torch.nn.Module._buffers", _FEATURE)


def without_stores(path: str) -> str:
    """`layer.weight`, for the path through the dict that holds it."""
    return _IN_STORE.sub(r".\1", path)
