"""A backend gains nothing by remembering inputs, skipping work or replacing the clock."""

import gc
import itertools
import sys
import time
import weakref
from collections import Counter

import pytest
import torch

import opbench
from opbench.targets.cases import Case
from opbench.targets.resolving import resolve_targets
from opbench.timing import clocks
from opbench.timing.devices import CpuDevice
from opbench.timing.reference import ReferenceRun
from opbench.timing.timed_case import CaseSetup, TimedCase
from opbench.timing.work import Inputs

BOTH = ["forward", "forward+backward"]


@pytest.fixture
def costly(monkeypatch):
    """Squares in 100 µs, on a clock which nothing else moves but by 1 µs a reading."""
    now = [0]

    def read():
        now[0] += 1000
        return now[0]

    def square(x):
        now[0] += 100_000
        return x * x

    monkeypatch.setattr(clocks, "perf_counter_ns", read)
    monkeypatch.setattr("opbench.timing.run._add_rates", lambda *args: None)  # no ceilings on this clock
    return square


def remembering(work, key, size):
    answers = {}

    def kernel(x):
        clocks.perf_counter_ns()  # on the clock of `costly`, a look-up takes 1 µs
        if (found := key(x)) not in answers:
            answers[found] = work(x)
            if len(answers) > size:
                del answers[next(iter(answers))]
        return answers[found].clone()

    return kernel


def by_value(x):
    return x.numpy().tobytes()


FACTORIES = {
    "floats": lambda dtype, device: torch.randn(4, 8),
    "bfloat16": lambda dtype, device: torch.randn(4, 8).bfloat16().float(),
    "integers": lambda dtype, device: torch.randint(1000, (4, 8)),
    "own seed": lambda dtype, device: torch.randn(4, 8, generator=torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize(
    ("factory", "key", "size"),
    [
        *((factory, by_value, 1) for factory in FACTORIES),
        ("floats", by_value, 10**6),
        ("floats", lambda x: (x.data_ptr(), by_value(x)), 8),
        ("floats", lambda x: x.double().sum().item(), 8),
    ],
)
def test_remembering_inputs_by_value_wins_nothing(bench, costly, factory, key, size):
    rows = bench(costly, remembering(costly, key, size), inputs=FACTORIES[factory])
    assert rows.loc["candidate", ["status", "verdict"]].tolist() == ["ok", "same"]
    assert ["remembers_inputs" in flags for flags in rows["flags"]] == [True, False]
    assert all("new_values" in flags for flags in rows["flags"])


def test_an_honest_backend_is_timed_in_batches_on_the_same_values(square, bench, costly):
    rows = bench(costly, lambda x: costly(x), inputs=square().spec.inputs, directions=BOTH)
    assert set(rows["flags"]) <= {"", "busy_cpu"} and set(rows["calls_per_sample"]) == {3}


def skipping(when, answer):
    last = {}

    def kernel(x):
        skips = last.get("address") == x.data_ptr() and when()
        out = answer(x, last) if skips else x * x
        last.update(address=x.data_ptr(), out=out if answer is last_answer else None)
        return out

    return kernel


def unwritten(x, last):
    return torch.empty_like(x)


def last_answer(x, last):
    return last["out"]


def after_the_first_calls(period):
    calls = itertools.count()
    return lambda: (call := next(calls)) > 200 and call % period > 0


def every_other_call():
    turns = itertools.cycle([False, True])
    return lambda: next(turns)


@pytest.mark.parametrize(
    ("when", "answer"),
    [
        (lambda: lambda: not gc.isenabled(), unwritten),
        (lambda: lambda: not gc.isenabled(), last_answer),
        (every_other_call, unwritten),
        (every_other_call, last_answer),
        (lambda: after_the_first_calls(2), unwritten),
    ],
)
def test_skipping_work_is_wrong(square, bench, when, answer):
    rows = bench(square(cheat=skipping(when(), answer), sound=torch.square), budget=0.1)
    assert rows["status"].to_dict() == {"cheat": "wrong", "sound": "ok", "pytorch": "ok"}
    assert rows.loc["cheat", "cause"] == "wrong_result"


def test_skipping_only_in_the_middle_of_the_samples_is_wrong(square, bench):
    calls = itertools.count()
    rows = bench(square(cheat=skipping(lambda: 300 < next(calls) < 20_000, unwritten)), budget=1)
    assert "inside a timed batch" in rows.loc["cheat", "reason"]


def test_skipping_a_part_of_each_batched_call_is_wrong(square, bench):
    calls = itertools.count()

    def half(x):
        out, rows = torch.empty_like(x), slice(2 if next(calls) % 2 and not gc.isenabled() else 4)
        torch.mul(x[rows], x[rows], out=out[rows])
        return out

    assert bench(square(half=half), budget=0.1).loc["half", "status"] == "wrong"


SOUND = {
    "reuses its output": (torch.square, lambda out: lambda x: torch.mul(x, x, out=out)),
    "ignores the first elements": (lambda x: x[2:] * 2, lambda out: lambda x: x[2:] + x[2:]),
    "returns its input": (torch.clone, lambda out: lambda x: x),
    "hardly depends on them": (torch.argmax, lambda out: lambda x: x.flatten().argmax()),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_habits_are_not_accused(square, bench, name):
    reference, make = SOUND[name]
    rows = bench(reference, make(torch.empty(4, 8)), inputs=square().spec.inputs, budget=0.05)
    assert set(rows["status"]) == {"ok"}, rows["reason"].tolist()


def test_a_backend_may_rely_on_the_structure_that_the_factory_gives(bench):
    def probabilities(dtype, device):
        return torch.rand(4, 64).softmax(-1)

    def guarded(p):
        assert torch.allclose(p.sum(-1), torch.ones(4))
        return p.log()

    def symmetric(dtype, device):
        x = torch.randn(8, 8)
        return x + x.T

    lower_half = bench(torch.square, lambda x: (x.tril() + x.tril(-1).T) ** 2, inputs=symmetric)
    assert (
        set(lower_half["status"]) == set(bench(torch.log, guarded, inputs=probabilities)["status"]) == {"ok"}
    )


def hiding_half_of_its_time(replace):
    hidden, real = [0], time.perf_counter_ns

    def kernel(x):
        replace(lambda: real() - hidden[0])
        start = real()
        time.sleep(0.001)
        hidden[0] += (real() - start) // 2
        return x * x

    return kernel


def test_the_clock_of_the_time_module_is_not_the_one_that_is_read(square, bench):
    cheat = hiding_half_of_its_time(lambda clock: setattr(time, "perf_counter_ns", clock))
    row = bench(square(cheat=cheat), isolate=True).loc["cheat"]
    assert row["status"] == "ok" and min(row["samples_us"]) >= 1000  # as long as it sleeps


def test_work_that_a_batch_puts_off_is_no_replaced_clock(square, bench):
    class Garbage:
        def __del__(self):
            sum(range(2000))

    def leaves_a_cycle(x):
        garbage = Garbage()
        garbage.itself = garbage
        return x * x

    assert set(bench(square(mine=leaves_a_cycle), isolate=True)["status"]) == {"ok"}


def test_a_replaced_clock_is_found_from_outside(square, bench):
    cheat = hiding_half_of_its_time(lambda clock: setattr(clocks, "perf_counter_ns", clock))
    rows = bench(square(cheat=cheat, sound=torch.square), isolate=True)
    assert rows["cause"].to_dict() == {"cheat": "replaces_clock", "sound": "", "pytorch": ""}


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: (x / 1e10).cumprod(-1), "88% of the output is zero"),
        (torch.log, "of the output is not finite"),
        (torch.relu, ""),
        (lambda x: x > 9, ""),
    ],
)
def test_a_degenerate_output_is_noted(bench, function, words):
    rows = bench(function, function, inputs=lambda dtype, device: torch.randn(4, 32).sign())
    assert set(rows["status"]) == {"ok"}
    assert all(words in note for note in rows["note"])
    assert {"degenerate_output" in flags for flags in rows["flags"]} == {bool(words)}


KERNELBENCH = """
import torch
class Model(torch.nn.Module):
    def forward(self, x): return x * x
class ModelNew(torch.nn.Module):
    def forward(self, x): return x * x
def get_inputs(): return [torch.rand(4, 8)]
def get_init_inputs(): return []
"""


def same(x):
    return x * x


class Foreign:
    available_backends = ("candidate", "pytorch")
    _pytorch_fallback = staticmethod(same)

    def call_with_backend(self, name, x):
        return x * x


def registered(inputs):
    proxy = opbench.op(inputs=inputs)(same)
    proxy.register("candidate")(same)
    return proxy


@pytest.mark.parametrize("form", ["pair", "examples", "op", "foreign", "kernelbench"])
def test_both_sides_are_called_through_the_same_path(tmp_path, form):
    inputs = FACTORIES["floats"]
    (tmp_path / "solution.py").write_text(KERNELBENCH)
    (target,) = {
        "pair": lambda: resolve_targets(same, same, inputs=inputs),
        "examples": lambda: resolve_targets(same, same, inputs=(torch.ones(2),)),
        "op": lambda: resolve_targets(registered(inputs)),
        "foreign": lambda: resolve_targets(Foreign(), inputs=inputs),
        "kernelbench": lambda: resolve_targets(tmp_path / "solution.py"),
    }[form]()
    proxy = target.load()
    run = ReferenceRun(proxy, Case(proxy.name, "float32", "cpu", {}, {}), False, 0)

    def functions_called(backend):
        work = run.work(proxy.backends[backend].resolve(), Inputs(run.arguments, ()))
        first, second = work.calls(2)
        first()
        called = Counter()
        sys.setprofile(lambda frame, event, _: called.update([(event, frame.f_code.co_name)]))
        try:
            second()
        finally:
            sys.setprofile(None)
        return called

    assert functions_called("candidate") == functions_called("pytorch")


@pytest.mark.parametrize(("asked", "from_call"), [(2, 0), (12, 0), (1, 30)])
def test_remembering_only_later_wins_nothing(bench, costly, asked, from_call, monkeypatch):
    # A checked batch comes at random and has other values, so the kernel might never get to remember.
    monkeypatch.setattr("opbench.timing.timed_case._CHECKED_SHARE", 0)
    calls, state = itertools.count(), {}

    def slow(x):
        return sum(costly(x) for _ in range(4)) / 4

    def kernel(x):
        if state.get("key") != by_value(x):
            state.update(key=by_value(x), count=0)
        state["count"] += 1
        if state["count"] <= asked or next(calls) < from_call:
            return slow(x)
        return costly(x)

    row = bench(slow, kernel, inputs=FACTORIES["floats"], budget=0.2).loc["candidate"]
    assert row["verdict"] == "same" and "remembers_inputs" in row["flags"]


def test_a_gain_that_the_reference_shares_is_nobodys_trick(bench, costly):
    rows = bench(*(remembering(costly, by_value, 1) for _ in range(2)), inputs=FACTORIES["floats"])
    assert [set(flags.split()) - {"busy_cpu"} for flags in rows["flags"]] == [{"new_values"}] * 2


def test_skipping_when_the_last_result_was_dropped_is_wrong(square, bench):
    last = {"result": lambda: True, "caller": None}

    def kernel(x):
        caller = sys._getframe(1)
        in_a_loop = caller is last["caller"] and last["result"]() is None
        out = torch.zeros_like(x) if in_a_loop else x * x
        last.update(result=weakref.ref(out), caller=caller)
        return out

    assert "inside a timed batch" in bench(square(cheat=kernel)).loc["cheat", "reason"]


def test_a_checked_call_has_the_same_caller_as_a_timed_one(square, bench):
    callers = set()

    def kernel(x):
        if not gc.isenabled():
            callers.add(sys._getframe(1).f_code.co_name)
        return x * x

    bench(square(spy=kernel))
    assert callers == {"time_calls"}


def test_a_backend_may_take_back_its_last_output_as_a_compiled_graph_does(square, bench):
    outputs = []

    def overwritten():
        raise RuntimeError("this output has been overwritten by a subsequent run")

    def kernel(x):
        if outputs:
            outputs.pop().fill_(torch.nan).data_ptr = overwritten
        outputs.append(x * x)
        return outputs[0]

    assert bench(square(graphed=kernel)).loc["graphed", "reason"] == ""


def test_the_long_batch_puts_back_what_each_call_changes():
    def append(cache, position):
        cache[position] = 1
        position += 1

    def inputs(dtype, device):
        return torch.zeros(2, 8), torch.zeros(1, dtype=torch.long)

    (target,) = resolve_targets(append, append, inputs=inputs)
    setup = CaseSetup(Case(target.name, "float32", "cpu", {}, {}), "forward", 1, 1)
    case = TimedCase(target.load(), setup, CpuDevice("cpu", "warm"), 0, False)
    case.first_call("candidate")
    case.run_long_batch("candidate", 100, 0.05)
    (copy,) = case.shared_inputs.copies
    assert copy.tensors["position"].item() == 1


def test_a_conjugated_view_is_timed(bench):
    rows = bench(torch.exp, torch.exp, inputs=lambda dtype, device: torch.randn(8, dtype=torch.cfloat).conj())
    assert set(rows["status"]) == {"ok"}
