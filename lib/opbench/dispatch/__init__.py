"""The proxy that picks a backend for each call. Needs torch alone."""

from opbench.dispatch.backend import Backend, Declined
from opbench.dispatch.decorator import op
from opbench.dispatch.devices import default_device
from opbench.dispatch.fallback import FallbackWarning, is_strict_mode, set_strict_mode
from opbench.dispatch.proxy import REFERENCE, OpsProxy
from opbench.dispatch.spec import OpSpec

__all__ = [
    "REFERENCE",
    "Backend",
    "Declined",
    "FallbackWarning",
    "OpSpec",
    "OpsProxy",
    "default_device",
    "is_strict_mode",
    "op",
    "set_strict_mode",
]
