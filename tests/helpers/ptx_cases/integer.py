"""Integer arithmetic, with and without carries."""

import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial

from ptx_cases.harness import Case, elementwise, forms, instruction, registers, snippet
from ptx_cases.values import clamp, decode, width

TYPES = "u16 s16 u32 s32 u64 s64"


def quotient(a: int, b: int) -> int | None:
    return int(Fraction(a, b)) if b else None


def remainder(a: int, b: int) -> int | None:
    return a - b * int(Fraction(a, b)) if b else None


BINARY = {"add": operator.add, "sub": operator.sub, "min": min, "max": max, "div": quotient, "rem": remainder}


def multiply_add(shift: int, a: int, b: int, c: int = 0) -> int:
    return (a * b >> shift) + c


def multiply_24(part: str, kind: str, a: int, b: int, c: int = 0) -> int:
    a, b = decode(a, kind[0] + "24"), decode(b, kind[0] + "24")
    return multiply_add(16 if part == "hi" else 0, a, b, c)


def saturating(model: Callable[..., int]) -> Callable[..., int]:
    return lambda *operands: clamp(model(*operands), "s32")


def rectifying(model: Callable[..., int]) -> Callable[..., int]:
    return lambda *operands: max(model(*operands), 0)


def dot(first: int, a: tuple[int, ...], b: tuple[int, ...], c: int) -> int:
    return c + sum(x * b[first + i] for i, x in enumerate(a))


def distances(adds: str, a: tuple[int, ...], b: tuple[int, ...], c: int) -> int | list[int]:
    each = [abs(x - y) for x, y in zip(a, b, strict=True)]
    return c + sum(each) if adds else each


def carried(name: str, words: list[str]) -> Case:
    """An instruction between one that sets the carry flag from its last input, and one that reads it."""
    opcode, part, carries_out, kind = words
    size, count, step = width(kind), 3 if part else 2, "sub" if opcode.startswith("sub") else "add"

    def model(*operands: int) -> tuple[int, int]:
        *terms, carry = operands
        if part:
            terms = [multiply_add(size if part == "hi" else 0, *terms[:2]), terms[2]]
        a, b = (term % 2**size for term in terms)
        b += carry if opcode.endswith("c") else 0
        total = a - b if step == "sub" else a + b
        flag = not 0 <= total < 2**size if carries_out else carry
        return total, -flag if step == "sub" else flag

    text = f"""selp.b32 %u, 1, 0, a{count}; {step}.cc.u32 %u, {0 if step == "sub" else -1}, %u;
        {name} d0, {registers("a", count)}; {step}c.u32 d1, 0, 0;"""
    return snippet(name, text, f"{kind} s32 = {f'{kind} ' * count} pred", model)


def cases() -> Iterator[Case]:
    for name, (opcode, t) in (*forms(" ".join(BINARY), TYPES), *forms("add min max", "u16x2 s16x2")):
        yield instruction(name, f"{t} = {t} {t}", elementwise(t, BINARY[opcode]))
    for name, (opcode, _) in forms("add sub", "sat.s32"):
        yield instruction(name, "s32 = s32 s32", saturating(BINARY[opcode]))
    for name, (opcode, _, t) in forms("min max", "relu", "s32 s16x2"):
        yield instruction(name, f"{t} = {t} {t}", elementwise(t, rectifying(BINARY[opcode])))
    for name, (opcode, t) in forms("abs neg", "s16 s32 s64"):
        yield instruction(name, f"{t} = {t}", getattr(operator, opcode))
    for name, (_, t) in forms("sad", TYPES):
        yield instruction(name, f"{t} = {t} {t} {t}", lambda a, b, c: c + abs(a - b))
    for name, (opcode, part, t) in (
        *forms("mul mad", "lo hi", TYPES),
        *forms("mul mad", "wide", "u16 s16 u32 s32"),
    ):
        d = f"{t[0]}{2 * width(t)}" if part == "wide" else t
        signature = f"{d} = {t} {t} {d * (opcode == 'mad')}"
        yield instruction(name, signature, partial(multiply_add, width(t) * (part == "hi")))
    for name, (opcode, part, t) in forms("mul24 mad24", "lo hi", "u32 s32"):
        yield instruction(name, f"{t} = {t} {t} {t * (opcode == 'mad24')}", partial(multiply_24, part, t))
    yield instruction("mad.hi.sat.s32", "s32 = s32 s32 s32", saturating(partial(multiply_add, 32)))
    yield instruction("mad24.hi.sat.s32", "s32 = s32 s32 s32", saturating(partial(multiply_24, "hi", "s32")))
    for name, (opcode, a, b) in forms("dp4a dp2a.lo dp2a.hi", "u32 s32", "u32 s32"):
        signature = f"s32 = {a[0]}{'8x4' if opcode == 'dp4a' else '16x2'} {b[0]}8x4 s32"
        yield instruction(name, signature, partial(dot, 2 * opcode.endswith("hi")))
    for name, (opcode, t, adds) in forms("vabsdiff2 vabsdiff4", "u32.u32.u32 s32.s32.s32", "- add"):
        t = t[0] + ("16x2" if opcode == "vabsdiff2" else "8x4")
        yield instruction(name, f"{'u32' if adds else t} = {t} {t} u32", partial(distances, adds))
    # Unlike the manual's, the flag in ptxas's machine code is clear after a borrow.
    for name, first, model in (
        ("addc.u32", "sub", lambda a, b: a >= b),
        ("subc.u32", "add", lambda a, b: (a + b >> 32) - 1),
    ):
        text = f"{first}.cc.u32 %u, a0, a1; {name} d0, 0, 0;"
        yield snippet(f"{name} after {first}.cc", text, "s32 = u32 u32", model)
    words = "u32 s32 u64 s64"
    for choices in (
        ("add sub", "-", "cc", words),
        ("addc subc", "-", "- cc", words),
        ("mad", "lo hi", "cc", words),
        ("madc", "lo hi", "- cc", words),
    ):
        yield from (carried(*form) for form in forms(*choices))
