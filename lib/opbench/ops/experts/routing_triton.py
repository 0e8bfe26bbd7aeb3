"""permute and unpermute in Triton. A program takes a few tokens. `places` holds each slot's row, or -1."""

import functools
from typing import Any

import triton
import triton.language as tl

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile
from opbench.ops.experts.routing_host import sort_then, with_places


@triton.jit
def load_slot(places_ptr, probs_ptr, slot, in_tokens):  # type: ignore[no-untyped-def]
    row = tl.load(places_ptr + slot, in_tokens, other=-1)
    prob = 1.0
    if probs_ptr is not None:
        prob = load_float32(probs_ptr + slot, row >= 0)
    return row, prob


@triton.jit
def routing_spread(  # type: ignore[no-untyped-def]
    source_ptr, places_ptr, probs_ptr, out_ptr, partner_ptr, dots_ptr, tokens, topk, kept, cols, stride,
    partner_stride, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    token = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    for k in range(topk):
        row, prob = load_slot(places_ptr, probs_ptr, token * topk + k, token < tokens)
        products = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        for step in range(tl.cdiv(cols, BLOCK_COLS)):
            col = indices(step, BLOCK_COLS)[None, :]
            mask = (row >= 0) & (col < cols)
            values = load_float32(source_ptr + token * stride + col, mask)
            tl.store(out_ptr + row * cols + col, values * prob, mask)
            if dots_ptr is not None:
                products += values * load_float32(partner_ptr + row * partner_stride + col, mask)
        if dots_ptr is not None:
            tl.store(dots_ptr + token * topk + k, tl.sum(products, axis=1, keep_dims=True), token < tokens)


@triton.jit
def routing_combine(  # type: ignore[no-untyped-def]
    source_ptr, places_ptr, probs_ptr, out_ptr, tokens, topk, kept, cols, stride,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    token = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    for step in range(tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        for k in range(topk):
            row, prob = load_slot(places_ptr, probs_ptr, token * topk + k, token < tokens)
            total += load_float32(source_ptr + row * stride + col, (row >= 0) & (col < cols)) * prob
        tl.store(out_ptr + token * cols + col, total, (token < tokens) & (col < cols))


def _launch(kernel: Any, tensors: tuple[Any, ...], sizes: tuple[int, ...]) -> None:
    shape = tile(sizes[3])
    launch(kernel, gpu.ceil_div(sizes[0], shape["BLOCK_ROWS"]), *with_places(tensors, sizes), *sizes, **shape)


spread = functools.partial(_launch, routing_spread)
combine = functools.partial(_launch, routing_combine)
sort_and_spread = functools.partial(sort_then, spread)
