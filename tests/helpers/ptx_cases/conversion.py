"""cvt."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from ptx_cases.harness import Case, elementwise, forms, instruction
from ptx_cases.values import (
    FORMATS,
    clamp,
    decode,
    flushed,
    limits,
    parts,
    rectified,
    rounded,
    saturated,
    width,
)

INTEGERS = "u8 s8 u16 s16 u32 s32 u64 s64"
ROUNDED, TO_WHOLE = "rn rz rm rp", "rni rzi rmi rpi"
WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}


def convert(modifiers: list[str], to: str, source: str, value: Any) -> Any:
    whole = next((WHOLE[word] for word in modifiers if word in WHOLE), None)
    if source not in FORMATS:
        value = decode(value, source)
    elif "ftz" in modifiers and source == "f32":
        value = flushed(value, source)
    if whole and math.isfinite(value):
        value = math.copysign(whole(value), value) if to in FORMATS else whole(value)
    if to not in FORMATS:
        if math.isnan(value):
            return decode(1 << width(to) - 1, to) if source == "f64" or width(to) == 64 else 0
        return clamp(value, to) if whole or "sat" in modifiers else decode(value, to)
    value = rounded(value, to, next((word for word in modifiers if word in (*ROUNDED.split(), "rna")), "rn"))
    if "ftz" in modifiers and to == "f32":
        value = flushed(value, to)
    if "satfinite" in modifiers and math.isinf(value):
        value = math.copysign(FORMATS[to].largest, value)
    return saturated(value) if "sat" in modifiers else rectified(value) if "relu" in modifiers else value


def cvt(name: str, register: int = 16) -> Case:
    """Integers that are narrower than `register` bits are held in registers of that size."""
    *modifiers, to, source = name.split(".")
    model = partial(convert, modifiers, parts(to)[0], parts(source)[0])
    d, a = (t if parts(t)[0] in FORMATS else f"{t[0]}{max(width(t), register)}" for t in (to, source))
    if parts(to)[1] > parts(source)[1]:
        return instruction(name, f"{d} = {a} {a}", lambda high, low: (model(low), model(high)))
    return instruction(name, f"{d} = {a}", elementwise(to, model))


def pack(kind: str, a: int, b: int, c: int = 0) -> int:
    size = 2 ** width(kind)
    return (c * size + clamp(a, kind) % size) * size + clamp(b, kind) % size


def cases() -> Iterator[Case]:
    for choices in (
        (INTEGERS, INTEGERS),
        (TO_WHOLE, INTEGERS, "f32 f64 f16"),
        (TO_WHOLE, "s16 u32 s64", "bf16"),
        ("rmi rpi", "ftz", "- sat", "s32 u64", "f32"),
        (ROUNDED, "f32 f64 f16", INTEGERS),
        (ROUNDED, "bf16", "s16 u32 s32 u64 s64"),
        ("rn", "sat", "f16 f32 f64", "s32"),
        (ROUNDED, "- sat", "f16.f32 f32.f64"),
        (ROUNDED, "ftz", "- sat", "f32.f64"),
        ("rn rz", "ftz", "- sat", "f16.f32"),  # ptxas drops .ftz here, which shows with .rm and .rp
        (ROUNDED, "f16.f64 bf16.f64 bf16.f32 bf16.f16 f16.bf16"),
        ("- ftz", "- sat", "f32.f16 f32.f32 f64.f32"),
        ("f64.f16 f64.bf16 f32.bf16 ftz.f32.bf16 sat.f64.f64 sat.f16.f16",),
        (TO_WHOLE, "f16.f16 bf16.bf16 f32.f32 ftz.f32.f32 sat.f32.f32 f64.f64"),
        ("rn rz", "relu satfinite relu.satfinite", "f16 bf16", "f32"),
        ("rn rz", "- relu", "- satfinite", "f16x2 bf16x2", "f32"),
        ("rna rna.satfinite rn rz rn.relu rz.relu", "tf32.f32"),
        ("rn.satfinite", "- relu", "e4m3x2 e5m2x2", "f32 f16x2"),
        ("rn", "- relu", "f16x2", "e4m3x2 e5m2x2"),
    ):
        yield from (cvt(name) for name, _ in forms("cvt", *choices))
    for name, (_, to, source) in forms("cvt.sat", INTEGERS, INTEGERS):
        if any(clamp(limit, to) != limit for limit in limits(source)):
            yield cvt(name)
    for name in (
        "cvt.s8.u32",
        "cvt.u16.s8",
        "cvt.s32.s16",
        "cvt.u32.s32",
        "cvt.rzi.s16.f32",
        "cvt.rn.f32.s32",
    ):
        yield from (cvt(name, 32), cvt(name, 64))
    for t in ("u16", "s16"):
        yield instruction(f"cvt.pack.sat.{t}.s32", "u32 = s32 s32", partial(pack, t))
    for t in ("u8", "s8", "u4", "s4", "u2", "s2"):
        yield instruction(f"cvt.pack.sat.{t}.s32.b32", "u32 = s32 s32 b32", partial(pack, t))
