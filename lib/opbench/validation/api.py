"""`opbench.check`."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from opbench.progress import with_progress
from opbench.targets.cases import Shapes
from opbench.targets.resolving import resolve_targets
from opbench.targets.sizes import shapes_by_op
from opbench.validation.plan import CheckOptions, plan_checks
from opbench.validation.results import CheckReport, frame_of
from opbench.validation.rule import Rule
from opbench.validation.runner import run_checks


def check(
    target: Any,
    candidate: Any = None,
    *,
    inputs: Any = None,
    backends: Any = None,
    dtypes: Any = None,
    device: Any = "auto",
    probes: str = "full",
    variants: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    only: Any = None,
    seed: int = 0,
    timeout: float = 120.0,
    backward: bool = True,
    rule: Rule | None = None,
    huge: bool = False,
    artifacts: str | os.PathLike[str] | None = None,
    isolate: bool = True,
    strict: bool = False,
    require: Any = (),
    reuses_buffers: bool = False,
) -> CheckReport:
    """Check every backend against the reference in float64.

    Args:
        target: an op, a proxy, an op's name, a module, "module:attribute", a .py file, or a list of these.
            With `candidate`, the reference function, or the file of the KernelBench problem that it solves.
        inputs: for functions and proxies: an input factory, an op to borrow one from, or a tuple or dict of
            example arguments. For a module, also a mapping of its proxies' names to these.
        backends, dtypes, variants: what to check. Default: all that the op has.
        device: auto, cpu, cuda, cuda:N or virtual. Without a card, auto emulates GPU code.
        probes: "quick" or "full".
        shapes: a grid of shapes to check besides the derived ones. With `only`, instead of them.
            If no backend runs one of them, the check does not pass.
        only: run just these probes: names, families ("layout") or globs.
        seed: the seed of every input, and of the random shapes.
        timeout: seconds that one call may take, compilation included.
        backward: False leaves gradients out, for kernels that are meant for inference only.
        rule: replaces the op's rule.
        huge: on a GPU, also try a tensor above 2^31 elements.
        artifacts: the folder for failing tensors. Default: a new one among the temporary files.
        isolate: False runs in this process, for a debugger. A crash then takes the process along.
        strict: warnings and refusals fail too.
        require: "deterministic", "batch_invariant" or both: a backend that lacks the property fails.
        reuses_buffers: in training, backends may overwrite their inputs, outputs and upstream gradients.

    Returns:
        A `CheckReport`. Print it for the summary, or test its `.ok`.
    """
    options = CheckOptions(
        backends=backends,
        dtypes=dtypes,
        device=device,
        probes=probes,
        variants=variants,
        shapes=shapes,
        only=only,
        seed=seed,
        timeout=timeout,
        backward=backward,
        rule=rule,
        huge=huge,
        artifacts=artifacts,
        isolate=isolate,
        strict=strict,
        require=require,
        reuses_buffers=reuses_buffers,
    )
    targets = resolve_targets(target, candidate, inputs=inputs, timeout=timeout)
    grids = shapes_by_op(options.shapes, (each.name for each in targets))
    work = [(each, dataclasses.replace(options, shapes=grids[each.name])) for each in targets]
    plans = [(each, plan_checks(each, own), own) for each, own in work]
    rows = (row for each, planned, own in plans for row in run_checks(each, planned, own))
    total = sum(len(planned) for _, planned, _ in plans)
    with contextlib.closing(rows):
        return CheckReport(frame_of(with_progress(rows, total, "checking")))
