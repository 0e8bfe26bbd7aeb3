"""Loads, stores, atomics and asynchronous copies."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ptx_cases import floating
from ptx_cases.harness import THREADS, Case, elementwise, forms, registers, snippet
from ptx_cases.values import decode, flushed, parts, width

TYPES = "b8 u8 s8 b16 u16 s16 b32 u32 s32 f32 b64 u64 s64 f64"

# Each puts the address of 32 bytes of the thread's own in p.
OWN = {
    "global": ".reg .b64 p; mov.u64 p, heap; mad.wide.u32 p, %t, 32, p;",
    "shared": ".reg .b32 p; mov.u32 p, tile; mad.lo.u32 p, %t, 32, p;",
    "local": ".reg .b64 p; .local .align 16 .b8 own[32]; mov.u64 p, own;",
    "": ".reg .b64 p; cvta.shared.u64 p, tile; mad.wide.u32 p, %t, 32, p;",
}
FILL = "st.v2.b64 [p+16], {a0, a1};"


def in_space(text: str, space: str) -> str:
    """`text` with the space added to each access, after the line that sets p."""
    for opcode in ("ld", "st"):
        text = text.replace(f"{opcode}.", f"{opcode}.{space}." if space else f"{opcode}.")
    return OWN[space] + text


def vector(letter: str, count: int, first: int = 0) -> str:
    return f"{{{registers(letter, count, first)}}}" if count > 1 else f"{letter}{first}"


def load(name: str, space: str, count: int, t: str, register: str) -> Case:
    """A load of the last of 16 bytes."""
    start = 128 - count * width(t)

    def model(low: int, high: int) -> Any:
        values = [decode((low | high << 64) >> start + i * width(t), t) for i in range(count)]
        return values if count > 1 else values[0]

    text = f"{in_space(FILL, space)} {name} {vector('d', count)}, [p+{16 + start // 8}];"
    return snippet(name, text, f"{f'{register} ' * count} = b64 b64", model)


def store(name: str, space: str, count: int, t: str, register: str) -> Case:
    """A store to the first of 16 bytes."""
    size = width(t)

    def model(low: int, high: int, *values: int) -> tuple[int, int]:
        memory = (low | high << 64) >> count * size << count * size
        memory |= sum(value % 2**size << i * size for i, value in enumerate(values))
        return memory, memory >> 64

    read = f"ld{'.' * bool(space)}{space}.v2.b64 {{d0, d1}}, [p+16];"
    text = f"{in_space(FILL, space)} {name} [p+16], {vector('a', count, 2)}; {read}"
    return snippet(name, text, f"b64 b64 = b64 b64 {f'{register} ' * count}", model)


def accesses() -> Iterator[Case]:
    for choices in (
        ("global", "-", TYPES),
        ("shared local -", "-", "s8 u16 f32 b64"),
        ("global shared", "v2", "s8 b16 f32 u64"),
        ("global local", "v4", "u8 s16 b32"),
    ):
        for rest, (space, length, t) in forms(*choices):
            count, size = int(length[1:] or 1), max(width(t), 16)
            yield load(f"ld.{rest}", space, count, t, t if t[0] == "f" else f"{t[0]}{size}")
            yield store(f"st.{rest}", space, count, t, f"b{size}")
    for t, register in (("s8", "s32"), ("s16", "s64"), ("s32", "s64"), ("u8", "u32"), ("u32", "u64")):
        yield load(f"ld.global.{t}", "global", 1, t, register)
        yield store(f"st.global.{t}", "global", 1, t, register)
    for how in (
        "weak",
        "volatile",
        "relaxed.gpu",
        "acquire.sys",
        "ca",
        "cg",
        "cs",
        "lu",
        "cv",
        "L1::evict_last",
    ):
        yield load(f"ld.{how}.global.u32", "global", 1, "u32", "u32")
    for how in ("weak", "volatile", "relaxed.cta", "release.gpu", "wb", "cg", "cs", "wt", "L1::no_allocate"):
        yield store(f"st.{how}.global.u32", "global", 1, "u32", "u32")
    tables = """.global .align 4 .s16 shorts[2][2] = {{1, -2}, {3, -4}};
        .const .f32 floats[] = {0.5, 0f3FC00000};
        .global .u64 pointer = generic(shorts)+6;"""
    for name, text, t, value in (
        ("ld.global.nc.s16", "ld.global.nc.s16 d0, [shorts+2];", "s32", -2),
        ("ldu.global.s16", "ldu.global.s16 d0, [shorts+4];", "s32", 3),
        ("ld.const.f32", "ld.const.f32 d0, [floats+4];", "f32", 1.5),
        ("ld.s16", ".reg .b64 p; ld.global.u64 p, [pointer]; ld.s16 d0, [p];", "s32", -4),
        ("ld.s16", ".reg .b64 p; ld.global.u64 p, [pointer]; ld.s16 d0, [p+-2];", "s32", 3),
    ):
        yield snippet(name, text, f"{t} =", lambda value=value: value, declarations=tables)


def addresses() -> Iterator[Case]:
    for space, array in (("global", "heap"), ("shared", "tile"), ("local", "own")):
        start = f".local .b32 own; .reg .b64 p, q; mov.u64 q, {array}; cvta.{space}.u64 p, q;"
        text = f"{start} cvta.to.{space}.u64 p, p; setp.eq.u64 d0, p, q;"
        yield snippet(f"cvta.{space}.u64", text, "pred =", lambda: True)
        text = f"{start} isspacep.global d0, p; isspacep.shared d1, p; isspacep.local d2, p;"
        wanted = [space == other for other in ("global", "shared", "local")]
        yield snippet(f"isspacep.{space}", text, "pred pred pred =", lambda w=wanted: w)
    for hint in (
        "prefetch.global.L2 [p]",
        "prefetchu.L1 [p]",
        "fence.acq_rel.gpu",
        "fence.sc.cta",
        "fence.proxy.async",
        "membar.gl",
        "nanosleep.u32 20",
        "griddepcontrol.wait",
        "griddepcontrol.launch_dependents",
    ):
        text = f"{OWN['global']} st.global.b32 [p], a0; {hint}; ld.global.b32 d0, [p];"
        yield snippet(hint.split()[0], text, "b32 = b32", lambda a: a)
    text = f"""{OWN["global"]} .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0;
        st.global.L2::cache_hint.b32 [p], a0, policy; ld.global.L2::cache_hint.b32 d0, [p], policy;"""
    yield snippet("createpolicy.fractional.L2::evict_last.b64", text, "b32 = b32", lambda a: a)


UPDATES: dict[str, Callable[..., int]] = {
    **{"add": operator.add, "and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"min": min, "max": max, "exch": lambda old, b: b, "cas": lambda old, b, c: c if old == b else old},
    "inc": lambda old, b: 0 if old >= b else old + 1,
    "dec": lambda old, b: b if old == 0 or old > b else old - 1,
}


def float_update(operation: str, space: str, kind: str, old: float, b: float) -> float:
    if operation != "add":
        return floating.extreme(operation, "", "", old, b)
    if (space, kind) == ("global", "f32"):
        return flushed(floating.add(kind, "rn", flushed(old, kind), flushed(b, kind)), kind)
    return floating.add(kind, "rn", old, b)


def atomic(name: str, opcode: str, space: str, operation: str, length: str, t: str) -> Case:
    """The outputs are what memory then holds, and for atom what it held."""
    operation, count, size = operation.partition(".")[0], int(length[1:] or 1), width(t)
    update = (
        elementwise(t, partial(float_update, operation, space, parts(t)[0]))
        if "f" in t
        else UPDATES[operation]
    )

    def model(*operands: Any) -> Any:
        old, given = operands[:count], operands[count:]
        new = [update(*operands)] if count == 1 else list(map(update, old, given))
        return [*new, *old] if opcode == "atom" else new if count > 1 else new[0]

    fill = in_space("".join(f"st.b{size} [p+{i * size // 8}], a{i};" for i in range(count)), space)
    read = "".join(f"ld{'.' * bool(space)}{space}.b{size} d{i}, [p+{i * size // 8}];" for i in range(count))
    old = f"{vector('d', count, count)}," * (opcode == "atom")
    text = f"{fill} {name} {old} [p], {vector('a', count, count)}{', a2' * (operation == 'cas')}; {read}"
    outputs, inputs = count * (1 + (opcode == "atom")), 2 * count + (operation == "cas")
    return snippet(name, text, f"{f'{t} ' * outputs} = {f'{t} ' * inputs}", model)


def atomics() -> Iterator[Case]:
    for choices in (
        ("atom red", "global", "add", "-", "u32 s32 u64 f32 f64"),
        ("atom", "shared -", "add", "-", "u32 f32"),
        ("atom red", "global", "min max", "-", "u32 s32 u64 s64"),
        ("atom red", "shared", "and or xor", "-", "b32 b64"),
        ("atom red", "global", "inc dec", "-", "u32"),
        ("atom", "global shared", "exch cas", "-", "b32 b64"),
        ("atom", "global", "cas", "-", "b16"),
        ("atom red", "global", "add.noftz", "-", "f16 f16x2 bf16 bf16x2"),
        ("atom red", "global", "add", "v2 v4", "f32"),
        ("atom", "global", "add.noftz min.noftz max.noftz", "v2", "f16 bf16x2"),
        ("red", "global", "add.noftz", "v8", "bf16"),
    ):
        yield from (atomic(name, *words) for name, words in forms(*choices))
    for order in ("relaxed.cta", "acquire.gpu", "release.sys", "acq_rel.gpu"):
        yield atomic(f"atom.{order}.global.add.u32", "atom", "global", "add", "", "u32")
    # Every thread draws another ticket, so the tickets' squares have a known sum.
    text = """.reg .pred first; setp.eq.u32 first, %t, 0; @first st.shared.b64 [tile], 0; bar.sync 0;
        atom.shared.add.u32 %u, [tile], 1; mul.lo.u32 %u, %u, %u; red.shared.add.u32 [tile+4], %u;
        bar.sync 0; ld.shared.u32 d0, [tile+4];"""
    yield snippet("atom.shared.add.u32", text, "u32 =", lambda: sum(t * t for t in range(THREADS)))


def copy(name: str, size: int, extra: str, wait: str) -> Case:
    def model(low: int, high: int, length: int, is_ignored: int) -> tuple[int, int]:
        kept = {"": size, ", a2": length, ", a3": 0 if is_ignored else size}[extra]
        memory = (low | high << 64) % 256**kept - 256**size
        return memory, memory >> 64

    text = f"""{in_space(FILL, "global")} .reg .b32 s; mov.u32 s, tile; mad.lo.u32 s, %t, 16, s;
        st.shared.v2.b64 [s], {{-1, -1}}; bar.sync 0; {name} [s], [p+16], {size}{extra}; {wait}
        ld.shared.v2.b64 {{d0, d1}}, [s];"""
    return snippet(
        name,
        text,
        "b64 b64 = b64 b64 u32 pred",
        model,
        values=lambda r, _: (r.getrandbits(64), r.getrandbits(64), r.randint(0, size), r.getrandbits(1)),
    )


def copies() -> Iterator[Case]:
    for cache, size in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)):
        name = f"cp.async.{cache}.shared.global"
        yield copy(name, size, "", "cp.async.wait_all;")
        for extra in (", a2", ", a3"):
            yield copy(
                name, size, extra, "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;"
            )
    for wait in ("test_wait.shared.b64 done, [tile], state", "try_wait.parity.shared.b64 done, [tile], 0"):
        text = f"""{OWN["shared"]} .reg .pred done; .reg .b64 state;
            setp.eq.u32 done, %t, 0; @done mbarrier.init.shared.b64 [tile], {THREADS}; bar.sync 0;
            st.shared.b32 [p+8], a0; mbarrier.arrive.shared.b64 state, [tile];
            again: mbarrier.{wait}; @!done bra again;
            sub.u32 %u, {THREADS - 1}, %t; mov.u32 p, tile; mad.lo.u32 p, %u, 32, p;
            ld.shared.b32 d0, [p+8];"""
        yield Case(f"mbarrier.{wait.split()[0]}", text, ["b32"], ["b32"], lambda rows: rows[::-1])


def cases() -> Iterator[Case]:
    yield from (*accesses(), *addresses(), *atomics(), *copies())
