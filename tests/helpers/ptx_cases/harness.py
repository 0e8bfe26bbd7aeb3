"""Wrap a few PTX instructions in a kernel, run it, and compare what its threads get with a model."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opbench.jit.emulator.ptx import Module
from opbench.jit.emulator.spans import Span
from opbench.jit.geometry import Geometry
from ptx_cases.values import decode, encode, operands, parts, width

THREADS = 288
Rows = Sequence[Any]  # an item for each thread


class Near(NamedTuple):
    """A result that may be off by `bound`. A model gives None for one that is unspecified."""

    value: float
    bound: float


@dataclass
class Case:
    """`text` reads the registers a0, a1, ... and writes d0, d1, ..., whose types are `inputs` and `outputs`.

    It may use %t, the thread's index, and the arrays `heap` in global memory and `tile` in shared memory.
    """

    name: str
    text: str
    outputs: Sequence[str]
    inputs: Sequence[str]
    model: Callable[[Rows], Rows]  # from each thread's inputs to each thread's outputs
    values: Callable[[random.Random, int], Sequence[Any]] | None = None  # a thread's inputs, if not just any
    block: tuple[int, int, int] = (THREADS, 1, 1)
    declarations: str = ""

    @functools.cached_property
    def bits(self) -> list[tuple[int, ...]]:
        if not self.values:
            return operands(tuple(self.inputs), math.prod(self.block))
        generator = random.Random(self.name)
        rows = [self.values(generator, thread) for thread in range(math.prod(self.block))]
        return [tuple(map(encode, row, self.inputs)) for row in rows]

    @property
    def geometry(self) -> Geometry:
        return Geometry((1, 1, 1), self.block, 0)

    def operands(self) -> Rows:
        return [tuple(map(_decode, row, self.inputs)) for row in self.bits]

    def memory(self) -> np.ndarray:
        """Eight bytes for each input and output of each thread. Unused bits are not zero."""
        memory = np.zeros((len(self.bits), len(self.inputs) + len(self.outputs)), np.uint64)
        unused = [0xA5C3_A5C3_A5C3_A5C3 >> width(kind) << width(kind) for kind in self.inputs]
        memory[:, : len(self.inputs)] = np.array(self.bits, np.uint64) | np.array(unused, np.uint64)
        return memory

    def results(self, memory: np.ndarray) -> Rows:
        return [tuple(map(_decode, row, self.outputs)) for row in memory[:, len(self.inputs) :].tolist()]


_decode = functools.lru_cache(1 << 16)(decode)


def each(model: Callable[..., Any], outputs: int = 1) -> Callable[[Rows], Rows]:
    """The model of a block, from that of one thread."""
    return lambda rows: [model(*row) if outputs > 1 else (model(*row),) for row in rows]


def snippet(name: str, text: str, signature: str, model: Callable[..., Any], **options: Any) -> Case:
    """A case whose threads are independent. `signature` is such as "u32 pred = u32 u32"."""
    outputs, inputs = (side.split() for side in signature.split("="))
    return Case(name, text, outputs, inputs, each(model, len(outputs)), **options)


def instruction(name: str, signature: str, model: Callable[..., Any], **options: Any) -> Case:
    """A case of one instruction with one output."""
    text = f"{name} d0, {registers('a', len(signature.split()) - 2)};"
    return snippet(name, text, signature, model, **options)


def registers(letter: str, count: int, first: int = 0) -> str:
    return ", ".join(f"{letter}{i}" for i in range(first, first + count))


def elementwise(kind: str, model: Callable[..., Any]) -> Callable[..., Any]:
    """The model for a type that may be packed, from that for one element."""
    return model if parts(kind)[1] == 1 else lambda *packed: tuple(map(model, *packed))


def forms(*choices: str) -> Iterator[tuple[str, list[str]]]:
    """Each name that picks a word of every choice, and the words. "-" stands for none."""
    for words in itertools.product(*(choice.split() for choice in choices)):
        name = ".".join(word for word in words if word != "-")
        yield name, [word.replace("-", "") for word in words]


def module_text(cases: Sequence[Case], capability: int = 90) -> str:
    """A module with the kernels k0, k1, ..."""
    head = f".version 8.7\n.target sm_{capability}\n.address_size 64\n"
    arrays = ".global .align 128 .b8 heap[32768];\n.shared .align 128 .b8 tile[32768];\n"
    declarations = "\n".join(dict.fromkeys(case.declarations for case in cases))
    return head + arrays + declarations + "".join(_kernel(case, i) for i, case in enumerate(cases))


def _kernel(case: Case, index: int) -> str:
    lines = [
        f"\n.visible .entry k{index}(.param .u64 data) {{",
        ".reg .b32 %t, %u, %v; .reg .b64 %at; .reg .b16 %rest;",
        "mov.u32 %t, %tid.z; mov.u32 %u, %tid.y; mov.u32 %v, %tid.x;",
        f"mad.lo.u32 %t, %t, {case.block[1]}, %u; mad.lo.u32 %t, %t, {case.block[0]}, %v;",
        f"ld.param.u64 %at, [data]; mad.wide.u32 %at, %t, {8 * (len(case.inputs) + len(case.outputs))}, %at;",
    ]
    stores = []
    for i, kind in enumerate((*case.inputs, *case.outputs)):
        size, at = max(width(kind), 16), f"[%at+{8 * i}]"
        name = f"a{i}" if i < len(case.inputs) else f"d{i - len(case.inputs)}"
        lines.append(f".reg .{'pred' if kind == 'pred' else f'b{size}'} {name};")
        if name[0] == "d" and kind == "pred":
            stores.append(f"selp.b32 %u, 1, 0, {name}; st.global.b32 {at}, %u;")
        elif name[0] == "d":
            stores.append(f"st.global.b{size} {at}, {name};")
        elif kind == "pred":
            lines.append(f"ld.global.b32 %u, {at}; and.b32 %u, %u, 1; setp.ne.b32 {name}, %u, 0;")
        elif size == 16:  # the emulator keeps the other half beside it, and must ignore that
            lines.append(f"ld.global.b32 %u, {at}; mov.b32 {{{name}, %rest}}, %u;")
        else:
            lines.append(f"ld.global.b{size} {name}, {at};")
    return "\n".join([*lines, "{", case.text, "}", *stores, "ret;\n}\n"])


def emulate(case: Case) -> Rows:
    memory = case.memory()
    span = Span("data", memory.ctypes.data, memory.ctypes.data + memory.nbytes)
    kernel = Module(module_text([case])).kernel("k0")
    kernel.launch(case.name, case.geometry, [span.start.to_bytes(8, "little")], [span])
    return case.results(memory)


def agrees(actual: Any, expected: Any, kind: str) -> bool:
    """Whether a result is as expected. Integers wrap, zeros have signs, and all NaNs are alike."""
    if expected is None:
        return True
    if isinstance(expected, Near):
        return abs(actual - expected.value) <= expected.bound
    if isinstance(actual, tuple):
        return all(agrees(a, b, parts(kind)[0]) for a, b in zip(actual, expected, strict=True))
    if isinstance(actual, float):
        return actual.hex() == float(expected).hex()
    return actual == expected or actual == decode(expected, kind)


def differences(case: Case, actual: Rows, expected: Rows) -> list[str]:
    """A line for the first thread that differs, or none."""
    for thread, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert len(got) == len(wanted), case.name
        if not all(map(agrees, got, wanted, case.outputs)):
            return [f"{case.name} of {case.operands()[thread]} in thread {thread}: {got}, not {wanted}"]
    return []
