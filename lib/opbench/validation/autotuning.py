"""Check each configuration of the autotuned Triton kernels that a backend launches.

The autotuner's own trials prove little: they all write to one output, so a good one hides a bad one.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from opbench.import_hooks import after_import
from opbench.jit.emulator.patching import patched
from opbench.statuses import Cause
from opbench.validation.rule import Fault
from opbench.validation.trial import Trial


@dataclass
class Tuners:
    """What the autotuners did. While `index` is set, each takes that configuration, and makes no trial."""

    index: int | None = None
    most_configs: int = 0  # of any of them
    chosen: dict[str, Any] = field(default_factory=dict)  # by kernel


@contextlib.contextmanager
def watched() -> Iterator[Tuners]:
    tuners = Tuners()

    def patch() -> None:
        from opbench._compat.triton_internals import BAD_CONFIG, WHY_UNAVAILABLE, Autotuner

        if not WHY_UNAVAILABLE:
            stack.enter_context(patched([(Autotuner, "run", _choosing(Autotuner.run, tuners, BAD_CONFIG))]))

    with contextlib.ExitStack() as stack:
        stack.callback(after_import("triton", patch))
        yield tuners


def _choosing(run: Callable[..., Any], tuners: Tuners, bad_config: Any) -> Callable[..., Any]:
    @functools.wraps(run)
    def launch(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tuners.index is None or len(tuner.configs) < 2:
            tuners.most_configs = max(tuners.most_configs, len(tuner.configs))
            return run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        tuners.most_configs = max(tuners.most_configs, len(configs))
        start = tuners.index % len(configs)

        def launch_with(config: Any) -> Any:
            tuners.chosen[tuner.base_fn.__name__] = config
            with patched([(tuner, "configs", [config])]):
                return run(tuner, *args, **kwargs)

        *earlier, last = configs[start:] + configs[:start]
        for config in earlier:
            with contextlib.suppress(*bad_config):  # the autotuner passes over it too
                return launch_with(config)
        return launch_with(last)

    return launch


def check_each(trial: Trial, tuners: Tuners, seconds: float) -> None:
    """Judge the backend in each configuration, for at most `seconds`. A Fault leaves `tuners.index` set."""
    if tuners.most_configs < 2:
        return
    judge, deadline, index = trial.expect(), time.monotonic() + seconds, 0
    while index < (count := tuners.most_configs):
        if time.monotonic() > deadline:
            reason = f"over the time budget: {count - index} of {count} autotune configurations were left out"
            trial.left_out[reason] = Cause.OVER_BUDGET
            return
        tuners.index, tuners.most_configs = index, 0
        try:
            with trial.attempt():
                trial.run(judge, bias=True)
        except Fault as fault:
            fault.reason = f"{_describe(tuners)}: {fault.reason}"
            raise
        index += 1


def _describe(tuners: Tuners) -> str:
    def settings(config: Any) -> str:
        values = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
        return " ".join(f"{name}={value}" for name, value in values.items())

    each = (f"{settings(config)} of {kernel}" for kernel, config in tuners.chosen.items())
    return f"with the autotune configuration {' and '.join(each)}"
