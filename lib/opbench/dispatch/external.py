"""The `external_accel` backend: a vendor's package, picked up when it is installed."""

import importlib
from dataclasses import dataclass
from typing import Any

from opbench.dispatch.backend import Backend
from opbench.dispatch.devices import default_device
from opbench.dispatch.runners import Descriptor, Kernel, NotInstalled

PACKAGE = "external_accel"


@dataclass(frozen=True)
class _Attribute:
    name: str

    def __call__(self) -> Kernel:
        try:
            package = importlib.import_module(PACKAGE)
        except ModuleNotFoundError as error:
            if error.name != PACKAGE:
                raise
            raise NotInstalled(f"the package {PACKAGE} is not installed") from None
        if not hasattr(package, self.name):
            raise NotInstalled(f"the package {PACKAGE} has no {self.name}")
        return getattr(package, self.name)


class ExternalBackend(Backend):
    """Serves the package's `DEVICES`. Without that, the default device: a GPU kernel gets no CPU tensor."""

    def __init__(self, attribute: str) -> None:
        super().__init__(Descriptor(PACKAGE), _Attribute(attribute))

    def _load(self, /, **config: Any) -> Kernel:
        try:
            devices = importlib.import_module(PACKAGE).DEVICES
        except KeyboardInterrupt:
            raise
        except BaseException:  # the loader meets the same fault next, and keeps its reason
            devices = default_device()
        self.devices = (devices,) if isinstance(devices, str) else tuple(devices)
        return super()._load()

    def wrong_device(self, device: str) -> str | None:
        self.resolve()
        return super().wrong_device(device)
