"""PTX's types in Python: a value is an int, a float, or for a type such as f16x2 a tuple, lowest first."""

import functools
import itertools
import math
import random
from fractions import Fraction
from typing import Any, NamedTuple


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    least_exponent: int  # of a normal value
    largest: float


FORMATS = {
    "f64": Format(11, 52, -1022, (2 - 2**-52) * 2.0**1023),
    "f32": Format(8, 23, -126, (2 - 2**-23) * 2.0**127),
    "tf32": Format(8, 10, -126, (2 - 2**-10) * 2.0**127),  # held as an f32
    "bf16": Format(8, 7, -126, (2 - 2**-7) * 2.0**127),
    "f16": Format(5, 10, -14, 65504.0),
    "e5m2": Format(5, 2, -14, 57344.0),
    "e4m3": Format(4, 3, -6, 448.0),
}
ROUNDINGS = ("rn", "rz", "rm", "rp")


@functools.cache
def parts(kind: str) -> tuple[str, int]:
    element, _, count = kind.partition("x")
    return element, int(count or 1)


@functools.cache
def width(kind: str) -> int:
    element, count = parts(kind)
    return count * ({"pred": 1, "e4m3": 8, "e5m2": 8}.get(element) or int(element.lstrip("bfstu")))


def limits(kind: str) -> tuple[int, int]:
    low = -(1 << width(kind) - 1) if kind[0] == "s" else 0
    return low, low + (1 << width(kind)) - 1


def clamp(value: Any, kind: str) -> int:
    low, high = limits(kind)
    return max(low, min(high, value))


def decode(bits: int, kind: str) -> Any:
    """The value in the low bits."""
    element, count = parts(kind)
    size = width(element)
    if count > 1:
        return tuple(decode(bits >> i * size, element) for i in range(count))
    bits &= (1 << size) - 1
    if kind not in FORMATS:
        return bits - (bits >> size - 1 << size) if kind[0] == "s" else bits
    exponent_bits, mantissa_bits, least, _ = FORMATS["f32" if kind == "tf32" else kind]
    exponent, mantissa = divmod(bits % (1 << size - 1), 1 << mantissa_bits)
    if exponent == (1 << exponent_bits) - 1 and (kind != "e4m3" or mantissa == 7):
        value = math.nan if mantissa else math.inf
    else:
        significand = mantissa + (bool(exponent) << mantissa_bits)
        value = math.ldexp(significand, max(exponent - 1, 0) + least - mantissa_bits)
    return math.copysign(value, -(bits >> size - 1) or 1)


def encode(value: Any, kind: str) -> int:
    """The bits of an integer, or of a finite float that the type holds."""
    element, count = parts(kind)
    if count > 1:
        return sum(encode(each, element) << i * width(element) for i, each in enumerate(value))
    if kind not in FORMATS:
        return value % (1 << width(kind))
    _, mantissa_bits, least, _ = FORMATS["f32" if kind == "tf32" else kind]
    exponent = max(math.frexp(value)[1] - 1, least) if value else least
    magnitude = (exponent - least << mantissa_bits) + int(math.ldexp(abs(value), mantissa_bits - exponent))
    return magnitude | is_negative(value) << width(kind) - 1


def is_negative(value: float) -> bool:
    return math.copysign(1, value) < 0


def rounded(exact: Fraction | float, kind: str, mode: str = "rn") -> float:
    """IEEE 754's rounding. The mode "rna" takes ties away from zero."""
    if not exact or (isinstance(exact, float) and not math.isfinite(exact)):
        return float(exact)
    _, mantissa_bits, least, largest = FORMATS[kind]
    top, bottom = abs(exact).as_integer_ratio()
    exponent = top.bit_length() - bottom.bit_length()
    exponent -= top << max(-exponent, 0) < bottom << max(exponent, 0)
    step = max(exponent, least) - mantissa_bits
    divisor = bottom << max(step, 0)
    steps, rest = divmod(top << max(-step, 0), divisor)
    is_outward = mode == ("rm" if exact < 0 else "rp")
    if mode in ("rn", "rna"):
        steps += 2 * rest > divisor or (2 * rest == divisor and (mode == "rna" or steps % 2))
    else:
        steps += is_outward and rest > 0
    value = math.inf if steps.bit_length() + step > 1024 else math.ldexp(steps, step)
    if value > largest:
        value = math.inf if is_outward or mode in ("rn", "rna") else largest
    return -value if exact < 0 else value


def flushed(value: float, kind: str) -> float:
    return math.copysign(0, value) if abs(value) < 2.0 ** FORMATS[kind].least_exponent else value


def saturated(value: float) -> float:
    return min(value, 1.0) if value > 0 else 0.0


def rectified(value: float) -> float:
    return 0.0 if value <= 0 else value


def ulp(value: float, kind: str) -> float:
    _, mantissa_bits, least, _ = FORMATS[kind]
    return 2.0 ** (max(math.frexp(value)[1] - 1 if value else least, least) - mantissa_bits)


@functools.cache
def _edges(kind: str) -> list[int]:
    """The bits of a type's edge values, of which the first twelve matter most."""
    size = width(kind)
    top = 1 << size - 1
    if kind not in FORMATS:
        powers = [(1 << n) + d for n in (3, 4, 5, 6, 7, 8, 15, 16, 23, 24, 31, 32, 53) for d in (-1, 0, 1)]
        first = [0, 1, -1, top, top - 1, top + 1, 2, -2, size - 1, size, size + 1, 255]
        return [value % (2 * top) for value in (*first, *powers, *(-power for power in powers))]
    _, mantissa_bits, _, largest = FORMATS[kind]
    most, one = encode(largest, kind), encode(1.0, kind)
    values = [0.5, 1.5, 2.5, 127.5, 255.5, 464, 65520, 32767.5, 2.0**31, 2.0**32, 2.0**63, 2.0**64]
    for name, other in FORMATS.items():  # where narrower formats overflow and underflow
        tiny = ulp(0, name)
        values += [other.largest + ulp(other.largest, name) / 2, tiny / 2, tiny * 1.5]
    near = [encode(rounded(value, kind), kind) for value in values if 0 < rounded(value, kind) < largest]
    rest = [top - 1, 1 << mantissa_bits, (1 << mantissa_bits) - 1, one - 1, one + 1, *near]
    rest += [bits - 1 for bits in near]
    return [bits | sign for bits in (0, 1, one, most, most + 1, *rest) for sign in (0, top)]


def _random_bits(kind: str, generator: random.Random) -> int:
    element, count = parts(kind)
    size = width(element)
    if count > 1:
        return sum(_random_bits(element, generator) << i * size for i in range(count))
    bits, way = generator.getrandbits(size), generator.randrange(6)
    if way == 0:
        return generator.choice(_edges(kind))
    if way == 1 or size == 1:
        return bits
    if kind in FORMATS:  # near 1, so that sums overlap
        exponent_bits, mantissa_bits, least, _ = FORMATS[kind]
        exponent = 1 - least + generator.randint(-6, 6 if way < 5 else min(-least, 66))
        bits = bits & ~((1 << exponent_bits) - 1 << mantissa_bits) | exponent << mantissa_bits
    elif way < 4:
        bits = (bits >> generator.randrange(size)) * generator.choice((1, -1)) % (1 << size)
    if way % 2:  # a tie in some narrower format
        ties = [width(kind) - 1 - p for p in (8, 11, 24, 53)]
        if kind in FORMATS:
            ties = [FORMATS[kind].mantissa_bits - 1 - other.mantissa_bits for other in FORMATS.values()]
        place = generator.choice([tie for tie in ties if tie >= 0] or [0])
        bits = (bits >> place | 1) << place
    return bits


@functools.cache
def operands(kinds: tuple[str, ...], count: int) -> list[tuple[int, ...]]:
    """Seeded rows of bits: edge values against each other, then random values."""
    generator = random.Random(" ".join(kinds))
    rows = [[_random_bits(kind, generator) for kind in kinds] for _ in range(count)]
    edges = [_edges(parts(kind)[0])[: 12 if len(kinds) > 1 else None] for kind in kinds[:2]]
    for row, chosen in zip(rows[: count // 2], itertools.product(*edges), strict=False):
        for i, bits in enumerate(chosen):
            size = width(parts(kinds[i])[0])
            row[i] = row[i] >> size << size | bits
    return [tuple(row) for row in rows]
