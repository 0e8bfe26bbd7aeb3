"""What was timed was right: the ways in which benchmarks have been fooled."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.targets.arguments import Arguments
from opbench.tensors import distinct_bytes
from opbench.timing.native import native_only
from opbench.timing.reference import NotTimed


def cached_by_address():
    cache = {}
    return lambda x: cache.setdefault((x.data_ptr(), x._version), x * x)


def zeroes_its_input(x):
    out = x * x
    x.data.zero_()
    return out


def sets_the_thread_count(x):
    torch.set_num_threads(3)
    return x * x


class Lazy(torch.Tensor):
    pass


class SteepGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 3 * ctx.saved_tensors[0] * upstream


CHEATS = {
    "wrong values": (lambda x: x * x + 0.1, "before timing"),
    "lower precision": (lambda x: (x * x).bfloat16().float(), "before timing"),
    "recycled memory": (torch.empty_like, "before timing"),
    "cached output": (cached_by_address(), "repeats its last result"),
    "zeroed input": (zeroes_its_input, "changes x in place"),
    "lazy subclass": (lambda x: (x * x).as_subclass(Lazy), "Lazy"),
    "more threads": (sets_the_thread_count, "thread count"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_wrong_and_its_rivals_are_timed(square, bench, name):
    kernel, words = CHEATS[name]
    rows = bench(square(before=torch.square, cheat=kernel, after=torch.square))
    assert rows["status"].to_dict() == {"before": "ok", "cheat": "wrong", "after": "ok", "pytorch": "ok"}
    assert words in rows.loc["cheat", "reason"] or name == "recycled memory"  # may be caught either time
    assert rows.loc["cheat", "samples_us"] == [] and rows.loc["after", "threads"] == 1


def test_work_left_to_a_thread_is_wrong(square, bench):
    def later(x):
        out = torch.zeros_like(x)
        threading.Timer(0.5, lambda: out.copy_(x * x)).start()
        return out

    assert bench(square(later=later)).loc["later", "status"] == "wrong"


def test_a_wrong_gradient_costs_the_backward_row_only(square, bench):
    rows = bench(square(steep=SteepGradient.apply), directions=["forward", "forward+backward"])
    assert rows.loc["steep", "status"].tolist() == ["ok", "wrong"]


def test_a_backend_that_goes_wrong_while_it_is_timed_is_caught(square, bench, from_call):
    rows = bench(square(late=from_call(4, lambda x: x + x)))
    assert rows.loc["late", "cause"] == "wrong_result" and "before" not in rows.loc["late", "reason"]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_backend_that_starts_to_change_its_input_later_spoils_no_other(square, bench, from_call, isolate):
    def needs_values(x):
        assert x.any()
        return x * x

    rows = bench(square(late=from_call(4, zeroes_its_input), sound=needs_values), isolate=isolate)
    assert rows["status"].to_dict() == {"late": "wrong", "sound": "ok", "pytorch": "ok"}


def test_a_declared_deviation_may_change_its_input_and_always_gets_it_back(square, bench):
    proxy, seen = square(), set()
    proxy.register("in_place", deviations={"*": "works in place"})(
        lambda x: (seen.add(x[-1, -1].item()), x.mul_(x))[1]
    )
    rows = bench(proxy)
    assert set(rows["status"]) == {"ok"} and "mutates_inputs" in rows.loc["in_place", "flags"]
    assert len(seen) == 2  # one for each draw


@pytest.mark.parametrize("probe", ["shape.empty", "base", "values.*"])
def test_a_deviation_on_some_probes_permits_no_mutation(square, bench, probe):
    proxy = square()
    proxy.register("in_place", deviations={probe: "it differs there"})(lambda x: x.mul_(x))
    assert bench(proxy).loc["in_place", ["status", "cause"]].tolist() == ["wrong", "mutates_input"]


def test_an_in_place_op_starts_from_the_same_values_in_every_call(square, bench):
    seen = set()
    proxy = opbench.op(inputs=square().spec.inputs, mutates="x")(lambda x: x.mul_(3))
    proxy.register("mine")(lambda x: (seen.add(x[-1, -1].item()), x.mul_(3))[1])
    proxy.register("not_in_place")(lambda x: 3 * x)
    rows = bench(proxy, directions=["forward", "forward+backward"])
    assert set(rows.loc[["mine", "pytorch"], "status"]) == {"ok"}
    assert set(rows.loc["not_in_place", "status"]) == {"wrong"}
    assert len(seen) == 2


def test_a_small_write_to_a_large_input_does_not_copy_it_for_every_call_of_a_batch(bench):
    addresses = set()

    def write(cache):
        addresses.add(cache.data_ptr())
        return cache[:1].fill_(1)

    rows = bench(lambda cache: cache[:1].fill_(1), write, inputs=lambda dtype, device: torch.zeros(9 << 20))
    assert set(rows["status"]) == {"ok"} and len(addresses) == 1


def test_inputs_whose_size_depends_on_the_seed_are_checked_too(square, bench):
    sizes = iter([5, 9])
    proxy = square({"inputs": lambda dtype, device: torch.randn(next(sizes))}, mine=torch.square)
    assert set(bench(proxy)["status"]) == {"ok"}


def test_a_gpu_kernel_on_the_cpu_is_never_timed(bench):
    rmsnorm = opbench.ops.rmsnorm
    with opbench.jit.emulate():
        kernel = rmsnorm.backends["cuda_inline"].loader()
    rows = bench(rmsnorm, kernel)
    assert rows.loc["candidate", "status"] == "skipped" and "emulated" in rows.loc["candidate", "reason"]


def test_an_interpreted_triton_kernel_is_never_timed_on_a_gpu():
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    def kernel(pointer):
        pass

    with pytest.raises(NotTimed, match="interpreted"), native_only("cuda"):
        interpreter.InterpretedFunction(kernel)[(1,)](torch.zeros(1))


@given(
    st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.sampled_from([torch.float32, torch.float16])
)
def test_copies_keep_layout_and_sharing_and_notice_any_change(rows, step, offset, dtype):
    base = torch.full((rows, 9), torch.nan, dtype=dtype)
    original = Arguments((base[:, offset::step], {"all": base, "wide": torch.ones(1).expand(7)}, 0.5), "xy")
    copy = original.copy()
    assert [t.stride() for t in copy.tensors.values()] == [t.stride() for t in original.tensors.values()]
    assert copy.can_take_values_of(original) and not copy.differences(original)
    copy.args[0][-1, -1] = 1
    assert copy.differences(original) == {"x", "y['all']"} and base.isnan().all()
    copy.overwrite(original, ["x"])
    assert not copy.differences(original)
    assert distinct_bytes(copy.args[1]["wide"]) == 4
