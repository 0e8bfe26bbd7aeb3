"""Probes of sizes and strides at which 32-bit offsets and CUDA's grids run out. They need the virtual GPU.

No values are compared. Large tensors are left unfilled, and the emulator runs only a few blocks of each
launch, so any other error may come from that, and counts for nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from opbench.errors import describe_error
from opbench.jit.emulator import session
from opbench.jit.errors import OffsetOverflow
from opbench.jit.geometry import GridTooLarge
from opbench.process.workers import set_phase
from opbench.targets.arguments import Arguments
from opbench.targets.cases import label
from opbench.validation import state
from opbench.validation.footprint import MAX_OPERATIONS, Footprint
from opbench.validation.passes import Pass
from opbench.validation.probes.unfilled import large_tensors_unfilled
from opbench.validation.rule import Fault, OutsideDomain
from opbench.validation.trial import IN_BACKEND, Trial

_PAST_GRID_LIMIT = 1 << 16
_LIMITS = (2**31, 2**32)
_OF_SCALE = (OffsetOverflow, GridTooLarge)


def far_rows(trial: Trial) -> None:
    """Spread each input's rows so far that the last starts 2^31 elements in, with a 32-bit stride."""
    for name, tensor in trial.draw().tensors.items():
        if name in trial.draw().weights:
            continue
        if tensor.is_cuda and tensor.layout == torch.strided and tensor.dim() > 1 and len(tensor) > 2:
            stride = (_LIMITS[0] // (len(tensor) - 1) // 256 + 1) * 256

            def spread(name: str = name, tensor: Tensor = tensor, stride: int = stride) -> Arguments:
                strides = (stride, *tensor.contiguous().stride()[1:])
                far = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
                return trial.draw().copy().replace({name: far})

            _launch(trial, f"the rows of {name} {stride:,} elements apart", spread, session.Blocks.SAMPLE)


def long_grid(trial: Trial) -> None:
    """Take the first dimension past 65,535, the limit of a grid's second and third axes."""
    for name, size in list(trial.case.shape.items())[:1]:
        shape = {**trial.case.shape, name: -(-_PAST_GRID_LIMIT // max(size, 1)) * max(size, 1)}
        _launch_at(trial, shape, session.Blocks.NONE)


def huge_tensors(trial: Trial) -> None:
    """Grow the first dimension until a tensor has over 2^31 elements, and then over 2^32."""
    footprint = Footprint(trial.proxy, trial.case)
    for elements in _LIMITS:
        shape = footprint.shape_above(elements)
        if footprint.largest_tensor(shape) <= elements:
            raise OutsideDomain("growing the first dimension gives no tensor above 2^31 elements")
        _launch_at(trial, shape, session.Blocks.SAMPLE)


def _launch_at(trial: Trial, shape: Mapping[str, int], blocks: session.Blocks) -> None:
    if Footprint(trial.proxy, trial.case).operations(shape) > MAX_OPERATIONS:
        raise OutsideDomain(f"at {label(shape)} it would loop over more than {MAX_OPERATIONS:,} operations")
    case = replace(trial.case, shape=shape)

    def draw() -> Arguments:
        return Arguments.of(trial.proxy, case.make_inputs(trial.proxy, trial.seed)).map(Tensor.detach)

    _launch(trial, f"at {label(shape)}", draw, blocks)


def _launch(trial: Trial, description: str, draw: Callable[[], Arguments], blocks: session.Blocks) -> None:
    """Call the backend without gradients, then forward and backward."""
    set_phase(IN_BACKEND)
    wanted = trial.differentiable()
    for names in [[], wanted] if wanted else [[]]:
        with trial.attempt(description), session.budget(None) as emulation:
            emulation.blocks = blocks
            error = _error_of_call(trial, draw, names)
            if isinstance(error, _OF_SCALE):
                raise Fault("error", f"it raises {describe_error(error)}") from error
            if error:
                raise OutsideDomain(f"{description}, on unfilled tensors: {describe_error(error)}")
            if emulation.launches:
                trial.margin = 0.0


def _error_of_call(trial: Trial, draw: Callable[[], Arguments], wanted: list[str]) -> BaseException | None:
    """The fault of scale behind the call's error, or else that error. It keeps no tensor alive."""
    try:
        with state.Guard(), large_tensors_unfilled():
            run = Pass(trial.kernel, draw(), wanted)
            if upstream := {name: torch.empty_like(out) for name, out in run.differentiable().items()}:
                run.backward(upstream)
    except Exception as error:
        found: BaseException | None = error
        while found and not isinstance(found, _OF_SCALE):
            found = found.__cause__ or found.__context__
        found = found or error
        found.__cause__ = found.__context__ = error.__traceback__ = None
        return found.with_traceback(None)
    return None
