"""Which backend serves a call, and why the others do not."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opbench.dispatch import order, registry, tuning
from opbench.dispatch.backend import REFERENCE, Backend
from opbench.dispatch.devices import default_device, device_of
from opbench.dispatch.fallback import report_fallback
from opbench.dispatch.runners import Kernel
from opbench.dispatch.tuning_table import Entry

if TYPE_CHECKING:
    from opbench.dispatch.proxy import OpsProxy

CHOSEN = "chosen"


@dataclass
class Choice:
    proxy: "OpsProxy"
    backend: Backend
    kernel: Kernel
    repeatable: bool  # nothing but the backend's own checker could send a like call elsewhere

    def route(self) -> Kernel | None:
        """What may serve like calls from now on without choosing again."""
        if self.repeatable and self.backend.must_be_asked:
            return functools.partial(_ask_first, self.proxy, self.backend.checker, self.kernel)
        return self.kernel if self.repeatable else None


def _ask_first(proxy: "OpsProxy", checker: Any, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return (kernel if checker(*args, **kwargs) is True else proxy._dispatch)(*args, **kwargs)


def choose(
    proxy: "OpsProxy", args: tuple[Any, ...], kwargs: Mapping[str, Any], *, spend: bool = False
) -> Choice:
    """`spend`: the call will be made, so it takes fuel."""
    device = device_of((*args, *kwargs.values()) if kwargs else args) or default_device()
    repeatable, declined, lost = True, False, []
    for backend in _candidates(proxy, args, kwargs)[0]:
        executor = registry.known.get(backend.executor)
        fuel = executor and executor.fuel
        if fuel == 0 or backend.wrong_device(device):
            declined |= fuel == 0
        elif backend.declines(args, kwargs):
            declined, repeatable = True, repeatable and not backend.must_be_asked
        elif (kernel := backend.resolve()) is None:
            lost.append(backend)
            repeatable &= not backend.must_be_asked
        elif not (spend and executor and fuel) or executor._spend():
            # Where an installed backend turned the call down, an absent optional package is not the cause.
            lost = [other for other in lost if not (declined and other.runner.not_installed)]
            if lost and backend.name == REFERENCE:
                reasons = "; ".join(f"{other.name}: {other.failure}" for other in lost)
                message = f"{proxy.name} falls back to {REFERENCE} on {device} ({reasons})"
                kernel = functools.partial(_fall_back, proxy, device, message, kernel)
            return Choice(proxy, backend, kernel, repeatable and fuel is None)
    raise RuntimeError(f"no executor serves this call of {proxy.name}:\n{explain(proxy, args, kwargs)!r}")


def _fall_back(proxy: Any, device: str, message: str, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    report_fallback(proxy, device, message)
    return kernel(*args, **kwargs)


def _candidates(
    proxy: "OpsProxy", args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[list[Backend], Entry | None]:
    backends = proxy._in_turn()
    entry = tuning.entry_for(proxy, args, kwargs) if order.pinned.get() is None else None
    if entry:
        backends = list(dict.fromkeys([proxy.backends[str(entry.descriptor)], *backends]))
    return backends, entry


class Explanation(dict[str, str]):
    """Backend name -> "chosen" or why not, in the order tried. Prints as a table."""

    chosen: str | None = None
    tuned = False  # whether the tuning table decided

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {answer}" for name, answer in self.items())


def explain(proxy: "OpsProxy", args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Explanation:
    device = device_of((*args, *kwargs.values())) or default_device()
    candidates, entry = _candidates(proxy, args, kwargs)
    answers = Explanation()
    for backend in candidates:
        if reason := backend.wrong_device(device) or _why_not(backend, args, kwargs):
            answers[backend.name] = reason
        elif answers.chosen:
            answers[backend.name] = f"comes after {answers.chosen}"
        else:
            answers[backend.name], answers.chosen = CHOSEN, backend.name
    if entry and answers.chosen == str(entry.descriptor):
        answers.tuned = True
        answers[answers.chosen] += (
            f" by the tuning table: {entry.speedup:.2f} times as fast as {entry.default}"
        )
    for name, backend in proxy.backends.items():
        answers.setdefault(name, backend.wrong_device(device) or _why_not_tried(backend))
    return answers


def _why_not(backend: Backend, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    if (executor := registry.known.get(backend.executor)) and executor.fuel == 0:
        return "its executor is out of fuel"
    if reason := backend.declines(args, kwargs):
        return f"declined: {reason}"
    return f"unavailable: {backend.failure}" if backend.resolve() is None else ""


def _why_not_tried(backend: Backend) -> str:
    if order.pinned.get() is not None:
        return "not among the executors of this block"
    if not backend.automatic:
        return "serves calls only when pinned or tuned"
    return "its executor is in neither the default list nor the always list"
