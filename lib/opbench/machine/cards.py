"""Describe the torch build, the driver and the GPUs that NVML sees, and why torch cannot use one."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opbench.dispatch.devices import has_card, torch_cuda_release, virtual_device
from opbench.machine import host
from opbench.virtual.card import CARD

Version = tuple[int, int]

_INSTALLERS = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Card:
    name: str
    capability: Version | None

    def __str__(self) -> str:
        return self.name + (" (sm_{}{})".format(*self.capability) if self.capability else "")


def describe() -> dict[str, str]:
    """One line each on the torch build, the driver and the GPU, for `opbench status`."""
    driver, cuda = _ask("nvmlSystemGetDriverVersion"), _driver_cuda()
    cards = _cards()
    names = ", ".join(map(str, cards) if cards else host.hardware()["gpus"])
    reach = f", for CUDA up to {cuda[0]}.{cuda[1]}" if cuda else ""
    card = f"{names}, hidden by {_setting()}" if cards and _hidden_on_purpose() else names or "none"
    return {
        "torch": f"{torch.__version__}, {_build()}",
        "driver": f"{driver}{reach}" if driver else "NVML finds none",
        "card": f"{card}; cuda:0 is the {CARD.name}" if virtual_device() else card,
    }


def unusable_gpu() -> str:
    """Why torch cannot use a GPU that NVML sees, and the remedy. Empty if there is no such GPU."""
    cards = _cards()
    if not cards or _hidden_on_purpose():
        return ""
    if has_card():
        cards = _without_kernels(cards)
        cause = cards and _wrong_architecture(cards[0])
    else:
        cause = _why_unavailable(cards)
    return f"torch cannot use the {cards[0].name}: {cause}" if cause else ""


def _why_unavailable(cards: list[Card]) -> str:
    driver = _driver_cuda()
    fitting = f"a torch built for CUDA {driver[0]}" if driver else "a torch built for CUDA"
    if not (cuda := torch_cuda_release()):
        return f"torch {torch.__version__} is a {_build()}. Install {fitting} ({_INSTALLERS})."
    # A driver runs every minor version of its own major one.
    if driver and int(cuda.partition(".")[0]) > driver[0]:
        return (
            f"torch {torch.__version__} needs CUDA {cuda}, and the driver stops at "
            f"{driver[0]}.{driver[1]}. Install {fitting} ({_INSTALLERS}), or a newer driver."
        )
    first = _first_visible() or ""
    if first.isdecimal() and int(first) >= len(cards):
        return f"{_setting()} names no card. Unset it, or choose an index below {len(cards)}."
    suspects = f"{_setting()}, " if first else ""
    return (
        f"CUDA does not start. Check {suspects}the driver and access to /dev/nvidia*; "
        "torch.cuda.init() gives CUDA's own error."
    )


def _without_kernels(cards: list[Card]) -> list[Card]:
    """The visible cards for which this build of torch holds no code."""
    built = torch.cuda.get_arch_list()
    lacking = [c for c in cards if built and c.capability and not any(_runs(a, c.capability) for a in built)]
    # NVML ignores CUDA_VISIBLE_DEVICES and has its own order. Asking torch starts CUDA, so it comes last.
    count = torch.cuda.device_count() if lacking else 0
    visible = {torch.cuda.get_device_capability(index) for index in range(count)}
    return [card for card in lacking if card.capability in visible]


def _runs(architecture: str, capability: Version) -> bool:
    """Whether code for `architecture` runs there: binaries within a major version, PTX on any later."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", architecture)):
        return True
    built = int(match[2]), int(match[3])
    if match[4] == "a":
        return built == capability
    return built <= capability and (built[0] == capability[0] or (match[1], match[4]) == ("compute", ""))


def _wrong_architecture(card: Card) -> str:
    needed = "sm_{}{}".format(*card.capability or ())
    return (
        f"it is {needed}, and torch {torch.__version__} has kernels for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a torch built for {needed} ({_INSTALLERS})."
    )


def _build() -> str:
    if cuda := torch_cuda_release():
        return f"built for CUDA {cuda}"
    return f"ROCm {torch.version.hip} build" if torch.version.hip else "CPU-only build"


def _first_visible() -> str | None:
    """The first entry of CUDA_VISIBLE_DEVICES. CUDA sees no GPU if that one names none."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else listed.partition(",")[0].strip()


def _hidden_on_purpose() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides all GPUs, by being empty, -1 or Slurm's NoDevFiles."""
    first = _first_visible()
    return first is not None and not (first.isdecimal() or first.startswith(("GPU-", "MIG-")))


def _setting() -> str:
    return f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"


def _cards() -> list[Card]:
    """The GPUs that NVML lists, without those that this process may not open, such as other jobs'."""
    handles = (_ask("nvmlDeviceGetHandleByIndex", index) for index in range(_ask("nvmlDeviceGetCount") or 0))
    return [
        Card(_ask("nvmlDeviceGetName", handle) or "GPU", _ask("nvmlDeviceGetCudaComputeCapability", handle))
        for handle in handles
        if handle is not None
    ]


def _driver_cuda() -> Version | None:
    number = _ask("nvmlSystemGetCudaDriverVersion")
    return (number // 1000, number % 1000 // 10) if number else None


def _ask(query: str, *args: Any) -> Any:
    """NVML's answer, or None: there may be no driver, and many queries are unsupported under MIG or a VM."""
    library = host.nvml()
    function: Callable[..., Any] | None = getattr(library, query, None)
    if function is not None:
        with contextlib.suppress(library.NVMLError):
            answer = function(*args)
            return answer.decode() if isinstance(answer, bytes) else answer
    return None
