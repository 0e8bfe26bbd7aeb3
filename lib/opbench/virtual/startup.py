"""Give the Python processes of another command the virtual GPU, through their environment."""

import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opbench.import_hooks import after_import

VARIABLE = "OPBENCH_VIRTUAL"
ON_DEMAND = "on-demand"
_SITE = Path(__file__).parent / "site"
_NOTICE = "There is no GPU, so this uses opbench's virtual GPU: kernels are emulated, and times mean nothing."


def environment(base: Mapping[str, str], library: Path | None) -> dict[str, str]:
    """`base` with the virtual GPU. With no `library`, a process gets it only where it would fail without."""
    paths = dict.fromkeys([str(_SITE), *filter(None, base.get("PYTHONPATH", "").split(os.pathsep))])
    added = {**base, "PYTHONPATH": os.pathsep.join(paths)}
    if library is None:
        return {VARIABLE: ON_DEMAND} | added
    import torch

    return added | {VARIABLE: json.dumps({torch.__file__: str(library)}), "CUDA_VISIBLE_DEVICES": ""}


def prepare() -> None:
    """Install the import hooks that the environment asks for. site/sitecustomize.py calls this."""
    if (setting := os.environ.get(VARIABLE)) == ON_DEMAND:
        after_import("torch", _watch_torch)
        after_import("triton", _watch_triton)
    elif setting:
        after_import("torch", lambda: _install(json.loads(setting)))
        after_import("triton", lambda: __import__("torch"))  # its driver may be asked first


def _install(libraries: Mapping[str, str]) -> None:
    import torch

    from opbench.virtual import torch_cuda

    found = [library for file, library in libraries.items() if Path(file).samefile(torch.__file__)]
    if not found:
        raise ImportError(
            f"the virtual GPU was built for another torch than that of {sys.executable}; "
            "run `opbench virtual` from this environment"
        )
    torch_cuda.install(found[0])


def _watch_torch() -> None:
    import torch

    from opbench._compat import cuda as bindings

    bindings.wrap_start(_activating)
    bindings.on_cuda_extension(load_extension_on_demand)
    # These fail before they get that far.
    torch.cuda.set_device = _activating(torch.cuda.set_device)
    for kind in (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph):
        _activate_on_new(kind)


def load_extension_on_demand(options: dict[str, Any], build_for_a_card: Callable[[], Any]) -> Any:
    """Without a card, switch the virtual GPU on and load a CUDA extension for it."""
    from opbench.dispatch.devices import has_card
    from opbench.virtual.extensions import loading

    return build_for_a_card() if has_card() else _activating(loading.load)(options)


def _activate_on_new(kind: Any) -> None:
    import torch

    make = kind.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        current = getattr(torch.cuda, kind.__name__)
        return make(cls, *args, **kwargs) if current is kind else current(*args, **kwargs)

    kind.__new__ = staticmethod(_activating(new))


def _watch_triton() -> None:
    from opbench._compat import triton_internals

    triton_internals.wrap_driver_creation(_activating)


def _activating(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, preceded by switching the virtual GPU on if there is no GPU."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        import torch

        if not torch.cuda.is_available():
            from opbench.virtual import activation

            activation.activate()
            print(_NOTICE, file=sys.stderr)
        return function(*args, **kwargs)

    return call
