"""The M-RoPE positions of Qwen2.5-VL's language model: the ops, their inputs and their backends.

Each rule for what follows a video is an op of its own, since a backend must take every argument of its op:
a further one would shut out the kernels that implement a single rule.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opbench.dispatch import op
from opbench.ops.common.arguments import index_dtype, require_sizes, require_values
from opbench.ops.common.backends import register_backends
from opbench.ops.common.grids import MERGE, checked_grids, make_grids
from opbench.ops.indices import rope_index_host
from opbench.ops.indices.rope_index_host import MISMATCH

TEXT, IMAGE, VIDEO = 0, 1, 2


def inputs(
    dtype: torch.dtype,
    device: str,
    batch: int = 2,
    text: int = 5,
    images: int = 2,
    frames: int = 3,
    height: int = 3,
    width: int = 4,
    padded: bool = False,
) -> tuple[Any, ...]:
    """A row has `text` tokens, `images` images and a video of `frames` frames, with a token after each."""
    require_sizes(batch=batch, text=text, frames=frames)
    image_grids = make_grids("cpu", images, 1, height, width)
    video_grids = make_grids("cpu", min(frames, 1), frames, height, width)
    if not (height and width):
        raise ValueError("an image needs a height and a width")
    sizes = torch.cat((image_grids, video_grids)).prod(1) // MERGE**2
    kinds = torch.tensor([TEXT, *[IMAGE, TEXT] * images, *[VIDEO, TEXT] * len(video_grids)])
    lengths = pad(pad(sizes[:, None], (0, 1), value=1).flatten(), (1, 0), value=text)
    types, mask = kinds.repeat_interleave(lengths).repeat(batch, 1), None
    if padded:  # with tokens that would count as an image, and on both sides
        shifted = (torch.arange(types.shape[1] + 4) - torch.arange(1, batch + 1)[:, None] % 5) % (
            types.shape[1] + 4
        )
        mask = pad(torch.ones_like(types), (0, 4)).gather(1, shifted).to(device)
        types = pad(types, (0, 4), value=IMAGE).gather(1, shifted)
    grids = (grid.repeat(batch, 1).to(device) for grid in (image_grids, video_grids))
    seconds = 0.2 + 3 * torch.rand(batch * len(video_grids), device=device)
    return types.to(device, index_dtype(dtype)), *grids, seconds, mask, MERGE, 2.0


def bytes_moved(mm_token_type_ids: Tensor, *args: Any, **kwargs: Any) -> int:
    read = sum(t.nbytes for t in (mm_token_type_ids, *args, *kwargs.values()) if isinstance(t, Tensor))
    return read + 8 * (3 * mm_token_type_ids.numel() + len(mm_token_type_ids))


_index_op = functools.partial(
    op,
    inputs=inputs,
    variants={"padded": [False, True]},
    dtypes=[torch.int64],
    pinned="second_per_grid_ts",
    constants="second_per_grid_ts",
    flops=lambda *args, **kwargs: 0,
    bytes_moved=bytes_moved,
)


@_index_op(external_accel="get_rope_index")
def get_rope_index(
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    second_per_grid_ts: Tensor | None = None,
    attention_mask: Tensor | None = None,
    spatial_merge_size: int = MERGE,
    tokens_per_second: float = 2.0,
) -> tuple[Tensor, Tensor]:
    """Positions in time, height and width, (3, batch, seq); and each row's next position less its length.

    `mm_token_type_ids` is (batch, seq): 0 for text, 1 for an image and 2 for a video. Each run of ones or
    twos takes the next grid of its kind, and what follows starts after the run's largest position.
    Masked tokens are passed over, and get position 0.
    """
    args = (mm_token_type_ids, image_grid_thw, video_grid_thw, second_per_grid_ts, attention_mask)
    return _positions(*args, spatial_merge_size, tokens_per_second, spatial=False)


@_index_op(external_accel="get_rope_index_spatial")
def get_rope_index_spatial(
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    second_per_grid_ts: Tensor | None = None,
    attention_mask: Tensor | None = None,
    spatial_merge_size: int = MERGE,
    tokens_per_second: float = 2.0,
) -> tuple[Tensor, Tensor]:
    """`get_rope_index` by the rule of transformers 5.3 to 5.26, which leaves a video's duration out.

    What follows a run starts max(height, width) merged tokens after the run's first position. A row's next
    position is still the one after its largest, which may lie inside a video.
    """
    args = (mm_token_type_ids, image_grid_thw, video_grid_thw, second_per_grid_ts, attention_mask)
    return _positions(*args, spatial_merge_size, tokens_per_second, spatial=True)


def _positions(
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None,
    video_grid_thw: Tensor | None,
    second_per_grid_ts: Tensor | None,
    attention_mask: Tensor | None,
    spatial_merge_size: int,
    tokens_per_second: float,
    spatial: bool,
) -> tuple[Tensor, Tensor]:
    args = (mm_token_type_ids, image_grid_thw, video_grid_thw, second_per_grid_ts, attention_mask)
    if reason := rope_index_host.malformed(*args, spatial_merge_size, tokens_per_second):
        raise ValueError(reason)
    kept = (
        torch.ones_like(mm_token_type_ids, dtype=torch.bool)
        if attention_mask is None
        else attention_mask != 0
    )
    kinds = torch.where(kept, mm_token_type_ids.long(), TEXT)
    starts = kept & ((kinds == TEXT) | (kinds != _kind_before(kinds, kept)))  # a text token is a run of one

    # Each token's row in a table of runs: text, then the images, then the videos.
    images, videos = (
        kinds.new_zeros(0, 3) if g is None else g.to(kinds) for g in (image_grid_thw, video_grid_thw)
    )
    run = torch.zeros_like(kinds)
    for kind, grids, first in ((IMAGE, images, 0), (VIDEO, videos, len(images))):
        number = (starts & (kinds == kind)).flatten().cumsum(0).view(kinds.shape)
        require_values(number <= len(grids), MISMATCH)
        run = torch.where(kinds == kind, first + number.clamp(max=len(grids)), run)
    table = torch.cat((kinds.new_tensor([[1, spatial_merge_size, spatial_merge_size]]), images, videos))
    seconds = (
        torch.ones(len(videos), dtype=torch.float32)
        if second_per_grid_ts is None
        else second_per_grid_ts.detach()
    )
    intervals = pad(
        seconds.to(kinds.device, torch.promote_types(seconds.dtype, torch.float32)) * tokens_per_second,
        (1 + len(images), 0),
        value=1.0,
    )[run]
    frames, height, width = (column[run] for column in checked_grids(table))
    rows, cols = height // spatial_merge_size, width // spatial_merge_size

    size, count = frames * rows * cols, kept.cumsum(1)
    offset = count - 1 - ((size * starts).cumsum(1) - size)
    fits = (kinds >= TEXT) & (kinds <= VIDEO) & (size > 0) & (intervals >= 0) & (intervals < 2**31)
    require_values(fits & ((offset == 0) | ~starts), MISMATCH)
    require_values((size * starts).sum(1) == kept.sum(1), MISMATCH)
    rows, cols = rows.clamp(min=1), cols.clamp(min=1)  # compiled code may divide before it checks

    within = torch.stack(((offset // (rows * cols) * intervals).long(), offset // cols % rows, offset % cols))
    side = torch.maximum(rows, cols)
    span = side if spatial else torch.maximum(((frames - 1) * intervals).long() + 1, side)
    positions = within + (span * starts).cumsum(1) - span
    following = pad((positions.amax(0) + 1) * kept, (1, 0)).amax(1, keepdim=True)  # 0 in an empty row
    return positions * kept, following - kept.sum(1, keepdim=True)


def _kind_before(kinds: Tensor, kept: Tensor) -> Tensor:
    """Return the kind of the nearest earlier token that is not masked, or text where there is none."""
    columns = torch.arange(1, kinds.shape[1] + 1, device=kinds.device)
    latest = pad(columns * kept, (1, 0)).cummax(1).values[:, :-1]
    return pad(kinds, (1, 0), value=TEXT).gather(1, latest)


for _op, _spatial in ((get_rope_index, False), (get_rope_index_spatial, True)):
    _run = functools.partial(rope_index_host.run, _spatial)
    register_backends(_op, "rope_index", _run, rope_index_host.accepts, backends=("cuda_inline", "cpp"))
