"""Failures, warnings and refusals; several causes in one row; and the limits on budgets and shrinking."""

import ctypes
import itertools
import json
import shlex
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.targets.arguments import Arguments
from opbench.targets.cases import Case
from opbench.validation import budget, shrinking
from opbench.validation.guards import is_guard
from opbench.validation.oracle import Oracle
from opbench.validation.time_estimate import TimeEstimator
from opbench.validation.verdict import Verdict, margin_if_near


def inputs(dtype, device, rows=8, cols=64):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def double(x):
    return 2 * x


@pytest.fixture
def check(tmp_path):
    def check(candidate, only, reference=double, **options):
        defaults = {"inputs": inputs, "probes": "quick", "dtypes": "float32", "device": "cpu"}
        defaults |= {"backends": "candidate", "isolate": False, "artifacts": tmp_path}
        return opbench.check(reference, candidate, only=only, **defaults | options)

    return check


def outcomes(report):
    return report.frame[["status", "level"]].to_numpy().tolist()


def guarded(condition):
    def candidate(x):
        assert condition(x), "not this one"
        return 2 * x

    return candidate


def with_backward(backward):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Double.apply


def test_a_guard_refuses_and_fails_only_under_strict(check):
    candidate, probes = guarded(torch.Tensor.is_contiguous), ["base", "layout.transposed"]
    report = check(candidate, probes)
    assert report.ok
    assert outcomes(report) == [["ok", ""], ["skipped", "refusal"]]
    row = report.frame.iloc[1]
    assert (row.cause, row.line.partition(":")[0]) == ("refused", "test_levels.py")
    assert "checker" in row.remedy
    strict = check(candidate, probes, strict=True)
    assert not strict.ok
    assert outcomes(strict) == [["ok", ""], ["error", "refusal"]]
    assert "strict=True" in strict.frame.reproduce[1]


@pytest.mark.parametrize(
    ("condition", "only", "shapes"),
    [
        (lambda x: x.shape[1] != 64, "base", None),
        (lambda x: x.shape[1] != 5, "shape.given", {"cols": 5}),
        (len, "shape.empty", {"rows": 0}),
    ],
)
def test_a_guard_may_not_reject_base_a_given_shape_or_an_empty_batch(check, condition, only, shapes):
    assert outcomes(check(guarded(condition), only, shapes=shapes)) == [["error", "failure"]]


def test_a_guard_may_not_reject_a_gradient_that_autograd_sends(check):
    report = check(with_backward(guarded(torch.Tensor.is_contiguous)), "upstream.expanded")
    assert outcomes(report) == [["error", "failure"]]


def test_any_exception_on_a_width_of_0_is_a_refusal_but_a_wrong_answer_is_not(check):
    report = check(lambda x: 2 * x.reshape(-1, x.shape[-1]), "shape.empty")
    assert outcomes(report) == [["ok", ""], ["skipped", "refusal"]]
    silent = check(lambda x: x.sum(1) + (not x.shape[1]), "shape.empty", lambda x: x.sum(1))
    assert outcomes(silent) == [["ok", ""], ["wrong", "failure"]]


def test_a_refusal_does_not_hide_a_later_part_of_the_probe(check):
    def candidate(x):
        if x.stride(1) != 1:
            raise ValueError("the last axis must be dense")
        return 2 * x.as_strided(x.shape, (x.shape[1], 1))

    (row,) = check(candidate, "layout.stepped", probes="full").frame.itertuples()
    assert (row.status, row.level) == ("wrong", "failure")
    assert [other["level"] for other in json.loads(row.also)] == ["refusal"]


def raises_memory_error():
    raise MemoryError("the real bug")


def passes_on_an_error():
    try:
        torch.ones(2).view(3)
    except RuntimeError as error:
        raise ValueError("the launch failed") from error


def raises_its_own():
    raise NotImplementedError("head_dim must be 64")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (raises_its_own, True),
        (lambda: torch._check(False, lambda: "too wide"), True),
        (lambda: torch.ones(2).view(3), False),
        (lambda: torch.nn.functional.dropout(torch.ones(2), p=2), False),
        (lambda: torch.ops.aten.view(torch.ones(2), [3]), False),
        (lambda: int("wide"), False),
        (lambda: {}[64], False),
        (raises_memory_error, False),
        (passes_on_an_error, False),
    ],
)
def test_what_counts_as_a_guard(call, expected):
    with pytest.raises(Exception, match=r".") as raised:
        call()
    assert is_guard(raised.value) == expected


def test_two_exceptions_have_two_symptoms(check):
    def candidate(x):
        flat = x.reshape(-1, x.shape[-1])
        return 2 * flat if x.shape[-1] < 1000 else raises_memory_error()

    rows = check(candidate, ["shape.empty", "shape.long"], strict=True).failures
    assert [symptom.split()[0] for symptom in rows.symptom] == ["RuntimeError", "MemoryError"]
    assert rows.level.tolist() == ["refusal", "failure"]


def test_a_broken_contract_does_not_hide_a_wrong_gradient(check):
    rows = check(with_backward(lambda grad: grad.mul_(3)), ["base", "gradient.all"]).frame
    assert rows.kind.tolist() == ["value", "mutation"]  # each cause leads a row, and so is shrunk
    assert [json.loads(text)[0]["kind"] for text in rows.also] == ["mutation", "value"]
    assert "reuses_buffers" in rows.remedy[1]


def test_a_wrong_dtype_does_not_hide_a_wrong_value(check):
    (row,) = check(lambda x: 3 * x.double(), "base", backward=False).frame.itertuples()
    assert [row.kind, json.loads(row.also)[0]["kind"]] == ["metadata", "value"]


@pytest.mark.parametrize(("factor", "ok"), [(2, True), (3, False)])
def test_a_backward_may_reuse_its_buffers_once_declared(factor, ok):
    op = opbench.op(inputs=inputs, dtypes=[torch.float32])(double)
    op.register("mine", reuses_buffers=True)(with_backward(lambda grad: grad.mul_(factor)))
    options = {"backends": "mine", "device": "cpu"}
    assert opbench.check(op, only=["base", "gradient"], strict=True, isolate=False, **options).ok == ok
    timings = opbench.bench(op, directions="forward+backward", budget=0.02, **options).frame
    assert set(timings[timings.backend == "mine"].status) == {"ok" if ok else "wrong"}


def test_a_fixed_cost_drops_no_wide_shape(check, monkeypatch):
    def slow(x):
        end = time.process_time() + 0.02
        while time.process_time() < end:
            pass
        return x[:, :4096].sum(1)

    monkeypatch.setattr(budget.Budget, "_seconds", 0.5)  # 64 times a call's cost would be 1.3 s
    monkeypatch.setattr(shrinking, "MAX_TRIES", 0)
    report = check(slow, ["base", "shape"], lambda x: x.sum(1), backward=False)
    assert report.failures["shape"].tolist() == ["rows=8 cols=4104"]


@given(st.floats(0, 100), st.floats(1e-9, 1e-3))
def test_only_the_cost_that_grows_counts_against_the_budget(fixed, per_element):
    def case(size):
        return Case("op", "float32", "cpu", {"n": size}, {})

    estimator = TimeEstimator(lambda case: fixed + per_element * case.shape["n"])
    for size in (1, 64):
        estimator.record(case(size), fixed + per_element * size)
    growing = per_element * 4096
    assert estimator.exceeds(case(4096), growing / 2)
    assert not estimator.exceeds(case(4096), growing * 2)


def test_a_probe_that_the_budget_drops_whole_gets_its_smallest_width(check, monkeypatch):
    monkeypatch.setattr(budget.Budget, "_seconds", 1)
    monkeypatch.setattr(TimeEstimator, "exceeds", lambda self, case, seconds: seconds < 5)
    rows = check(lambda x: x + x, ["base", "shape.long"]).frame.set_index("shape")
    assert rows.status.to_dict() == {
        "rows=8 cols=64": "ok",
        "rows=4104 cols=32": "skipped",
        "rows=8 cols=4104": "ok",
    }


def test_shrinking_stops_at_its_time_limit(monkeypatch):
    clock, tried = itertools.count(), []
    monkeypatch.setattr(shrinking.time, "monotonic", lambda: next(clock))
    shrink = shrinking.Shrinker((), timeout=48)  # 4 ticks for each, and 12 for all
    shrink({"n": 10**6}, lambda shape: tried.append(shape), "first")
    assert len(tried) == 3
    for group in range(10):
        shrink({"n": 10**6}, lambda shape: tried.append(shape), group)
    assert len(tried) == 3


@pytest.mark.slow
def test_the_command_of_a_warning_reproduces_it(tmp_path):
    path = tmp_path / "scaled.py"
    path.write_text(
        "import torch\n"
        "def inputs(dtype, device, n=8): return torch.randn(n, dtype=dtype), 1.0\n"
        "def reference(x, scale): return x * scale\n"
        "def candidate(x, scale): return x.clone()\n"
    )
    report = opbench.check(path, only=["base", "argument"], dtypes="float32", strict=True, artifacts=tmp_path)
    command = [sys.executable, "-m", *shlex.split(report.failures.reproduce.iloc[0])]
    again = subprocess.run(command, capture_output=True, text=True, check=False)
    assert again.returncode == 1
    assert "scale set to 0.6" in again.stdout


def test_a_crash_on_a_width_of_0_is_a_warning(check):
    report = check(lambda x: 2 * x if x.numel() else ctypes.string_at(0), "shape.empty", isolate=True)
    assert outcomes(report) == [["crashed", "failure"], ["skipped", "warning"]]


def test_two_plain_functions_can_declare_that_buffers_are_reused(check):
    candidate = with_backward(lambda grad: grad.mul_(2))
    assert [check(candidate, "base", reuses_buffers=each).ok for each in (False, True)] == [False, True]


@given(st.integers(0, 2**31), st.integers(0, 12), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_margin_without_the_oracle_bounds_the_one_with_it(seed, roundings, dtype):
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(2, 100, generator=generator, dtype=torch.float64)
    oracle = Oracle(torch.sin, Arguments([x.to(dtype)], ["x"]))
    usual = oracle.usual["output"]
    actual = (usual * (1 + noise * roundings * torch.finfo(dtype).eps / 8)).to(dtype)
    bound = margin_if_near(actual, usual, opbench.Rule())
    assert bound is not None or roundings > 1
    if bound is not None:
        verdict = Verdict(oracle, "output", opbench.Rule(), lambda name: None)
        assert verdict.margin(actual, bias=False) <= bound * 1.01


def test_at_the_quick_level_a_guard_on_one_argument_hides_no_other(check):
    def candidate(x, weight):
        assert x.is_contiguous()
        return x * weight.as_strided(weight.shape, [1])

    def with_weight(dtype, device):
        return torch.randn(4, 8), torch.randn(8)

    report = check(candidate, "layout.stepped", lambda x, weight: x * weight, inputs=with_weight)
    assert report.failures.reason.item().startswith("weight stepped")


@pytest.mark.parametrize(("error", "level"), [(2e-6, "warning"), (1e-4, "failure")])
def test_a_digit_lost_at_extreme_values_is_a_warning(check, error, level):
    report = check(lambda x: 2 * x * (1 + error), "values.huge", backward=False)
    assert report.frame.level.tolist() == [level]


def test_tritons_limits_on_a_block_count_as_guards():
    triton = pytest.importorskip("triton")
    assert is_guard(triton.OutOfResources(787456, 101376, "shared memory"))


def test_an_overwritten_input_is_one_cause_in_every_probe(check):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.x.cos_()

    rows = check(
        Sine.apply, ["base", "values.ties", "contract.repeat"], lambda x: x.sin(), probes="full"
    ).frame
    assert (set(rows.symptom), set(rows.also)) == ({"mutation: inputs"}, {""})


def test_a_guard_may_replace_a_failed_lookup():
    def candidate():
        try:
            {}[64]
        except KeyError:
            raise ValueError("unsupported width") from None

    with pytest.raises(ValueError, match="width") as raised:
        candidate()
    assert is_guard(raised.value)


EXTENSION = """
extern void *PyExc_RuntimeError;
void PyErr_Format(void *, const char *, ...);
void check(int width) { PyErr_Format(PyExc_RuntimeError, "width %d is not a multiple of eight", width); }
void pass_on(const char *text) { PyErr_Format(PyExc_RuntimeError, "%s", text); }
"""


def test_an_extensions_own_check_is_a_guard_and_an_error_that_it_passes_on_is_not(tmp_path):
    compiler = ["c++", "-x", "c", "-shared", "-fPIC", "-o", tmp_path / "extension.so", "-"]
    subprocess.run(compiler, input=EXTENSION, text=True, check=True)
    extension = ctypes.PyDLL(tmp_path / "extension.so")
    with pytest.raises(RuntimeError) as own:
        extension.check(12)
    with pytest.raises(RuntimeError) as passed_on:
        extension.pass_on(b"mat1 and mat2 shapes cannot be multiplied (8x3 and 4x4)")
    assert (is_guard(own.value), is_guard(passed_on.value)) == (True, False)


def unimplemented(unless):
    def backward(grad):
        if not unless(grad):
            raise NotImplementedError
        return 2 * grad

    return with_backward(backward)


def test_a_backward_that_is_not_implemented_is_a_refusal_unless_only_for_some_gradients(check):
    probes = ["base", "gradient.all", "upstream.transposed"]
    never = check(unimplemented(lambda grad: False), probes)
    assert outcomes(never) == [["ok", ""], ["skipped", "refusal"], ["skipped", ""]]
    assert outcomes(check(unimplemented(torch.Tensor.is_contiguous), probes))[2] == ["error", "failure"]


def test_faults_on_different_dimensions_are_different_causes(check):
    def candidate(x):
        return 2 * x + (x.shape[1] == 1) + (len(x) > 2000)

    summary = check(candidate, ["base", "shape.one", "shape.long"], backward=False).summary()
    assert "wrong on shape.one" in summary
    assert "wrong on shape.long" in summary


def test_a_fault_that_needs_an_earlier_call_gets_the_command_of_the_whole_check(check):
    widths = []

    def candidate(x):
        widths.append(x.shape[1])
        return 2 * x + (widths[0] != widths[-1])

    row = check(candidate, ["base", "shape.odd"], isolate=True).failures.iloc[0]
    assert "only=['base', 'shape.odd']" in row.reproduce
    assert "an earlier call" in row.reason


def test_a_reference_that_crashes_on_other_arguments_fails_the_check(check):
    def reference(x, scale=2.0):
        return scale * x if scale else ctypes.string_at(0)

    report = check(lambda x, scale=2.0: scale * x, ["base", "argument.scalar"], reference, isolate=True)
    assert report.failures.cause.tolist() == ["reference_crash"]


def test_a_sparse_input_is_checked(check):
    def sparse(dtype, device):
        return (torch.eye(4).to_sparse(),)

    report = check(lambda x: x.to_dense() * 2, ["base", "values"], lambda x: 2 * x.to_dense(), inputs=sparse)
    assert report.ok, report
