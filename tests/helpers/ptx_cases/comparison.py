"""Comparison and selection."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ptx_cases.harness import Case, elementwise, forms, instruction, snippet
from ptx_cases.values import flushed, parts

ORDERED = "eq ne lt le gt ge"
OF_FLOATS = ORDERED + " equ neu ltu leu gtu geu num nan"
TYPES = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64"


def comparison(test: str, flush: str, t: str) -> Callable[..., Any]:
    def model(a: float, b: float) -> bool:
        if flush:
            a, b = flushed(a, parts(t)[0]), flushed(b, parts(t)[0])
        if math.isnan(a) or math.isnan(b):
            return test == "nan" or test.endswith("u")
        if test in ("num", "nan"):
            return test == "num"
        return getattr(operator, {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(test, test[:2]))(a, b)

    return elementwise(t, model)


def setp(name: str, test: str, join: str, flush: str, t: str) -> Case:
    compare, count = comparison(test, flush, t), 1 if t in ("f16", "bf16") else 2

    def model(a: Any, b: Any, c: int = 0) -> Any:
        outcome = compare(a, b)
        outcomes = outcome if isinstance(outcome, tuple) else (outcome, not outcome)
        if join:
            outcomes = tuple(getattr(operator, f"__{join}__")(each, not c) for each in outcomes)
        return outcomes if count == 2 else outcomes[0]

    text = f"{name} {'d0|d1' if count == 2 else 'd0'}, a0, a1{', !a2' * bool(join)};"
    return snippet(name, text, f"{'pred ' * count} = {t} {t} {'pred' * bool(join)}", model)


def set_(name: str, test: str, join: str, flush: str, d: str, t: str) -> Case:
    compare, truth = comparison(test, flush, t), 1.0 if "f" in d else -1

    def model(a: Any, b: Any, c: int = 1) -> Any:
        return elementwise(t, lambda outcome: truth if outcome and c else 0)(compare(a, b))

    result = "u16x2" if "x" in t and "x" not in d else d
    return instruction(name, f"{result} = {t} {t} {'pred' * bool(join)}", model)


def cases() -> Iterator[Case]:
    for choices in (
        ("eq ne", "-", "-", "b16 b32 b64"),
        (ORDERED, "-", "-", "s16 s32 s64"),
        (ORDERED + " lo ls hi hs", "-", "-", "u16 u32 u64"),
        (OF_FLOATS, "-", "-", "f32 f64 f16 bf16x2"),
        ("eq ltu", "-", "- ftz", "f16x2"),
        ("eq ltu", "-", "ftz", "f32 f16"),
        ("lt", "and or xor", "-", "s32 f32 bf16 f16x2"),
    ):
        yield from (setp(name, *words[1:]) for name, words in forms("setp", *choices))
    for choices in (
        ("ne", "-", "-", "u32 s32 f32 f16", "b16 u32 s64 f32 f64"),
        ("leu", "- and", "- ftz", "u32 f32", "f32"),
        ("gt", "-", "- ftz", "u16 s32 f16", "f16"),
        ("gt", "-", "-", "s16 u32", "bf16"),
        ("gt", "-", "-", "bf16", "s32 f32 f16"),
        ("geu", "- and", "- ftz", "f16x2 u32", "f16x2"),
        ("lt", "-", "-", "bf16x2 s32", "bf16x2"),
    ):
        yield from (set_(name, *words[1:]) for name, words in forms("set", *choices))
    yield snippet(
        "setp.lt.s32 that writes its guard",
        "mov.pred d0, a2; mov.pred d1, 0; @d0 setp.lt.s32 d0|d1, a0, a1;",
        "pred pred = s32 s32 pred",
        lambda a, b, guard: (guard and a < b, guard and a >= b),
    )
    for t in TYPES.split():
        yield instruction(f"selp.{t}", f"{t} = {t} {t} pred", lambda a, b, c: a if c else b)
    for name, (_, flush, t, c) in (
        *forms("slct", "-", TYPES, "s32 f32"),
        *forms("slct", "ftz", "b32", "f32"),
    ):
        is_first = comparison("ge", flush, c)
        text = f"{name} d0, a1, a2, a0;"
        yield snippet(name, text, f"{t} = {c} {t} {t}", lambda c, a, b, f=is_first: a if f(c, 0) else b)
