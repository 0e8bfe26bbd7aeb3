"""Operations of a warp's lanes, and of a block's threads, together."""

import functools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ptx_cases.harness import THREADS, Case, Rows, forms

# The groups of lanes that each warp splits into, by the warp's index.
GROUPS = ([0xFFFFFFFF], [0xFFFF, 0xFFFF0000], [0x55555555, 0xAAAAAAAA], [1, 0x0FF0FF0E, 0xF00F00F0])
REDUCTIONS = {"add": operator.add, "min": min, "max": max}
REDUCTIONS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def mask_of(thread: int) -> int:
    return next(mask for mask in GROUPS[thread // 32 % 4] if mask >> thread % 32 & 1)


def grouped(name: str, text: str, outputs: str, kind: str, model: Callable[..., Any], draw: Any) -> Case:
    """a0 is `draw(generator, thread)`, a1 a mask. The model gets a lane, and its group's a0 by lane."""

    def of_block(rows: Rows) -> Rows:
        return [
            model(t % 32, {i: rows[t - t % 32 + i][0] for i in range(32) if mask >> i & 1})
            for t, (_, mask) in enumerate(rows)
        ]

    return Case(name, text, outputs.split(), [kind, "b32"], of_block, lambda r, t: (draw(r, t), mask_of(t)))


def shuffle(mode: str, rows: Rows) -> Rows:
    results = []
    for thread, (_, b, c) in enumerate(rows):
        lane, b, segment = thread % 32, b % 32, c >> 8 & 31
        least = lane & segment
        most = least | c % 32 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": least | b & ~segment}[mode]
        is_valid = source >= most if mode == "up" else source <= most
        results.append((rows[thread - lane + (source if is_valid else lane)][0], is_valid))
    return results


def shuffled(mode: str, generator: Any, thread: int) -> tuple[int, int, int]:
    clamp = generator.randrange(32) if thread % 3 == 0 else 0 if mode == "up" else 31
    return generator.getrandbits(32), generator.randrange(40), 32 - 2 ** generator.randrange(6) << 8 | clamp


def ballot(values: dict[int, Any], wanted: Any = 1) -> int:
    return sum(1 << lane for lane, value in values.items() if value == wanted)


def mostly_alike(generator: Any, thread: int) -> int:
    """0 in some warps, 1 in some, and either in the rest."""
    return thread // 32 % 3 if thread // 32 % 3 < 2 else generator.getrandbits(1)


def match_all(_: int, values: dict[int, int]) -> tuple[int, bool]:
    is_alike = len(set(values.values())) == 1
    return is_alike * sum(1 << lane for lane in values), is_alike


def barriers() -> Iterator[Case]:
    swap = """.reg .b32 p, q; mov.u32 q, tile; mad.lo.u32 p, %t, 4, q; st.shared.b32 [p], a0; {};
        xor.b32 %u, %t, {}; mad.lo.u32 p, %u, 4, q; ld.shared.b32 d0, [p];"""
    for text, step in (
        ("bar.sync 0", 37),
        ("barrier.sync.aligned 3", 37),
        ("barrier.cta.sync 1, 64", 37),
        ("bar.warp.sync -1", 5),
    ):
        model = partial(lambda step, rows: [rows[t ^ step] for t in range(64)], step)
        yield Case(text.split()[0], swap.format(text, step), ["b32"], ["b32"], model, block=(64, 1, 1))
    text = """.reg .pred produces; .reg .b32 p; setp.ge.u32 produces, %t, 32;
        and.b32 %u, %t, 31; mov.u32 p, tile; mad.lo.u32 p, %u, 4, p; mov.b32 d0, a0; @produces bra produce;
        bar.sync 2, 64; ld.shared.b32 d0, [p]; bra done;
        produce: st.shared.b32 [p], a0; bar.arrive 2, 64; done:"""
    yield Case("bar.arrive", text, ["b32"], ["b32"], lambda rows: rows[32:] * 2, block=(64, 1, 1))
    for name, (_, _, how) in forms("bar barrier", "red", "popc.u32 and.pred or.pred"):
        total = {"popc.u32": sum, "and.pred": all, "or.pred": any}[how]
        for ayes in (0, 77, THREADS):
            yield Case(
                name,
                f"{name} d0, 0, !a0;",
                [how.partition(".")[2]],
                ["pred"],
                lambda rows, total=total: [(total(not a for (a,) in rows),)] * THREADS,
                lambda _, thread, ayes=ayes: (thread >= ayes,),
            )


def cases() -> Iterator[Case]:
    for name, (_, mode, _) in forms("shfl.sync", "up down bfly idx", "b32"):
        text = f"mov.b32 d0, a0; {name} d0|d1, d0, a1, a2, -1;"
        yield Case(name, text, ["b32", "pred"], ["b32"] * 3, partial(shuffle, mode), partial(shuffled, mode))
    text = "neg.s32 %u, a1; and.b32 %u, %u, a1; bfind.u32 %u, %u; shfl.sync.idx.b32 d0, a0, %u, 31, a1;"
    yield grouped("shfl.sync.idx.b32", text, "b32", "b32", lambda _, v: (v[min(v)],), lambda _, t: t)
    for mode, model in {
        "all.pred": lambda _, values: (all(values.values()),),
        "any.pred": lambda _, values: (any(values.values()),),
        "uni.pred": lambda _, values: (len(set(values.values())) == 1,),
        "ballot.b32": lambda _, values: (ballot(values),),
    }.items():
        name = f"vote.sync.{mode}"
        yield grouped(name, f"{name} d0, a0, a1;", mode.partition(".")[2], "pred", model, mostly_alike)
    text = "vote.sync.ballot.b32 d0, !a0, a1;"
    yield grouped("vote.sync.ballot.b32", text, "b32", "pred", lambda _, v: (ballot(v, 0),), mostly_alike)
    for size in (32, 64):
        t, draw = f"b{size}", lambda r, thread, size=size: mostly_alike(r, thread) << size - 1
        name = f"match.any.sync.{t}"
        yield grouped(name, f"{name} d0, a0, a1;", "b32", t, lambda lane, v: (ballot(v, v[lane]),), draw)
        name = f"match.all.sync.{t}"
        yield grouped(name, f"{name} d0|d1, a0, a1;", "b32 pred", t, match_all, draw)
    for name, (_, how, t) in (
        *forms("redux.sync", "add min max", "u32 s32"),
        *forms("redux.sync", "and or xor", "b32"),
    ):
        model = partial(lambda step, _, values: (functools.reduce(step, values.values()),), REDUCTIONS[how])
        yield grouped(name, f"{name} d0, a0, a1;", t, t, model, lambda r, _: r.getrandbits(32) & ~2 | 1)
    # Which lane is elected is unspecified: there is one, and every lane learns which.
    text = """.reg .pred leads; elect.sync %u|leads, -1; vote.sync.ballot.b32 %v, leads, -1;
        shl.b32 %u, 1, %u; setp.eq.b32 d0, %u, %v;"""
    yield grouped("elect.sync", text, "pred", "b32", lambda *_: (True,), lambda *_: 0)
    masks = [(2**32 - 1,)] * 32 + [(2**9 - 1,)] * 9
    yield Case("activemask.b32", "activemask.b32 d0;", ["b32"], [], lambda _: masks, block=(41, 1, 1))
    yield from barriers()
