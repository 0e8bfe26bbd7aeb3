"""Special registers, branches, divergence and calls."""

from collections.abc import Callable, Iterator
from typing import Any

from ptx_cases.harness import Case, Rows, snippet

BLOCK = (7, 5, 3)
SPECIAL: dict[str, Callable[[int], int]] = {
    **{"tid.x": lambda t: t % 7, "tid.y": lambda t: t // 7 % 5, "tid.z": lambda t: t // 35},
    **{"ntid.x": lambda _: 7, "ntid.y": lambda _: 5, "ntid.z": lambda _: 3},
    **dict.fromkeys(("ctaid.x", "clusterid.y", "cluster_ctaid.z", "cluster_ctarank"), lambda _: 0),
    **dict.fromkeys(("nctaid.z", "nclusterid.x", "cluster_nctaid.y", "cluster_nctarank"), lambda _: 1),
    "dynamic_smem_size": lambda _: 0,
    "laneid": lambda t: t % 32,
    "lanemask_eq": lambda t: 1 << t % 32,
    "lanemask_lt": lambda t: sum(1 << lane for lane in range(t % 32)),
    "lanemask_le": lambda t: sum(1 << lane for lane in range(t % 32 + 1)),
    "lanemask_gt": lambda t: sum(1 << lane for lane in range(t % 32 + 1, 32)),
    "lanemask_ge": lambda t: sum(1 << lane for lane in range(t % 32, 32)),
}

FUNCTIONS = """
.func (.param .b32 result) absolute(.param .b32 x) {
    .reg .b32 r; .reg .pred p;
    ld.param.b32 r, [x]; st.param.b32 [result], r; setp.ge.s32 p, r, 0; @p ret;
    neg.s32 r, r; st.param.b32 [result], r; ret;
}
.func (.param .align 8 .b8 result[16]) swap(.param .align 8 .b8 pair[16]) {
    .reg .b32 r; .reg .b64 w;
    ld.param.b32 r, [pair]; ld.param.b64 w, [pair+8];
    { .param .b32 x; .param .b32 y; st.param.b32 [x], r; call (y), absolute, (x); ld.param.b32 r, [y]; }
    st.param.b64 [result], w; st.param.b32 [result+8], r; ret;
}
.func (.param .b32 result) exchange(.param .b32 x) {
    .shared .align 4 .b8 kept[4096]; .reg .b32 r, p, t;
    ld.param.b32 r, [x]; mov.u32 t, %tid.x; mov.u32 p, kept; mad.lo.u32 p, t, 4, p;
    ld.shared.b32 t, [p]; st.shared.b32 [p], r; st.param.b32 [result], t; ret;
}
"""


def call(function: str, source: str, target: str, guard: str = "") -> str:
    return f"""{{ .param .b32 x; .param .b32 y; st.param.b32 [x], {source};
        {guard} call (y), {function}, (x); ld.param.b32 {target}, [y]; }}"""


def collatz_steps(n: int) -> int:
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def of_index(model: Callable[[int], Any]) -> Callable[[Rows], Rows]:
    return lambda rows: [(model(thread),) for thread in range(len(rows))]


def cases() -> Iterator[Case]:
    for register, model in SPECIAL.items():
        yield Case(
            f"mov.u32 %{register}", f"mov.u32 d0, %{register};", ["u32"], [], of_index(model), block=BLOCK
        )
    for index, count in (("warpid", "nwarpid"), ("smid", "nsmid")):
        text = f"mov.u32 %u, %{index}; mov.u32 %v, %{count}; setp.lt.u32 d0, %u, %v;"
        yield snippet(f"mov.u32 %{index}", text, "pred =", lambda: True)
    text = (
        ".reg .b64 x, y; mov.u64 x, %clock64; nanosleep.u32 100; mov.u64 y, %clock64; setp.lt.u64 d0, x, y;"
    )
    yield snippet("mov.u64 %clock64", text, "pred =", lambda: True)

    loop = """.reg .pred p; mov.u32 d0, 0; add.u32 %u, %t, 1;
        again: setp.eq.u32 p, %u, 1; @p bra done; add.u32 d0, d0, 1;
        and.b32 %v, %u, 1; setp.eq.u32 p, %v, 1; @p bra odd; shr.u32 %u, %u, 1; bra again;
        odd: mad.lo.u32 %u, %u, 3, 1; bra again; done:"""
    yield Case("bra in a divergent loop", loop, ["u32"], [], of_index(lambda t: collatz_steps(t + 1)))
    text = loop + "shfl.sync.bfly.b32 d0, d0, 9, 31, -1;"
    yield Case("bra, and then a shuffle", text, ["u32"], [], of_index(lambda t: collatz_steps((t ^ 9) + 1)))
    text = """mov.b64 d0, 1;
        { .reg .b64 x; mov.b64 x, 7; @a1 bra skip; { .reg .b64 x; mov.b64 x, 9; } add.s64 d0, a0, x; skip: }
        { @!a2 bra skip; add.s64 d0, d0, d0; skip: } bra.uni over; mov.b64 d0, 0; over:"""
    yield snippet(
        "bra within scopes", text, "s64 = s64 pred pred", lambda a, p, q: (1 if p else a + 7) * (1 + q)
    )
    text = """and.b32 %u, a0, 3; table: .branchtargets zero, one, two, one; brx.idx %u, table;
        two: mov.u32 d0, 20; bra done; zero: mov.u32 d0, 5; bra done; one: mov.u32 d0, 10; done:"""
    yield snippet("brx.idx", text, "u32 = u32", lambda a: (5, 10, 20, 10)[a % 4])
    text = "mov.b32 d0, a0; mov.b64 d1, a1; @a2 add.s32 d0, d0, d0; @!a2 mul.hi.u64 d1, d1, 4;"
    yield snippet(
        "add.s32 with a guard",
        text,
        "s32 u64 = s32 u64 pred",
        lambda a, b, p: (2 * a, b) if p else (a, b >> 62),
    )
    for opcode in ("exit", "ret"):  # an output that is not stored stays 0
        yield snippet(opcode, f"@a0 {opcode}; mov.u32 d0, 3;", "u32 = pred", lambda p: 0 if p else 3)
    text = ".reg .pred p; setp.gt.u32 p, %t, 1024; @p trap; mov.u32 d0, 3;"
    yield snippet("trap that no thread reaches", text, "u32 =", lambda: 3)

    pair = """.param .align 8 .b8 x[16]; .param .align 8 .b8 y[16];
        st.param.b32 [x], a0; st.param.b64 [x+8], a1;
        call.uni (y), swap, (x); ld.param.b64 d0, [y]; ld.param.b32 d1, [y+8];"""
    guarded = call("exchange", "a0", "%u") + call("exchange", "7", "%u", "@!a1") + call("exchange", "0", "d0")
    for name, text, signature, function in (
        ("call", call("absolute", "a0", "d0"), "s32 = s32", abs),
        ("call with a guard", guarded, "b32 = b32 pred", lambda a, p: a if p else 7),
        ("call.uni", pair, "b64 s32 = s32 b64", lambda a, b: (b, abs(a))),
        (
            "call that keeps a shared array",
            call("exchange", "a0", "%u") + call("exchange", "0", "d0"),
            "b32 = b32",
            lambda a: a,
        ),
    ):
        yield snippet(name, text, signature, function, declarations=FUNCTIONS)
