"""A serialised chain of pointwise steps, such as "mul(0.5); add($0); relu". It is parsed, never evaluated."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench._compat.dispatcher import constant_under_dynamo
from opbench.ops.common.products import ACTIVATIONS

MAX_STEPS = 64
MAX_CHARACTERS = 4096

# A step's name and arguments. A float is a number, and an int the index of an operand.
Step = tuple[str, tuple[int | float, ...]]

_WITH_OPERAND: dict[str, Any] = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **_WITH_OPERAND,
    **{name: function for name, function in ACTIVATIONS.items() if name != "none"},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "leaky_relu": torch.nn.functional.leaky_relu,
    "clamp": torch.clamp,
}
_ARGUMENTS = dict.fromkeys(_WITH_OPERAND, 1) | {"leaky_relu": 1, "clamp": 2}

_STEP = re.compile(r"(\w+)\s*(?:\(([^()]*)\))?", re.ASCII)
_OPERAND = re.compile(r"\$\d{1,3}", re.ASCII)
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


@constant_under_dynamo  # Dynamo runs it while tracing
def parse(text: str, operands: int) -> tuple[Step, ...]:
    """Parse the graph of a call with this many operands. ValueError names the step at fault."""
    if not isinstance(text, str):
        raise TypeError(f'graph must be text such as "add($0); relu", not {type(text).__name__}')
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"graph has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    return _parse(text, operands)


@functools.lru_cache(maxsize=256)
def _parse(text: str, operands: int) -> tuple[Step, ...]:
    parts = [part.strip() for part in text.split(";") if part.strip()]
    if len(parts) > MAX_STEPS:
        raise ValueError(f"graph has {len(parts)} steps; the limit is {MAX_STEPS}")
    steps = []
    for number, part in enumerate(parts, 1):
        try:
            steps.append(_step(part, operands))
        except ValueError as error:
            raise ValueError(f"graph, step {number} ({part[:40]!r}): {error}") from None
    used = {value for _, values in steps for value in values if isinstance(value, int)}
    if unused := set(range(operands)) - used:
        raise ValueError(f"graph never uses the operand ${min(unused)}")
    return tuple(steps)


def _step(text: str, operands: int) -> Step:
    if not (match := _STEP.fullmatch(text)):
        raise ValueError("a step is a name or name(arguments), and semicolons separate steps")
    name, inside = match[1], (match[2] or "").strip()
    if name not in _FUNCTIONS:
        raise ValueError(f"unknown step; there are: {', '.join(sorted(_FUNCTIONS))}")
    words, count = inside.split(",") if inside else [], _ARGUMENTS.get(name, 0)
    if len(words) != count:
        raise ValueError(f"{name} takes {count} argument{'' if count == 1 else 's'}, not {len(words)}")
    values = tuple(_argument(name, word.strip(), operands) for word in words)
    if name == "clamp" and values[0] > values[1]:
        raise ValueError("the lower bound is above the upper")
    return name, values


def _argument(name: str, word: str, operands: int) -> int | float:
    if name in _WITH_OPERAND and _OPERAND.fullmatch(word):
        if int(word[1:]) >= operands:
            raise ValueError(f"there is no operand {word}: the call has {operands}, counted from $0")
        return int(word[1:])
    if not _NUMBER.fullmatch(word):
        allowed = "a number or an operand such as $0" if name in _WITH_OPERAND else "a number"
        raise ValueError(f"{word[:40]!r} is not {allowed}")
    if math.fabs(float(word)) > torch.finfo(torch.float32).max:
        raise ValueError(f"{word[:40]} is too large for float32")
    return float(word)


def apply(steps: Sequence[Step], value: Tensor, operands: Sequence[Any]) -> Tensor:
    for name, arguments in steps:
        value = _FUNCTIONS[name](value, *(operands[a] if isinstance(a, int) else a for a in arguments))
    return value
