import os
import subprocess
import sys

import pytest
import torch

from opbench.dispatch import Declined
from opbench.jit import KernelFault, emulate

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.libdevice import tanh  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On a GPU the same expectations hold natively, which checks the emulator itself."""
    torch.manual_seed(0)
    with emulate():
        yield request.param


@triton.jit
def copy(x, out, n, LOAD_PAST: tl.constexpr = 0, STORE_PAST: tl.constexpr = 0):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(x + i, i < n + LOAD_PAST)
    tl.store(out + i, values, i < n + STORE_PAST)


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, FUNCTION(tl.load(x + i), tl.load(y + i)))


def applied(function, x, y=None, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    apply[(1,)](x, x if y is None else y, out, function, x.numel())
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrowing_rounds_to_nearest(device, dtype):
    if device == "cuda" and dtype.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 hardware")
    x = torch.randn(256, device=device)
    x = x.half().float() if dtype.itemsize == 1 else x  # for sm_89, Triton goes to fp8 through half
    out = torch.empty_like(x, dtype=dtype)
    copy[(16,)](x, out, 256)
    assert torch.equal(out.float(), x.to(dtype).float())


def test_narrowing_towards_zero(device):
    @triton.jit
    def truncate(x, y):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = torch.randn(256, device=device)
    assert torch.equal(applied(truncate, x), (x.view(torch.int32) & -65536).view(torch.float32))


def test_bfloat16_arithmetic_and_comparison(device):
    @triton.jit
    def product(x, y):
        return tl.where(x < y, x * y, -x)

    x, y = torch.randn(2, 256, device=device).bfloat16()
    assert torch.equal(applied(product, x, y), torch.where(x < y, x * y, -x))


def test_bfloat16_reductions_scans_and_dot(device):
    @triton.jit
    def fold(x, y):
        square = tl.dot(x.reshape(16, 16), y.reshape(16, 16)).reshape(256)
        return square + x.sum().to(tl.float32) + tl.max(y) + tl.cumsum(x).to(tl.float32)

    x, y = torch.randint(-2, 3, (2, 256), device=device).float()
    expected = (x.view(16, 16) @ y.view(16, 16)).flatten() + x.sum() + y.max() + x.cumsum(0)
    assert torch.equal(applied(fold, x.bfloat16(), y.bfloat16(), torch.float32), expected)


def test_maximum_drops_nan_unless_asked(device):
    @triton.jit
    def dropping(x, y):
        return tl.maximum(x, y)

    @triton.jit
    def keeping(x, y):
        return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)

    x, y = torch.full((16,), torch.nan, device=device), torch.ones(16, device=device)
    assert torch.equal(applied(dropping, x, y), y)
    assert applied(keeping, x, y).isnan().all()


def test_libdevice_by_module_and_by_name(device):
    @triton.jit
    def special(x, y):
        return tanh(x) + libdevice.pow(tl.abs(y), 1.5)

    x, y = torch.randn(2, 64, device=device)
    torch.testing.assert_close(applied(special, x, y), x.tanh() + y.abs() ** 1.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atomic_add(device, dtype):
    @triton.jit
    def count(out):
        i = tl.arange(0, 16)
        tl.atomic_add(out + i % 2, tl.full((16,), 1, out.dtype.element_ty), i < 15)

    out = torch.zeros(4, dtype=dtype, device=device)[1:3]  # a bfloat16 is added by swapping its whole word
    count[(3,)](out)
    assert out.tolist() == [24, 21]


def test_a_histogram_stores_int32_counts(device):
    @triton.jit
    def count(x, out):
        tl.store(out + tl.arange(0, 4), tl.histogram(tl.load(x + tl.arange(0, 8)), 4))

    out = torch.full((8,), -1, dtype=torch.int32, device=device)
    count[(1,)](torch.tensor([0, 1, 1, 3, 3, 3, 3, 0], dtype=torch.int32, device=device), out)
    assert out.tolist() == [2, 2, 0, 4, -1, -1, -1, -1]


def test_scalars_loops_and_closures_behave_as_compiled(device):
    offset = tl.constexpr(7)

    @triton.jit
    def total(out, n, factor, negate, large):
        result = tl.zeros((), tl.float32)
        for i in range(0, n, 2):
            result += i.to(tl.float32) * factor
        if negate:
            result = -result
        tl.store(out, result + offset + (-large < 0))

    out = torch.zeros(1, device=device)
    total[(1,)](out, 6, 0.5, True, 2**31)
    assert out.item() == -3 + 7 + 1


def test_autotune_tries_each_config_and_leaves_no_choice_for_a_card():
    @triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16}, num_warps=2)], key=["n"])
    @triton.heuristics({"VALUE": lambda args: args["n"] + 1})
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr, VALUE: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, VALUE, i < n)

    out = torch.zeros(20)
    with emulate() as emulation:
        fill[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](out, 20)
    assert (out == 21).all()
    assert (emulation.launches, fill.cache) == (3, {})


@pytest.mark.parametrize(("kind", "past", "tensor"), [("load", (1, 0), "x"), ("store", (0, 1), "out")])
def test_one_element_out_of_bounds_is_caught(kind, past, tensor):
    x, memory = torch.ones(20), torch.zeros(21)
    message = (
        rf"out-of-bounds {kind} .* 4 bytes past the end of {tensor} \(in copy, program \(1, 0, 0\), test_"
    )
    with emulate(), pytest.raises(KernelFault, match=message):
        copy[(2,)](x, memory[:20], 20, *past)
    assert memory[20] == 0


@triton.jit
def product(a, b, out, PRECISION: tl.constexpr):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tl.store(out + i, tl.dot(tl.load(a + i), tl.load(b + i), input_precision=PRECISION))


@pytest.mark.parametrize(("precision", "least", "most"), [("tf32", 1e-3, 1e-1), ("ieee", 0, 1e-4)])
def test_a_float32_dot_is_as_precise_as_asked(device, precision, least, most):
    a, b, out = torch.randn(3, 32, 32, device=device)
    product[(1,)](a, b, out, precision)
    assert least <= (out - a.double() @ b.double()).abs().max() < most


def test_hoppers_own_instructions_are_declined_by_name():
    @triton.jit
    def large(a, out):
        i = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
        tl.store(out + i, tl.dot(tl.load(a + i), tl.load(a + i)))

    x, out = torch.ones(64, 64).half(), torch.zeros(64, 64)
    with emulate(arch="sm_90"):
        copy[(1,)](x, out, 16)
        with pytest.raises(Declined, match="not supported by the emulator: the PTX instruction wgmma"):
            large[(1,)](x, out)
    assert out.sum() == 16


def test_descriptors_tuples_and_random_numbers(device):
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def noisy(source, targets, seed):
        tile = source.load([0, 0])
        i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        tl.store(targets[0] + i, tile)
        tl.store(targets[1] + i, tl.rand(seed, i))

    x, (out, noise) = torch.randn(10, 16, device=device), torch.empty(2, 16, 16, device=device)
    noisy[(1,)](TensorDescriptor.from_tensor(x, [16, 16]), (out, noise), 7)
    assert torch.equal(out[:10], x) and not out[10:].any()
    assert 0.4 < noise.mean() < 0.6 and len(noise.unique()) == 256


def test_an_object_that_stands_for_a_tensor(device):
    class Buffer:
        def __init__(self, tensor):
            self._tensor, self.dtype, self.data_ptr = tensor, tensor.dtype, tensor.data_ptr

    x, out = torch.randn(2, 16, device=device)
    copy[(1,)](Buffer(x), triton.reinterpret(out.view(torch.int32), tl.float32), 16)
    assert torch.equal(out, x)


def test_device_print(capsys):
    @triton.jit
    def show(x):
        tl.device_print("value", tl.load(x + tl.arange(0, 2)))

    with emulate():
        show[(1,)](torch.tensor([1.5, 2.5]), num_warps=1)
    assert "pid (0, 0, 0) idx (1) value: 2.5" in capsys.readouterr().out


@triton.jit
def share(data, lock, HOW: tl.constexpr):
    i, program = tl.arange(0, 16), tl.program_id(0)
    if HOW == "locked":
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
    if HOW == "locked" or HOW == "unlocked":
        tl.store(data + i, tl.load(data + i) + 1)
    if HOW == "locked":
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)
    if HOW == "own rows":  # all four warps read each element, and one writes it
        for _ in range(tl.load(lock) + 3):
            tl.store(data + 16 * program + i, tl.load(data + 16 * program + i, volatile=True) + 1)
            tl.store(lock + 1 + program, 1)
    if HOW == "first sets":  # every warp reads the flag, and one of them then sets it
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        if tl.load(lock + 1) == 0:
            tl.atomic_xchg(lock + 1, 1)
        tl.debug_barrier()
        tl.store(data + i, tl.load(data + i) + 1)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)
    if HOW == "look back":
        before = 0
        while (before == 0) & (program > 0):
            before = tl.load(lock + program, volatile=True)
        tl.store(lock + program + 1, before + 1, cache_modifier=".cg")
        tl.store(data + program, before + 1)
    if HOW == "one value":
        tl.store(data + i, 4)
    if HOW == "earlier row" or HOW == "later row":
        other = (program + (1 if HOW == "later row" else -1)) * 16 + i
        tl.store(data + 16 * program + i, tl.load(data + other, (other >= 0) & (other < 64), 0) + 1)
    if HOW == "own store" or HOW == "own store, barrier":
        wide = 128 * program + tl.arange(0, 128)
        tl.store(data + wide, 1)
        if HOW != "own store":
            tl.debug_barrier()
        tl.store(lock + 1 + program, tl.sum(tl.load(data + (wide ^ 64))))


def shared(how, device="cpu"):
    data, lock = torch.zeros(512, device=device), torch.zeros(5, dtype=torch.int32, device=device)
    share[(4,)](data, lock, how)
    return data.sum().item()


@pytest.mark.parametrize(
    ("how", "total"),
    [
        ("locked", 64),
        ("own rows", 192),
        ("one value", 64),
        ("look back", 10),
        ("first sets", 64),
        ("own store, barrier", 512),
    ],
)
def test_sound_sharing_of_global_memory_passes(device, how, total):
    assert shared(how, device) == total


@pytest.mark.parametrize("how", ["unlocked", "earlier row", "later row", "own store"])
def test_a_race_is_caught_in_either_order(how):
    other = "no tl.debug_barrier" if how == "own store" else r"program \(\d, 0, 0\) (read|wrote) at test_"
    with emulate(), pytest.raises(KernelFault, match=f"race in global memory: .* of data, .*{other}"):
        shared(how)


@pytest.mark.gpu
def test_a_table_of_pointers():
    @triton.jit
    def through(table):
        tl.store(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), 1.0)

    targets = [torch.zeros(1, device="cuda") for _ in range(3)]
    through[(3,)](torch.tensor([target.data_ptr() for target in targets], device="cuda"))
    assert torch.cat(targets).tolist() == [1, 1, 1]


def test_the_budget_and_launch_limits():
    x, out = torch.ones(48), torch.zeros(48)
    with emulate(max_programs=2) as emulation:
        with pytest.raises(Declined, match="over the emulation budget: copy launches 3 Triton programs"):
            copy[(3,)](x, out, 48)
        with pytest.raises(ValueError, match="limits"):
            copy[(1, 65536)](x, out, 48)
        with pytest.raises(KeyError, match="BLOKC"):
            copy[(1,)](x, out, 48, BLOKC=4)
        copy[(2,)](x, out, 48, num_warps=2)
    assert (emulation.launches, out.sum()) == (1, 32)


def test_triton_is_left_as_it_was_even_after_a_fault():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)
    before = [dict(vars(owner)) for owner in owners]
    with emulate(), pytest.raises(KernelFault):
        copy[(1,)](torch.ones(1), torch.ones(1), 2)
    assert [dict(vars(owner)) for owner in owners] == before


SCRIPT = """
import sys, torch
from opbench.jit import emulate

with emulate():
    pass
assert "triton" not in sys.modules
with emulate() as emulation:
    import triton, triton.language as tl

    @triton.jit
    def centre(x, out):
        values = tl.load(x + tl.arange(0, 64))
        tl.store(out + tl.arange(0, 64), values - values.max(0) + tl.sum(values * 0))

    x, out = torch.randn(64), torch.empty(64, dtype=torch.bfloat16)
    centre[(1,)](x, out)
assert emulation.launches == 1
assert torch.equal(out, (x - x.max()).bfloat16())
"""


@pytest.mark.parametrize("interpret", ["0", "1"])
def test_triton_imported_inside_the_block(tmp_path, interpret):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=os.environ | {"TRITON_INTERPRET": interpret}, check=True
    )
