"""What keeps a GPU's L2 cold, and how TF32 is timed. No test here reads a time."""

import runpy
import weakref
from collections import UserList
from pathlib import Path

import pytest
import torch

import opbench
from opbench._compat.dispatcher import DispatchMode
from opbench.targets.cases import Case
from opbench.timing import ceilings
from opbench.timing.backend import TimedBackend
from opbench.timing.devices import GpuDevice
from opbench.timing.gpu import Gpu
from opbench.timing.reference import NotTimed, ReferenceRun
from opbench.timing.work import Inputs

pytestmark = pytest.mark.gpu


def test_captured_calls_have_an_output_each():
    """The virtual GPU reuses no memory within a capture, so this also asks that no result was freed."""
    x, addresses, results = torch.ones(1024, device="cuda"), [], []

    def call():
        assert all(earlier() is not None for earlier in results)
        result = UserList([x + 1])
        addresses.append(result[0].data_ptr())
        results.append(weakref.ref(result))
        return result

    Gpu().capture(lambda: x + 1, [call] * 8)
    assert len(set(addresses)) == 8


def test_the_flush_reads_twice_l2_and_writes_next_to_nothing():
    gpu, traffic = Gpu(), []

    class Traffic(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            traffic.append((args[0].nbytes, result.nbytes))
            return result

    gpu.flush_l2()
    with Traffic():
        gpu.flush_l2()
    ((read, written),) = traffic
    assert read >= 2 * gpu.l2_bytes and written <= 8


def test_the_comparison_of_flushes_has_a_row_for_each():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/l2_flush.py"))
    rows = script["compare_flushes"](shares=[1], samples=1)
    assert [row["method"] for row in rows] == ["write", "read", "rotation"]


def test_the_float32_ceiling_is_measured_with_tf32(monkeypatch):
    matmul, measured = torch.backends.cuda.matmul, ceilings.Ceilings(bytes_a_second={1: 1.0})
    monkeypatch.setattr(ceilings, "_matmul_rate", lambda device, dtype: 8.0 if matmul.allow_tf32 else 1.0)
    measured.cover(GpuDevice("cuda", "warm", Gpu()), "float32")
    assert measured.flops_a_second == {"float32": 8.0} and not matmul.allow_tf32


def square(x):
    return x * x


def in_tf32(x):
    return square(x.half().float())


def following_the_switch(kernel):
    return lambda x: kernel(x) if x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32 else square(x)


def checked(reference, kernel):
    proxy = opbench.op(inputs=lambda dtype, device: torch.randn(256, dtype=dtype, device=device))(reference)
    proxy.register("mine")(kernel)
    run = ReferenceRun(proxy, Case(proxy.name, "float32", "cuda", {}, {}), False, 0)
    backend = TimedBackend("mine", GpuDevice("cuda", "warm", Gpu()))
    backend.load_and_check(run, Inputs(run.arguments, run.writable))
    return backend


@pytest.mark.parametrize("reference", [square, following_the_switch(in_tf32)], ids=["exact", "tf32"])
def test_tf32_is_timed_and_flagged_only_where_it_follows_the_switch(reference):
    assert not checked(reference, square).notes
    assert list(checked(reference, following_the_switch(in_tf32)).notes) == ["tf32"]
    for kernel in (in_tf32, following_the_switch(lambda x: 1.05 * square(x))):
        with pytest.raises(NotTimed, match="before timing"):
            checked(reference, kernel)
