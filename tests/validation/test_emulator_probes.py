"""What `check` finds through the emulator: at scale, in autotune configurations, and beside a card."""

import textwrap

import pytest

import opbench
from opbench.targets.resolving import resolve_targets
from opbench.validation.plan import CheckOptions, plan_checks
from opbench.validation.runner import run_checks

pytest.importorskip("triton")

HEAD = """
import torch, triton, triton.language as tl
import opbench
from opbench.jit import CudaKernel

def inputs(dtype, device, rows=8, cols=64):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return 2 * x
"""

SCALE = '''
@triton.jit
def by_row(x, out, stride, cols, TYPE: tl.constexpr, AXIS: tl.constexpr):
    row, col = tl.program_id(AXIS).to(TYPE), tl.arange(0, 64)
    tl.store(out + row.to(tl.int64) * cols + col, 2 * tl.load(x + row * stride + col))

def rows(kind, axis):
    def backend(x):
        out = x.new_empty(x.shape)
        by_row[(1, len(x)) if axis else (len(x),)](x, out, x.stride(0), x.shape[1], kind, axis)
        return out
    return backend

FLAT = CudaKernel("""
template <class Index, bool Loops>
__global__ void flat(const float* x, float* out, const float* table, long n) {
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    const unsigned hash = unsigned(i) * 40503u + 12345u * unsigned(i >> 3);  // wraps on purpose
    out[i] = 2 * x[i] + table[hash % 61] + table[hash & 31] + table[hash >> 27];
    if (!Loops) break;
  }
}""", "flat", "const float*, float*, const float*, long",
    templates=[(kind, loops) for kind in ("int", "unsigned", "long") for loops in (False, True)])

def flat(kind, loops):
    def backend(x):
        out, grid = x.new_empty(x.shape), 4 if loops else -(-x.numel() // 128)
        FLAT(x.contiguous(), out, x.new_zeros(64), x.numel(), grid=grid, block=128, template=(kind, loops))
        return out
    return backend

VECTORS = CudaKernel("""__global__ void vectors(const float4* x, float4* out, int stride) {
  out[blockIdx.x * 16l + threadIdx.x] = x[int(blockIdx.x) * stride / 4 + int(threadIdx.x)];
}""", "vectors", "const void*, void*, int")

@double.register("vectors", devices=["cuda"], backward=False)
def _(x):
    VECTORS(x, out := x.new_empty(x.shape), x.stride(0), grid=len(x), block=16)
    return out

backends = {"rows_32": rows(tl.int32, 0), "rows_64": rows(tl.int64, 0), "rows_on_y": rows(tl.int64, 1)}
for kind in ("int", "unsigned", "long"):
    backends |= {kind: flat(kind, False), f"{kind}_loop": flat(kind, True)}
for name, backend in backends.items():
    double.register(name, devices=["cuda"], backward=False)(backend)
'''

TUNED = """
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if ADDS:
        tl.atomic_add(out + i, 2 * tl.load(x + i, i < n), i < n)
    else:
        tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)

def tuned(adds, assumed=None, **options):
    configs = [triton.Config({"BLOCK": size}) for size in (1, 512, 256)]
    tuner = triton.autotune(configs, key=["n"], **options)(kernel)
    def backend(x):
        out = torch.zeros_like(x) if adds else torch.empty_like(x)
        tuner[lambda meta: (triton.cdiv(x.numel(), assumed or meta["BLOCK"]),)](x, out, x.numel(), ADDS=adds)
        return out
    return backend

backends = {
    "sound": tuned(False), "fixed_grid": tuned(False, 512),
    "resets": tuned(True, reset_to_zero=["out"]), "never_resets": tuned(True),
}
for name, backend in backends.items():
    double.register(name, devices=["cuda"], backward=False)(backend)
"""

FOR_A_CARD = """
@triton.jit
def kernel(x, out, RACES: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + (i % 64 if RACES else i), 2 * tl.load(x + i))

@double.register("races", devices=["cuda"], backward=False)
def _(x):
    kernel[(len(x),)](x, out := torch.empty_like(x), True)
    return out

@double.register("needs_a_card", devices=["cuda"], backward=False)
def _(x):
    raise RuntimeError("no kernel image")
"""

FAKES = """
def operator(name, fake):
    schema = "(Tensor x) -> Tensor"
    custom = torch.library.custom_op(f"probed::{name}", lambda x: 2 * x, mutates_args=(), schema=schema)
    custom.register_fake(fake)
    double.register(name, backward=False)(lambda x: getattr(torch.ops.probed, name)(x))

operator("right", torch.empty_like)
operator("transposed", lambda x: x.new_empty(x.shape[::-1]).T)
"""


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def write(text):
        path = tmp_path_factory.mktemp("probed") / "probed.py"
        path.write_text(textwrap.dedent(HEAD + text))
        return path

    return write


def failures(frame):
    frame = frame[frame["backend"] != "pytorch"]
    assert "skipped" not in set(frame["status"]), frame.loc[frame["status"] == "skipped", "reason"].tolist()
    failed = frame[frame["status"] != "ok"]
    return {(row.backend, row.probe): row.reason for row in failed.itertuples()}


@pytest.mark.slow
def test_faults_of_scale_are_found_without_the_memory(write, monkeypatch):
    monkeypatch.setenv("OPBENCH_MEMORY_GIB", "2")
    found = failures(
        opbench.check(write(SCALE), device="virtual", only=["gpu.stride", "gpu.grid", "gpu.huge"]).frame
    )
    overflows = {("rows_32", "gpu.stride"), *((name, "gpu.huge") for name in ("rows_32", "int", "int_loop"))}
    overflows |= {("vectors", "gpu.stride"), ("vectors", "gpu.huge")}
    past_2_to_32 = {("unsigned", "gpu.huge"), ("unsigned_loop", "gpu.huge")}
    grids = {("rows_on_y", "gpu.grid"), ("rows_on_y", "gpu.huge")}
    assert found.keys() == overflows | past_2_to_32 | grids
    assert all(
        "32-bit overflow" in found[key] and "probed.py" in found[key] for key in overflows | past_2_to_32
    )
    assert "an offset into x" in found["rows_32", "gpu.stride"]
    assert all("outside CUDA's limits" in found[key] for key in grids)
    assert all(int(found[key].split("rows=")[1].split()[0]) * 64 > 2**32 for key in past_2_to_32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("virtual", marks=pytest.mark.slow)])
def test_every_autotune_configuration_is_checked_on_fresh_outputs(write, device):
    found = failures(opbench.check(write(TUNED), device=device, only="base").frame)
    assert found.keys() == {("fixed_grid", "base"), ("never_resets", "base")}
    assert "with the autotune configuration BLOCK=256" in found["fixed_grid", "base"]


@pytest.mark.slow
def test_beside_a_card_only_the_emulators_own_findings_count(write):
    (target,) = resolve_targets(write(FOR_A_CARD))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(target), "select_device", lambda self, device: "cuda")
        quick, full = (
            plan_checks(target, CheckOptions(device="cuda", probes=level)) for level in ("quick", "full")
        )
    emulated = [check for check in full if check.case.virtual]
    assert {check.probe for check in emulated} == {
        "gpu.emulated",
        "gpu.stride",
        "gpu.grid",
        "gpu.masked_load",
    }
    assert not any(check.case.virtual for check in quick)
    assert len({tuple(check.key().values()) for check in full}) == len(full)
    first = [next(check for check in emulated if check.backend == name) for name in ("races", "needs_a_card")]
    races, needs_a_card = run_checks(target, first, CheckOptions())
    assert (races["status"], races["mode"], races["cause"]) == ("error", "emulated", "kernel_fault")
    assert needs_a_card["status"] == "skipped" and "no kernel image" in needs_a_card["reason"]


def test_a_wrong_fake_is_reported(write):
    found = failures(opbench.check(write(FAKES), device="cpu", only="contract.fake").frame)
    assert found.keys() == {("transposed", "contract.fake")}
    assert (
        "probed::transposed gives float32[8, 64] with strides (1, 8)" in found["transposed", "contract.fake"]
    )


LANES = """
@triton.jit
def row_sum(x, out, cols, OTHER: tl.constexpr, ATOMIC: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, 128)
    total = tl.sum(tl.load(x + row * cols + col, mask=col < cols, other=OTHER))
    if ATOMIC:
        tl.atomic_add(out + row, total)
    else:
        tl.store(out + row, total)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def total(x):
    return x.sum(1)

def summing(other, atomic):
    def backend(x):
        out = x.new_zeros(len(x))
        row_sum[(len(x),)](x, out, x.shape[1], other, atomic)
        return out
    return backend

total.register("undefined", devices="cuda", backward=False)(summing(None, False))
total.register("atomic", devices="cuda", backward=False)(summing(0.0, True))
"""


def test_undefined_lanes_are_a_warning_and_float_atomics_do_not_repeat(tmp_path):
    (tmp_path / "lanes.py").write_text(HEAD + LANES)
    report = opbench.check(
        f"{tmp_path / 'lanes.py'}:total",
        backends=["undefined", "atomic"],
        only=["gpu.masked_load", "contract.repeat"],
        probes="quick",
    )
    rows = report.frame.set_index(["backend", "probe"])
    warning = rows.loc["undefined", "gpu.masked_load"]
    line = (HEAD + LANES).splitlines().index(next(x for x in LANES.splitlines() if "tl.load" in x)) + 1
    assert (warning.level, warning.line) == ("warning", f"lanes.py:{line}")
    assert rows.cause["atomic", "gpu.masked_load"] == "not_applicable"
    assert rows.holds[:, "contract.repeat"].to_dict() == {"undefined": "yes", "atomic": "no"}
