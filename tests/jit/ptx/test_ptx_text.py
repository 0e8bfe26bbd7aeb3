"""What the emulator makes of PTX that is malformed, unsupported, or mutated at random."""

import contextlib
import random
import re
from collections import Counter

import numpy as np
import pytest
from ptx_cases import BY_OPCODE
from ptx_cases.harness import module_text

from opbench.jit import nvrtc
from opbench.jit.emulator.ptx import MalformedPtx, Module
from opbench.jit.emulator.spans import Span
from opbench.jit.errors import KernelFault, Unsupported
from opbench.jit.geometry import Geometry

HEAD = ".version 8.7\n.target sm_90\n.address_size 64\n"


def with_body(body: str, declarations: str = "") -> str:
    """A module in which `body` is line 5."""
    registers = ".reg .b32 %r<9>; .reg .b64 %rd<3>; .reg .pred %p<2>; ld.param.u64 %rd0, [data];"
    return f"{HEAD}{declarations} .visible .entry k0(.param .u64 data) {{ {registers}\n{body}\nret; }}"


def launch(text: str, grid: tuple[int, ...] = (1, 1, 1), threads: int = 1) -> np.ndarray:
    memory = np.zeros(4096, np.uint32)
    span = Span("data", memory.ctypes.data, memory.ctypes.data + memory.nbytes)
    kernel = Module(text).kernel("k0")
    kernel.launch("k0", Geometry(grid, (threads, 1, 1), 0), [span.start.to_bytes(8, "little")], [span])
    return memory


MALFORMED = {
    "expected '.version', found the end": "",
    "expected a version": ".version .target",
    "line 4: expected a quoted name": HEAD + ".file 1 name",
    'line 4: there is no closing "': HEAD + '.file 1 "name',
    "line 4: there is no closing */": HEAD + "/*/",
    "line 4: .b33 is no type": HEAD + ".global .b33 x;",
    "line 4: the alignment 3 is no power of two": HEAD + ".global .align 3 .b32 x;",
    "line 4: the size 4294967296 is out of range": HEAD + ".global .b8 x[4294967296];",
    "f is defined twice": HEAD + ".func f() { ret; }" * 2,
    "line 6: expected a name, found the end": with_body("")[:-1],
    "line 6: expected ';', found 'ret'": with_body("mov.b32 %r1, 1"),
    "line 5: expected a number, found '09'": with_body("mov.b32 %r1, 09;"),
    "line 5: expected a number, found '0x1ffffffffffffffff'": with_body("mov.b64 %rd1, 0x1ffffffffffffffff;"),
    "line 5: a constant is divided by 0": with_body("mov.b32 %r1, 1/0;"),
    "line 5: expected an address, found ']'": with_body("ld.b32 %r1, [];"),
    "line 5: expected fewer nested brackets, found '('": with_body("mov.b32 %r1, " + "(" * 10**5),
    "line 5: expected fewer nested brackets, found '~'": with_body("mov.b32 %r1, " + "~" * 10**5),
    "line 5: expected fewer nested braces": with_body("{" * 10**5),
    "line 5: %r9 is not declared": with_body("mov.b32 %r9, 1;"),
    "line 5: add.s32 has too few operands": with_body("add.s32 %r1, %r2;"),
    "line 5: add.s32 takes a value here": with_body("add.s32 %r1, [%rd0], 1;"),
    "line 5: add.s32 needs a register here": with_body("add.s32 1, 1, 1;"),
    "line 5: a register of add.s64 has the wrong size": with_body("add.s64 %rd1, %r1, 1;"),
    "line 5: ld.global.b32 needs an address as operand 2": with_body("ld.global.b32 %r1, %rd0;"),
    "line 5: operand 1 of ld.v4.b32 has 2 elements": with_body("ld.v4.b32 {%r1, %r2}, [%rd0];"),
    "line 5: the label here is defined twice": with_body("here: here:"),
    "there is no label hidden": with_body("{ hidden: } bra hidden;"),
    "line 5: a call has 0 values for 1 parameters": with_body("call f;", ".func f(.param .b32 x) { ret; }"),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_text_is_explained(message: str) -> None:
    with pytest.raises(MalformedPtx, match=re.escape(message)):
        Module(MALFORMED[message]).kernel("k0")


@pytest.mark.parametrize(
    "statement",
    [
        "frobnicate.b32 %r1, %r2;",
        "add.s32.s32 %r1, %r2, %r3;",
        "add.sat.u32 %r1, %r2, %r3;",
        "add.rn.rz.f32 %r1, %r2, %r3;",
        "add.rn.f32x2 %rd1, %rd1, %rd1;",
        "min.f32 %r1, %r2, %r3, %r4;",
        "cvt.rs.f16x2.f32 %r1, %r2, %r3, %r4;",
        "lop3.or.b32 %r1|%p1, %r2, %r3, %r4, 0x3f, %p0;",
        "vabsdiff4.u32.u32.u32 %r1.b0, %r2, %r3, %r4;",
        "barrier.cluster.arrive;",
        "ld.shared::cluster.b32 %r1, [%r2];",
        "tex.1d.v4.f32.s32 {%r1, %r2, %r3, %r4}, [%rd1, {%r5}];",
        "wgmma.fence.sync.aligned;",
        "mma.sp.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {_, _}, {0, 0}, {0, 0}, {0, 0}, %r7, 0;",
    ],
)
def test_an_unknown_form_is_named_once_a_thread_reaches_it(statement: str) -> None:
    with pytest.raises(
        Unsupported, match=re.escape(f"the PTX instruction {statement.split()[0].rstrip(';')}")
    ):
        launch(with_body(statement))
    assert launch(with_body(f"mov.pred %p0, 0; @%p0 {statement} st.global.b32 [%rd0], 7;"))[0] == 7


def test_no_opcode_ignores_a_modifier() -> None:
    for opcode, cases in BY_OPCODE.items():
        text = module_text(cases[:1])
        start = text.index(cases[0].text, text.index("\n{\n"))
        changed = re.sub(rf"(@\w+ )?(?<![\w.]){opcode}\b", f"{opcode}.unheard", text[start:])
        with pytest.raises(Unsupported, match=rf"the PTX instruction {opcode}\.unheard"):
            launch(text[:start] + changed, threads=32)


@pytest.mark.parametrize(
    ("body", "declarations", "what"),
    [
        ("mov.u32 %r1, %pm0;", "", "the register %pm0"),
        ("mov.u64 %rd1, %gridid;", "", "the register %gridid"),
        (".reg .v2 .b32 pair; mov.b32 pair.x, 1;", "", "vector registers"),
        ("call f;", ".func f() { call f; }", "recursion"),
        ("call f;", ".extern .func f();", "a kernel's call to f"),
        ("any: .callprototype _ (); call %rd1, any;", "", "a call through a function pointer"),
    ],
)
def test_other_missing_features_are_named(body: str, declarations: str, what: str) -> None:
    with pytest.raises(Unsupported, match=re.escape(what)):
        launch(with_body(body, declarations))


def test_a_trap_is_a_fault() -> None:
    with pytest.raises(KernelFault, match="the kernel traps"):
        launch(with_body("trap;"))


def test_each_block_knows_its_place() -> None:
    names = [f"%{register}.{axis}" for register in ("ctaid", "nctaid") for axis in "xyz"]
    body = "".join(f"mov.u32 %r{i}, {name};" for i, name in enumerate(names))
    body += "mad.lo.u32 %r6, %r2, 3, %r1; mad.lo.u32 %r6, %r6, 2, %r0; mad.wide.u32 %rd0, %r6, 24, %rd0;"
    body += "".join(f"st.global.u32 [%rd0+{4 * i}], %r{i};" for i in range(6))
    expected = [[x, y, z, 2, 3, 4] for z in range(4) for y in range(3) for x in range(2)]
    assert launch(with_body(body), (2, 3, 4))[:144].reshape(24, 6).tolist() == expected


SOURCE = r"""
__device__ const char* names[] = {"even", "odd"};
__device__ __noinline__ float scaled(float x) { return x * 1.5f; }
extern "C" __global__ void __launch_bounds__(64) k0(float* data) {
  __shared__ float kept[64];
  kept[threadIdx.x] = scaled(data[threadIdx.x] + 1);
  __syncthreads();
  printf("%-5s|%+.2f|%*d|%llx|%c|%hhu|100%%\n", names[threadIdx.x % 2], kept[0], 4, -7, 1ull << 40, 'x', 257);
}
"""


@pytest.fixture(scope="module")
def compiled() -> str:
    return nvrtc.compile_cuda("mutated", SOURCE, ["k0"], 89).ptx


def test_printf_formats_as_c_does(compiled: str, capsys: pytest.CaptureFixture[str]) -> None:
    launch(compiled, threads=2)
    rest = "|+1.50|  -7|10000000000|x|1|100%\n"
    assert capsys.readouterr().out == f"even {rest}odd  {rest}"


def mutated(text: str, generator: random.Random) -> str:
    tokens = re.findall(r"[\w%$]+|\s+|.", re.sub("//.*", "", text))
    words = [token for token in tokens if token[0].isalnum() or token[0] == "%"]
    odd = ["", "-1", "4294967296", "0f", "b128", "v4", "/*", "\0", "é", *'{}()[]<>_|!@~",;:.']
    place = generator.choice([i for i, token in enumerate(tokens) if not token.isspace()])
    tokens[place] = generator.choice(generator.choice((odd, words)))
    return "".join(tokens[: place if generator.random() < 0.05 else None])


def test_mutated_text_runs_or_is_refused(compiled: str) -> None:
    generator, outcomes = random.Random(0), Counter[str]()
    texts = [compiled] * 30 + [module_text(cases[-1:]) for cases in BY_OPCODE.values()]
    for text in (mutated(text, generator) for text in texts * 12):
        try:
            with contextlib.suppress(KeyError):  # the kernel has lost its name
                sizes = Module(text).kernel("k0").parameter_sizes
                if sizes == [8] and not re.search(r"\b(bra|brx)\b", text):
                    launch(text, threads=32)
                    outcomes["ran"] += 1
        except (MalformedPtx, Unsupported, KernelFault, ValueError) as error:
            outcomes[type(error).__name__] += 1
    assert min(outcomes[each] for each in ("ran", "MalformedPtx", "Unsupported", "KernelFault")) > 0, outcomes
