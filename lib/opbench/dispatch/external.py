"""The `external_accel` backend: a vendor's package, picked up when it is installed."""

import importlib
from dataclasses import dataclass

from opbench.dispatch.backend import Backend, Kernel, NotInstalled
from opbench.dispatch.devices import default_device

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
        super().__init__(PACKAGE, _Attribute(attribute))

    def _load(self) -> None:
        try:
            devices = importlib.import_module(PACKAGE).DEVICES
        except KeyboardInterrupt:
            raise
        except BaseException:  # the loader meets the same fault next, and keeps its reason
            devices = default_device()
        self.devices = (devices,) if isinstance(devices, str) else tuple(devices)
        super()._load()

    def wrong_device(self, device: str) -> str | None:
        self.resolve()
        return super().wrong_device(device)
