"""Float arithmetic in every format: exact models, and the manual's bounds for approximate instructions."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ptx_cases.harness import Case, Near, elementwise, forms, instruction
from ptx_cases.values import FORMATS, flushed, is_negative, parts, rectified, rounded, saturated, ulp

ROUNDED = "rn rz rm rp"


def fma(kind: str, mode: str, a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    if exact := Fraction(a) * Fraction(b) + Fraction(c):
        return rounded(exact, kind, mode)
    signs = (is_negative(a) != is_negative(b), is_negative(c))
    return -0.0 if (any(signs) if mode == "rm" else all(signs)) else 0.0


def add(kind: str, mode: str, a: float, b: float) -> float:
    return fma(kind, mode, a, 1.0, b)


def multiply(kind: str, mode: str, a: float, b: float) -> float:
    return rounded(Fraction(a) * Fraction(b), kind, mode) if is_ordinary(a, b) else a * b


def divide(kind: str, mode: str, a: float, b: float) -> float:
    return rounded(Fraction(a) / Fraction(b), kind, mode) if is_ordinary(a, b) else in_double(np.divide, a, b)


def root(kind: str, mode: str, a: float) -> float:
    if not 0 < a < math.inf:
        return in_double(np.sqrt, a)
    square = int(Fraction(a) * 4**600)
    floor = math.isqrt(square)
    return rounded(Fraction(2 * floor + (floor * floor < square), 2**601), kind, mode)


def is_ordinary(*values: float) -> bool:
    return all(value and math.isfinite(value) for value in values)


def in_double(function: Callable[..., Any], *values: float) -> float:
    with np.errstate(all="ignore"):
        return float(function(*values))


ARITHMETIC: dict[str, tuple[int, Callable[..., float]]] = {  # the number of operands, and the model
    "add": (2, add),
    "sub": (2, lambda kind, mode, a, b: add(kind, mode, a, -b)),
    "mul": (2, multiply),
    "fma": (3, fma),
    "mad": (3, fma),
    "div": (2, divide),
    "rcp": (1, lambda kind, mode, a: divide(kind, mode, 1.0, a)),
    "sqrt": (1, root),
}


def extreme(opcode: str, keeps_nan: str, xorsign: str, a: float, b: float) -> float:
    numbers = [abs(x) if xorsign else x for x in (a, b) if not math.isnan(x)]
    if len(numbers) < (2 if keeps_nan else 1):
        return math.nan
    value = (min if opcode == "min" else max)(numbers, key=lambda x: (x, not is_negative(x)))
    return -value if xorsign and is_negative(a) != is_negative(b) else value


def float_case(name: str, count: int, model: Callable[..., Any], **options: Any) -> Case:
    """An instruction on the float type that its name ends in. Adds .ftz, .sat and .relu to the model."""
    *modifiers, t = name.split(".")
    kind = parts(t)[0]

    def modified(*operands: float) -> Any:
        if "ftz" not in modifiers:
            value = model(*operands)
        elif isinstance(value := model(*(flushed(each, kind) for each in operands)), float):
            value = flushed(value, kind)
        return saturated(value) if "sat" in modifiers else rectified(value) if "relu" in modifiers else value

    return instruction(name, f"{t} = {f'{t} ' * count}", elementwise(t, modified), **options)


def exact_cases() -> Iterator[Case]:
    for choices in (
        ("add sub mul", "- " + ROUNDED, "- ftz", "- sat", "f32"),
        ("fma mad", ROUNDED, "- ftz", "- sat", "f32"),
        ("div rcp sqrt", ROUNDED, "- ftz", "f32"),
        ("add sub mul", "-", "f64"),
        (" ".join(ARITHMETIC), ROUNDED, "f64"),
        ("add sub mul", "-", "f16 f16x2 bf16 bf16x2"),
        ("add sub mul", "rn", "- ftz", "- sat", "f16 f16x2"),
        ("add sub mul", "rn", "bf16 bf16x2"),
        ("fma", "rn", "- ftz", "- sat relu", "f16 f16x2"),
        ("fma", "rn", "- relu", "bf16 bf16x2"),
    ):
        for name, (opcode, mode, *_, t) in forms(*choices):
            count, model = ARITHMETIC[opcode]
            yield float_case(name, count, partial(model, parts(t)[0], mode or "rn"))
    # The product is a tie, which an addend far below it decides: rounding twice would lose that.
    for t, tiny in (("f16", 2.0**-24), ("bf16", 2.0**-100)):
        step = ulp(256, t)
        yield float_case(
            f"fma.rn.{t}",
            3,
            partial(fma, t, "rn"),
            values=lambda r, _, step=step, tiny=tiny: (
                256 + step * r.randrange(1, 40, 2),
                1.5,
                r.choice((tiny, -tiny, 0)),
            ),
        )
    for flush, types in (("- ftz", "f32 f16 f16x2"), ("-", "bf16 bf16x2"), ("-", "f64")):
        for name, (opcode, *_) in forms("abs neg", flush, types):
            yield float_case(name, 1, abs if opcode == "abs" else lambda a: -a)
        extras = ("-", "-") if types == "f64" else ("- NaN", "- xorsign.abs")
        for name, (opcode, _, keeps_nan, xorsign, _) in forms("min max", flush, *extras, types):
            yield float_case(name, 2, partial(extreme, opcode, keeps_nan, xorsign))
    for t in ("f32", "f64"):
        yield float_case(f"copysign.{t}", 2, lambda a, b: math.copysign(b, a))
        least = 2.0 ** FORMATS[t].least_exponent
        for test, model in {
            "finite": math.isfinite,
            "infinite": math.isinf,
            "number": lambda a: not math.isnan(a),
            "notanumber": math.isnan,
            "normal": lambda a, least=least: a == 0 or least <= abs(a) < math.inf,
            "subnormal": lambda a, least=least: 0 < abs(a) < least,
        }.items():
            yield instruction(f"testp.{test}.{t}", f"pred = {t}", model)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"sqrt": np.sqrt, "ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh},
    **{"rcp": np.reciprocal, "div": np.divide, "rsqrt": lambda a: 1 / np.sqrt(a)},
}


def bound(name: str, exact: float, a: float) -> float | None:
    """The most error that the manual allows."""
    opcode, *_, t = name.split(".")
    kind = parts(t)[0]
    if kind == "f64":  # the manual gives no bound, but the format that the .ftz forms compute in
        return abs(exact) * (2**-18 if "ftz" in name else 2**-50)
    if kind != "f32" and opcode == "tanh":
        return 2**-10.987 if kind == "f16" else 2**-8
    if kind != "f32":
        return max(abs(exact) * (2**-9.9 if kind == "f16" else 2**-7), ulp(0, kind))
    if opcode in ("sin", "cos"):
        return 2**-20.5 if abs(a) <= 2 * math.pi else 2**-14.7 if abs(a) <= 100 * math.pi else None
    if opcode == "lg2":
        return 2**-22 * (1 if 0.5 < a < 2 else abs(exact))
    if opcode in ("sqrt", "rsqrt", "tanh"):
        return abs(exact) * 2 ** {"sqrt": -23, "rsqrt": -22.9, "tanh": -11}[opcode]
    return ulp(exact, kind) * {"rcp": 1, "div": 2, "ex2": 2.5}[opcode]  # ex2: 2 from the rounded result


def approximation(name: str, *operands: float) -> Near | float | None:
    kind = parts(name.rpartition(".")[2])[0]
    exact = in_double(FUNCTIONS[name.partition(".")[0]], *operands)
    if name.startswith("div.approx") and 2**126 < abs(operands[1]) < math.inf:
        return operands[0] * math.copysign(0, operands[1])
    if not is_ordinary(*operands) or math.isnan(exact) or abs(exact) > 2 * FORMATS[kind].largest:
        return rounded(exact, kind)
    error = bound(name, exact, operands[0])
    if error is None or not abs(exact) + error <= FORMATS[kind].largest:
        return None
    least = 2.0 ** FORMATS[kind].least_exponent
    if "ftz" in name and abs(exact) - error < least and not name.startswith(("sin", "cos", "lg2")):
        return math.copysign(0, exact) if abs(exact) + error < least else None
    return Near(exact, error)


def approximate_cases() -> Iterator[Case]:
    for choices in (
        ("rcp sqrt rsqrt ex2 lg2 sin cos div", "approx", "- ftz", "f32"),
        ("div", "full", "- ftz", "f32"),
        ("tanh", "approx", "f32 f16 f16x2 bf16 bf16x2"),
        ("ex2", "approx", "f16 f16x2 ftz.bf16 ftz.bf16x2"),
        ("rcp.approx.ftz rsqrt.approx.ftz rsqrt.approx", "f64"),
    ):
        for name, (opcode, *_) in forms(*choices):
            yield float_case(name, 1 + (opcode == "div"), partial(approximation, name))


def cases() -> Iterator[Case]:
    yield from (*exact_cases(), *approximate_cases())
