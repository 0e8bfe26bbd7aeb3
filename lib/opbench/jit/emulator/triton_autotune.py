"""Triton's autotuner without times: it makes a trial launch of each configuration, and takes the first."""

import math
from collections.abc import Callable
from typing import Any

from opbench.jit.emulator import session
from opbench.jit.emulator.patching import patched

_FAILED = [math.inf] * 3  # the quantiles of a configuration that does not compile


class _Tried(dict[str, Any]):
    """The arguments of a call for which a configuration has run. The autotuner replaces them at each call."""


def untimed(trial: Callable[..., list[float]]) -> Callable[..., list[float]]:
    """Wrap the method with which the autotuner times one configuration."""

    def run_trial(tuner: Any, /, *args: Any, **kwargs: Any) -> list[float]:
        if session.tries_one_config() and isinstance(tuner.nargs, _Tried):
            return _FAILED
        with patched([(tuner, "do_bench", _launch_once)]):
            times = trial(tuner, *args, **kwargs)
        if times != _FAILED:
            tuner.nargs = _Tried(tuner.nargs)
        return times

    return run_trial


def _launch_once(launch: Callable[[], None], **options: Any) -> list[float]:
    launch()
    return [0.0] * 3
