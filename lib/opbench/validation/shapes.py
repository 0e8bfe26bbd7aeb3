"""The shapes to probe, derived from an op's default dimensions."""

import math
import random
from collections.abc import Iterator, Mapping

Shape = dict[str, int]

# Odd sizes, even ones and multiples of 8, so that a factory with a narrow domain still accepts some.
_FULL = {
    "empty": (0,),
    "one": (1,),
    "odd": (2, 3, 6, 40, 100, 1000),
    "block": (15, 16, 17, 31, 33, 63, 65, 127, 128, 130, 255, 257, 513, 1024, 1025),
    "long": (2056, 4096, 4099, 16386),
}
_QUICK = {"empty": (0,), "one": (1,), "odd": (3,), "block": (34,), "long": (4104,)}
# Beyond 16-bit indices, the limit on a grid's y and z, and what half precision can accumulate.
_LONGEST = 1 << 17
_VOLUME = {"quick": 1 << 17, "full": 1 << 20}


def probe_shapes(defaults: Mapping[str, int], level: str, seed: int) -> Iterator[tuple[str, Shape]]:
    """(kind, shape): one dimension at a time, then several at once."""
    for kind, sizes in (_FULL if level == "full" else _QUICK).items():
        for name in defaults:
            for size in sizes:
                yield kind, resized(defaults, name, size, level)
    if level == "full":
        for name, default in defaults.items():
            yield "block", resized(defaults, name, 3 * default, level)
            yield "long", resized(defaults, name, multiple_above(default, _LONGEST), level)
    if len(defaults) > 1:
        yield "one", dict.fromkeys(defaults, 1)
        yield from (("mixed", shape) for shape in _mixed(defaults, level, seed))


def large_batch(defaults: Mapping[str, int], level: str) -> Shape:
    """The first dimension at a size for which kernels often change their algorithm."""
    size = 256 if level == "full" else 32
    return {name: multiple_above(default, size) for name, default in list(defaults.items())[:1]}


def multiple_above(default: int, size: int) -> int:
    """A multiple of the default, which keeps whatever divisibility the factory asks for."""
    return (size // max(default, 1) + 1) * max(default, 1)


def resized(defaults: Mapping[str, int], name: str, size: int, level: str) -> Shape:
    """The defaults with one size changed, and the others halved as far as the volume calls for."""
    shape = {**defaults, name: size}
    while volume(shape) > _VOLUME[level] * 1.01:
        largest = max((other for other in shape if other != name), key=shape.__getitem__, default=None)
        if largest is None or shape[largest] <= 4:
            break
        shape[largest] //= 2
    return shape


def _mixed(defaults: Mapping[str, int], level: str, seed: int) -> Iterator[Shape]:
    yield {name: default + 1 + default % 2 for name, default in defaults.items()}
    if level == "quick":
        return
    side = min(257, int((_VOLUME[level] / 4) ** (1 / len(defaults))))
    # Equal sizes expose code that tells axes apart by their size.
    yield dict.fromkeys(defaults, min(side, 32))
    yield dict.fromkeys(defaults, side)
    chance = random.Random(seed)
    for _ in range(3):
        yield {name: chance.randint(2, max(side, 2)) for name in defaults}
    yield {name: default * chance.randint(2, 3) for name, default in defaults.items()}


def stressed(shape: Mapping[str, int], defaults: Mapping[str, int]) -> str:
    """The one dimension that a derived shape tries, or "". As one grows large, the others are halved."""
    changed = [name for name, size in shape.items() if size != defaults.get(name)]
    tried = [name for name in changed if shape[name] > defaults.get(name, 0)] or changed
    return tried[0] if len(tried) == 1 else ""


def volume(shape: Mapping[str, int]) -> int:
    return math.prod(max(size, 1) for size in shape.values())
