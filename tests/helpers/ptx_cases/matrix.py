"""Tensor cores. The layouts are the manual's, where g is a lane's group of four and t its place in that."""

import random
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from ptx_cases.harness import Case, Near, Rows, forms, registers
from ptx_cases.values import FORMATS, clamp, limits, parts, rounded, width

WARP = (32, 1, 1)
Layout = Callable[[int, int, int], tuple[int, int]]  # from g, t and an element's index to a row and a column


def layout_of_a(m: int, size: int) -> Layout:
    if m == 8:
        return lambda g, t, i: (g, t * {64: 1, 8: 4, 4: 8}[size] + i)
    return {
        64: lambda g, t, i: (g + 8 * (i % 2), t + 2 * (i - i % 2)),
        32: lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i >= 2)),
        16: lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + (i & 1) + 8 * (i >= 4)),
        8: lambda g, t, i: (g + 8 * (4 <= i < 8 or i >= 12), 4 * t + (i & 3) + 16 * (i >= 8)),
        4: lambda g, t, i: (g + 8 * (8 <= i < 16 or i >= 24), 8 * t + (i & 7) + 32 * (i >= 16)),
    }[size]


def layout_of_b(size: int) -> Layout:
    return {
        64: lambda g, t, i: (t + 4 * i, g),
        32: lambda g, t, i: (t + 4 * i, g),
        16: lambda g, t, i: (2 * t + (i & 1) + 8 * (i >= 2), g),
        8: lambda g, t, i: (4 * t + (i & 3) + 16 * (i >= 4), g),
        4: lambda g, t, i: (8 * t + (i & 7) + 32 * (i >= 8), g),
    }[size]


def layout_of_c(g: int, t: int, i: int) -> tuple[int, int]:
    return g + 8 * (i >= 2), 2 * t + (i & 1)


def row_major(columns: int, count: int) -> Layout:
    """Where each lane holds `count` successive elements."""
    return lambda g, t, i: divmod((4 * g + t) * count + i, columns)


def transposed(layout: Layout) -> Layout:
    return lambda *place: layout(*place)[::-1]


def held(kind: str, elements: int) -> list[str]:
    """The types of the registers in which each lane holds its share of a matrix."""
    per = max(32 // width(kind), 1)
    return [f"{kind}x{per}" if per > 1 else kind] * (elements // 32 // per)


def draw(generator: random.Random, register: str) -> Any:
    kind, count = parts(register)
    if count > 1:
        return [draw(generator, kind) for _ in range(count)]
    if kind in FORMATS:  # TF32 has bits that are to be ignored
        return rounded(generator.uniform(-2, 2), "f32" if kind == "tf32" else kind)
    low, high = limits(kind)
    return (
        generator.choice((low, high))
        if kind == "s32" and generator.getrandbits(1)
        else generator.randint(low, high)
    )


def gather(rows: Rows, start: int, count: int, layout: Layout) -> dict[tuple[int, int], Any]:
    matrix = {}
    for lane, row in enumerate(rows):
        values = [
            x for each in row[start : start + count] for x in (each if isinstance(each, tuple) else [each])
        ]
        matrix |= {layout(lane // 4, lane % 4, i): value for i, value in enumerate(values)}
    return matrix


def product(name: str, text: str, types: list[str], layouts: list[Layout]) -> Case:
    """D = A B + C, with the types and layouts in the order of D, A, B and C."""
    m, n, k = shape_of(name)
    d, a, b, c = map(held, types, (m * n, m * k, k * n, m * n))
    inputs, per = a + b + c, parts(d[0])[1]

    def element(terms: list[Any]) -> Any:
        if types[0] == "s32":
            return clamp(sum(terms), "s32") if "satfinite" in name else sum(terms)
        # The order of the sum is unspecified, and a card keeps fewer bits of a sum of fp8 products.
        bits = 10 if types[0] == "f16" else 13 if types[1][0] == "e" else FORMATS[types[0]].mantissa_bits - 2
        return Near(float(sum(terms)), float(sum(map(abs, terms))) * 2.0**-bits)

    def model(rows: Rows) -> Rows:
        left, right = gather(rows, 0, len(a), layouts[1]), gather(rows, len(a), len(b), layouts[2])
        addend = gather(rows, len(a + b), len(c), layouts[3])
        for matrix in (left, right) if types[1] == "tf32" else ():
            matrix |= {at: rounded(value, "tf32", "rz") for at, value in matrix.items()}
        for matrix in (left, right, addend) if types[1] == "f64" else ():
            matrix |= {at: Fraction(value) for at, value in matrix.items()}
        results = []
        for lane in range(32):
            places = [layouts[0](lane // 4, lane % 4, i) for i in range(m * n // 32)]
            sums = [element([addend[y, x], *(left[y, i] * right[i, x] for i in range(k))]) for y, x in places]
            results.append(sums if per == 1 else list(zip(sums[::2], sums[1::2], strict=True)))
        return results

    return Case(name, text, d, inputs, model, lambda r, _: [draw(r, each) for each in inputs], WARP)


def shape_of(name: str) -> list[int]:
    return [int(size) for size in re.findall(r"\.m(\d+)n(\d+)k(\d+)", name)[0]]


def mma(name: str) -> Case:
    (m, n, k), types = shape_of(name), name.split(".")[-4:]
    d, a, b, c = (len(held(*pair)) for pair in zip(types, (m * n, m * k, k * n, m * n), strict=True))
    lists = (registers("d", d), registers("a", a), registers("a", b, a), registers("a", c, a + b))
    text = f"{name} {', '.join(f'{{{each}}}' for each in lists)};"
    size = width(types[1])
    return product(name, text, types, [layout_of_c, layout_of_a(m, size), layout_of_b(size), layout_of_c])


def wmma(shape: str, orders: list[str], kind: str, total: str) -> Case:
    """A fragment's layout is unspecified, so the matrices go through shared memory. C's rows are padded."""
    suffix = f"{total}.{total}" if kind == "f16" else f"{total}.{kind}.{kind}.{total}"
    name = f"wmma.mma.sync.aligned.{orders[0]}.{orders[1]}.{shape}.{suffix}"
    m, n, k = shape_of(name)
    text, layouts, fragments, first = ".reg .b32 p, q; mov.u32 q, tile;", [], [], 0
    matrices = zip("abc", (kind, kind, total), orders, ((m, k), (k, n), (m, n)), strict=True)
    for index, (letter, t, order, (rows, columns)) in enumerate(matrices):
        count, size = len(held(t, rows * columns)), max(width(t), 32)
        length = columns if order == "row" else rows  # of a row in memory
        per_row, stride = length * width(t) // size, length * (2 if letter == "c" else 1)
        layout = row_major(length, rows * columns // 32)
        layouts.append(layout if order == "row" else transposed(layout))
        places = [
            f"""mad.lo.u32 %u, %t, {count}, {i}; div.u32 %v, %u, {per_row}; rem.u32 %u, %u, {per_row};
            mad.lo.u32 p, %v, {stride * width(t) // 8}, q; mad.lo.u32 p, %u, {size // 8}, p;"""
            for i in range(count)
        ]
        for i, place in enumerate(places):
            text += f"{place} st.shared.b{size} [p+{4096 * index}], a{first + i};\n"
        first += count
        wanted = 8 if t == "f16" and letter != "c" else count
        fragments.append(f"{{{registers(f'f{letter}', wanted)}}}")
        how = f"sync.aligned.{order}.{shape}.shared.{t}"
        text += f""".reg .b{size} f{letter}<8>; bar.sync 0;
            wmma.load.{letter}.{how} {fragments[-1]},
                [q+{4096 * index}]{f", {stride}" * (letter != "a")};\n"""
    text += f"""{name} {fragments[2]}, {", ".join(fragments)};
        wmma.store.d.{how} [q+16384], {fragments[2]}, {stride}; bar.sync 0;"""
    text += "".join(f"{place} ld.shared.b{size} d{i}, [p+16384];\n" for i, place in enumerate(places))
    return product(name, text, [total, kind, kind, total], [layouts[2], *layouts])


def tiles(name: str, count: int, is_transposed: bool) -> Case:
    """Each lane has a row of eight elements in shared memory, and names that of the lane opposite."""
    loads = name.startswith("ld")

    def places() -> Iterator[tuple[tuple[int, int, int], tuple[int, int, int]]]:
        """An element's lane, register and half: in the fragment, and in the rows."""
        for lane, tile, half in ((a, b, c) for a in range(32) for b in range(count) for c in range(2)):
            row, column = layout_of_c(lane // 4, lane % 4, half)[:: -1 if is_transposed else 1]
            yield (lane, tile, half), (31 - 8 * tile - row, column // 2, column % 2)

    def model(rows: Rows) -> Rows:
        results = [[[None, None] for _ in range(count if loads else 4)] for _ in rows]
        for pair in places():
            (a, b, c), (x, y, z) = pair if loads else pair[::-1]
            results[a][b][c] = rows[x][y][z]
        return results

    text = """.reg .b32 p, q; mov.u32 q, tile; mad.lo.u32 p, %t, 16, q; xor.b32 %u, %t, 31;
        mad.lo.u32 q, %u, 16, q; st.shared.v4.b32 [p], {a0, a1, a2, a3}; bar.sync 0;"""
    if loads:
        text += f"{name} {{{registers('d', count)}}}, [q];"
    else:
        text += f"{name} [q], {{{registers('a', count)}}}; bar.sync 0;"
        text += "ld.shared.v4.b32 {d0, d1, d2, d3}, [p];"
    return Case(
        name, text, ["b16x2"] * (count if loads else 4), ["b16x2"] * 4, model, drawn("u16x2", 4), WARP
    )


def drawn(register: str, count: int) -> Callable[..., Any]:
    return lambda generator, _: [draw(generator, register) for _ in range(count)]


def transpose(rows: Rows) -> Rows:
    matrix = gather(rows, 0, 1, layout_of_c)
    return [([matrix[layout_of_c(lane // 4, lane % 4, i)[::-1]] for i in range(2)],) for lane in range(32)]


def cases() -> Iterator[Case]:
    for shapes, *types in (
        ("m16n8k8 m16n8k16", "f32.f16.f16.f32 f16.f16.f16.f16 f32.bf16.bf16.f32"),
        ("m16n8k4 m16n8k8", "f32.tf32.tf32.f32"),
        ("m16n8k16 m16n8k32", "f32", "e4m3 e5m2", "e4m3 e5m2", "f32"),
        ("m16n8k32", "f16.e4m3.e5m2.f16"),
        ("m8n8k4 m16n8k4 m16n8k8 m16n8k16", "f64.f64.f64.f64"),
        ("m8n8k16 m16n8k16 m16n8k32", "- satfinite", "s32", "s8.s8 u8.s8 s8.u8 u8.u8", "s32"),
        ("m8n8k32 m16n8k32 m16n8k64", "- satfinite", "s32", "s4.u4 u4.s4", "s32"),
    ):
        yield from (mma(name) for name, _ in forms("mma.sync.aligned", shapes, "row.col", *types))
    usual = "m16n16k16 m8n32k16 m32n8k16"
    for shapes, kinds in (
        (usual, "f16.f32 f16.f16 bf16.f32 s8.s32 u8.s32"),
        ("m16n16k8", "tf32.f32"),
        ("m8n8k4", "f64.f64"),
    ):
        for _, (shape, orders, types) in forms(shapes, "row.col.row col.row.col", kinds):
            if types[1] != "8" or orders.startswith("row") or shape == "m16n16k16":  # rows take 16 bytes
                yield wmma(shape, orders.split("."), *types.split("."))
    for name, words in forms("ldmatrix stmatrix", "sync.aligned.m8n8", "x1 x2 x4", "- trans", "shared.b16"):
        yield tiles(name, int(words[2][1]), bool(words[3]))
    name = "movmatrix.sync.aligned.m8n8.trans.b16"
    yield Case(name, f"{name} d0, a0;", ["b16x2"], ["b16x2"], transpose, drawn("u16x2", 1), WARP)
