"""Logic, shifts, bit fields and moves."""

import operator
from collections.abc import Iterator
from functools import partial

from ptx_cases.harness import Case, forms, instruction, registers, snippet
from ptx_cases.values import decode, width

# The source of each byte, highest first, for each selector.
PERMUTE_MODES = {
    "f4e": "3210 4321 5432 6543",
    "b4e": "5670 6701 7012 0123",
    "rc8": "0000 1111 2222 3333",
    "ecl": "3210 3211 3222 3333",
    "ecr": "0000 1110 2210 3210",
    "rc16": "1010 3232 1010 3232",
}


def limited(mode: str, count: int) -> int:
    return min(count, 32) if mode == "clamp" else count % 32


def funnel(side: str, mode: str, a: int, b: int, c: int) -> int:
    n = limited(mode, c)
    return b << n | a >> 32 - n if side == "l" else b << 32 - n | a >> n


def find(as_shift: str, size: int, a: int) -> int:
    place = max(a, ~a).bit_length() - 1
    return size - 1 - place if as_shift and place >= 0 else place


def find_nth(mask: int, base: int, offset: int) -> int:
    places = [base] if not offset else range(base, 32) if offset > 0 else range(base, -1, -1)
    found = [place for place in places if mask >> place & 1]
    return found[max(abs(offset), 1) - 1] if len(found) >= max(abs(offset), 1) else -1


def extract(kind: str, a: int, start: int, length: int) -> int:
    return decode(a >> start, f"{kind[0]}{length}") if length else 0


def insert(a: int, b: int, start: int, length: int) -> int:
    return b ^ ((b >> start ^ a) % 2**length << start)


def mask(mode: str, start: int, length: int) -> int:
    return 2 ** limited(mode, length) - 1 << limited(mode, start)


def extend(mode: str, kind: str, a: int, length: int) -> int:
    return extract(kind, a, 0, limited(mode, length))


def permute(mode: str, a: tuple[int, ...], b: tuple[int, ...], c: int) -> list[int]:
    if mode:
        return [(a + b)[int(digit)] for digit in reversed(PERMUTE_MODES[mode].split()[c % 4])]
    selectors = decode(c, "u4x4")
    return [(a + b)[s] if s < 8 else -((a + b)[s - 8] > 127) for s in selectors]


def logic() -> Iterator[Case]:
    for name, (opcode, t) in forms("and or xor", "pred b16 b32 b64"):
        yield instruction(name, f"{t} = {t} {t}", getattr(operator, f"__{opcode}__"))
    for name, (opcode, t) in (*forms("not cnot", "b16 b32 b64"), *forms("not", "pred")):
        yield instruction(name, f"{t} = {t}", operator.invert if opcode == "not" else operator.not_)
    for function in (
        lambda a, b, c: (a & b | c) ^ a,
        lambda a, b, c: ~(a & b & ~c),
        lambda a, b, c: a ^ b ^ c,
    ):
        text = f"lop3.b32 d0, a0, a1, a2, {function(0xF0, 0xCC, 0xAA) & 255};"
        yield snippet("lop3.b32", text, "b32 = b32 b32 b32", function)
    for name, (_, t) in forms("shl", "b16 b32 b64"):
        yield instruction(name, f"{t} = {t} u32", lambda a, n: a << min(n, 64))
    for name, (_, t) in forms("shr", "b16 b32 b64 u16 u32 u64 s16 s32 s64"):
        yield instruction(name, f"{t} = {t} u32", operator.rshift)
    for name, (_, side, mode, _) in forms("shf", "l r", "clamp wrap", "b32"):
        yield instruction(name, "b32 = b32 b32 u32", partial(funnel, side, mode))


def fields() -> Iterator[Case]:
    for n in (32, 64):
        yield instruction(f"popc.b{n}", f"u32 = b{n}", int.bit_count)
        yield instruction(f"clz.b{n}", f"u32 = b{n}", lambda a, n=n: n - a.bit_length())
        yield instruction(f"brev.b{n}", f"b{n} = b{n}", lambda a, n=n: int(f"{a:0{n}b}"[::-1], 2))

    def field(count: int) -> object:
        places = [*range(66), 0, 0, 1, 31, 32, 63, 64, 128, 255]
        return lambda r, _: [*(r.getrandbits(64) for _ in range(count)), *r.choices(places, k=2)]

    for name, (_, t) in forms("bfe", "u32 s32 u64 s64"):
        yield instruction(name, f"{t} = {t} u32 u32", partial(extract, t), values=field(1))
    for name, (_, t) in forms("bfi", "b32 b64"):
        yield instruction(name, f"{t} = {t} {t} u32 u32", insert, values=field(2))
    for name, (_, as_shift, t) in forms("bfind", "- shiftamt", "u32 s32 u64 s64"):
        yield instruction(name, f"u32 = {t}", partial(find, as_shift, width(t)))
    for name, (_, mode, _) in forms("bmsk", "clamp wrap", "b32"):
        yield instruction(name, "b32 = u32 u32", partial(mask, mode))
    for name, (_, mode, t) in forms("szext", "clamp wrap", "u32 s32"):
        yield instruction(name, f"{t} = {t} u32", partial(extend, mode, t))
    for name, (_, mode) in forms("prmt.b32", " ".join(("-", *PERMUTE_MODES))):
        yield instruction(name, "u8x4 = u8x4 u8x4 b32", partial(permute, mode))
    yield instruction(
        "fns.b32",
        "b32 = b32 u32 s32",
        find_nth,
        values=lambda r, _: (r.getrandbits(32), r.randrange(32), r.randint(-9, 9)),
    )


def moves() -> Iterator[Case]:
    for name, (_, t) in forms("mov", "pred b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64"):
        yield instruction(name, f"{t} = {t}", lambda a: a)
    for size, count in ((32, 2), (64, 2), (64, 4)):
        name, part = f"mov.b{size}", f"b{size // count}"
        whole, pieces = f"{part}x{count}", f"{part} " * count
        yield snippet(name, f"{name} d0, {{{registers('a', count)}}};", f"{whole} = {pieces}", lambda *a: a)
        yield snippet(name, f"{name} {{{registers('d', count)}}}, a0;", f"{pieces} = {whole}", lambda a: a)
    yield snippet("mov.b64", "mov.b64 {_, d0}, a0;", "b32 = b64", lambda a: a >> 32)
    text = ".reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, a0; mov.b32 d0, {b3, b2, b1, b0};"
    yield snippet("mov.b32", text, "u8x4 = u8x4", lambda a: a[::-1])
    for t, literal, value in (
        ("s32", "-17", -17),
        ("u32", "0xFe+1", 255),
        ("u32", "017", 15),
        ("u32", "0b101U", 5),
        ("u32", "WARP_SZ", 32),
        ("s32", "2+3*4-20/3-1", 7),
        ("s32", "(0xf0 & 0xcc | 0xaa) ^ 1 << 2 + 1", 0xE2),
        ("s32", "~(3) * (-64 >> 2)", 64),
        ("u64", "0xffffffffffffffff", -1),
        ("pred", "-1", 1),
        ("f32", "0fBFC00000", -1.5),
        ("f32", "-2.5e-1", -0.25),
        ("f32", "0d3FF8000000000000", 1.5),
        ("f64", "1e-3", 1e-3),
        ("f64", "0.1", 0.1),
    ):
        yield snippet(f"mov.{t} {literal}", f"mov.{t} d0, {literal};", f"{t} =", lambda value=value: value)


def cases() -> Iterator[Case]:
    yield from (*logic(), *fields(), *moves())
