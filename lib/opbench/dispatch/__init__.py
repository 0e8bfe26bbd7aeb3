"""Picks a backend for each call of an op. Needs torch alone.

Start with `proxy.py` and `choice.py`. They use `executors/`, `tuning/` and `torch_library/`, which know an op
only as `interface.Op`.
"""

from opbench.dispatch import own_operator  # noqa: F401 - completes `Executor.operator`
from opbench.dispatch.backend import REFERENCE, Backend, Declined
from opbench.dispatch.decorator import op
from opbench.dispatch.devices import default_device
from opbench.dispatch.fallback import FallbackWarning, is_strict_mode, set_strict_mode
from opbench.dispatch.proxy import OpsProxy
from opbench.dispatch.replacing import replacing
from opbench.dispatch.spec import OpSpec
from opbench.dispatch.tuning import TuningWarning, load_tuning

__all__ = [
    "REFERENCE",
    "Backend",
    "Declined",
    "FallbackWarning",
    "OpSpec",
    "OpsProxy",
    "TuningWarning",
    "default_device",
    "is_strict_mode",
    "load_tuning",
    "op",
    "replacing",
    "set_strict_mode",
]
