"""`opbench.profile`."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from opbench.profiling.options import ProfileOptions
from opbench.profiling.plan import plan_profiles
from opbench.profiling.results import Profile
from opbench.profiling.run import run_profiles
from opbench.progress import with_progress
from opbench.targets.cases import Shapes
from opbench.targets.resolving import resolve_targets
from opbench.targets.sizes import shapes_by_op


def profile(
    target: Any,
    candidate: Any = None,
    *,
    inputs: Any = None,
    backends: Any = None,
    dtypes: Any = None,
    shapes: Shapes | None = None,
    variants: Mapping[str, Any] | None = None,
    directions: Any = "forward",
    arch: Any = None,
    device: Any = "auto",
    seed: int = 0,
    timeout: float = 120.0,
    artifacts: str | os.PathLike[str] | None = None,
    isolate: bool = True,
) -> Profile:
    """Say what limits each backend: the compiler's facts, counts of memory traffic, and a trace of the call.

    GPU kernels need no GPU for it. Results are not checked here: `opbench.check` does that.

    Args:
        target, candidate, inputs: as for `opbench.check`.
        backends, dtypes: default: all that the op has.
        shapes: a grid such as {"rows": [1, 4096], "cols": 2048}, or a list of grids.
        variants: as {"interleave": [False, True]}. Default: the first value of each.
        directions: forward, forward+backward, or both.
        arch: "sm_90", or a list of architectures, each of which every kernel must fit.
            Default: sm_80, sm_89, sm_90 and sm_100, of which it must fit one.
        device: auto, cpu, cuda, cuda:N or virtual. On `virtual`, PyTorch's backends get counts too.
        timeout: seconds that one case may take.
        artifacts: the folder for PTX and machine code. Default: a new one among the temporary files.
        isolate: False runs in this process, for a debugger.

    Returns:
        A `Profile`, which prints as a summary, and has frames, plots and listings.
    """
    options = ProfileOptions(
        backends, dtypes, device, shapes, variants, directions, arch, seed, timeout, artifacts, isolate
    )
    targets = resolve_targets(target, candidate, inputs=inputs, timeout=timeout)
    grids = shapes_by_op(options.shapes, (each.name for each in targets))
    work = [(each, dataclasses.replace(options, shapes=grids[each.name])) for each in targets]
    plans = [(each, plan_profiles(each, own), own) for each, own in work]
    rows = (row for each, planned, own in plans for row in run_profiles(each, planned, own))
    with contextlib.closing(rows):
        return Profile(with_progress(rows, sum(len(planned) for _, planned, _ in plans), "profiling"))
