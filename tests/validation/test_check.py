"""`opbench.check` as its users meet it: rows, reports, oracles, overrides and dying backends."""

import ctypes
import shlex
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.errors import UsageError
from opbench.targets.resolving import resolve_targets
from opbench.validation import CHECK_KEY, CheckOptions, budget, plan_checks
from opbench.validation.probes import gpu


def inputs(dtype, device, rows=8, cols=64):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def square(x):
    return x * x


@pytest.fixture
def check(tmp_path):
    def check(*target, **options):
        defaults = {
            "inputs": inputs,
            "probes": "quick",
            "dtypes": "float32",
            "device": "cpu",
            "artifacts": tmp_path,
        }
        return opbench.check(*target, **defaults | options)

    return check


def rows_of(report, backend="candidate"):
    return report.frame[report.frame.backend == backend]


def wrong_past_column_40(x):
    return x * x + (torch.arange(x.shape[-1]) >= 40)


def test_a_failure_comes_shrunk_located_and_saved(check):
    report = check(square, wrong_past_column_40, only="shape.long")
    row = report.failures.iloc[0]
    assert (row["shape"], row.shrunk_shape) == ("rows=8 cols=4104", "rows=1 cols=41")
    assert "within [:, 40:4104]" in row["where"]
    saved = torch.load(row.artifact)
    assert torch.equal(wrong_past_column_40(*saved["args"]), saved["actual"])
    assert len(report.heat_maps()) == 1
    assert "data:image/png" in report._repr_html_()


def test_the_printed_command_reproduces_the_failure(tmp_path):
    path = tmp_path / "it's a kernel.py"
    path.write_text(
        "import torch\n"
        "variants = {'flag': [False, True]}\n"
        "def inputs(dtype, device, n=8, flag=False): return torch.randn(n, dtype=dtype), flag\n"
        "def reference(x, flag): return x * 2\n"
        "def candidate(x, flag): return x * (3 if flag and len(x) > 20 else 2)\n"
    )
    report = opbench.check(path, probes="quick", dtypes="float32", device="cpu", artifacts=tmp_path)
    assert set(report.failures.variant) == {"flag=True"}
    words = shlex.split(report.failures.reproduce.iloc[0])
    done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "n=21" in done.stdout


def test_a_segfault_is_a_row_and_the_rest_runs(check):
    def candidate(x):
        return ctypes.string_at(0) if len(x) > 30 else x * x

    report = check(square, candidate)
    assert set(report.failures.status) == {"crashed"}
    row = report.failures.iloc[-1]
    assert "SIGSEGV" in row.reason
    assert row.shrunk_shape == "rows=31 cols=1"
    assert len(torch.load(row.artifact)["args"][0]) > 30
    assert rows_of(report).set_index("probe").status["contract.stale"] == "ok"


def test_a_hang_is_a_row_and_the_rest_runs(check):
    def candidate(x):
        time.sleep(0 if len(x) else 600)
        return x * x

    report = check(
        square, candidate, timeout=30 if torch.cuda.is_available() else 3, only=["shape.empty", "shape.one"]
    )
    assert rows_of(report).status.tolist() == ["timeout", "ok", "ok", "ok", "ok"]


def test_a_backend_that_always_dies_is_not_tried_on_every_probe(check):
    rows = rows_of(check(square, lambda x: sys.exit(0)))
    assert rows.status.tolist() == ["crashed"] + ["skipped"] * (len(rows) - 1)
    assert "exited with code 0" in rows.reason.iloc[-1]


def test_a_reference_that_dies_fails_the_check(check):
    report = check(lambda x: x * x if len(x) else ctypes.string_at(0), square, only="shape.empty")
    assert rows_of(report)[["status", "cause"]].to_numpy().tolist() == [
        ["crashed", "reference_crash"],
        ["ok", ""],
    ]
    assert not report.ok


def test_rejected_inputs_are_outside_the_domain(check):
    def even_inputs(dtype, device, n=8):
        if n % 2:
            raise ValueError("n must be even")
        return (torch.rand(n, dtype=dtype) + 1,)

    report = check(torch.log, torch.Tensor.log, inputs=even_inputs)
    reasons = rows_of(report).set_index("probe").reason
    assert report.ok
    assert reasons["shape.one"] == "outside the domain: the input factory raises ValueError: n must be even"
    assert reasons["values.masked"] == "outside the domain: the reference makes a NaN of its own"


def test_a_check_in_which_nothing_ran_is_no_pass(check):
    proxy = opbench.op(inputs=inputs)(square)
    proxy.register("picky", checker=lambda x: "only on Tuesdays")(square)
    report = check(proxy)
    assert not report.ok
    assert "NOT CHECKED" in report.summary()
    assert "declined: only on Tuesdays" in set(rows_of(report, "picky").reason)


def test_agreeing_on_empty_tensors_alone_is_no_pass(check):
    def all_nan(x):
        return (-1 - x.abs()).log()

    report = check(all_nan, square, only=["base", "shape"])
    assert set(rows_of(report).query("status == 'ok'").probe) == {"shape.empty"}
    assert not report.ok
    assert "base, float32: outside the domain: the reference makes a NaN" in report.summary()


def test_a_proxy_of_someone_elses(check):
    class Theirs:
        def available_backends(self):
            return ["fast", "pytorch"]

        def call_with_backend(self, name, x):
            return x * x.abs() if name == "fast" else x * x

    assert set(check(Theirs(), only="base").failures.backend) == {"fast"}


def float32_inside(x):
    return x.float().softmax(-1).to(x.dtype)


def no_float64(x):
    assert x.dtype != torch.float64
    return float32_inside(x)


def reads_bits(x):
    return float32_inside(x.float().view(torch.int32).view(torch.float32)).to(x.dtype)


@pytest.mark.parametrize(
    ("reference", "dtype", "oracle"),
    [
        (lambda x: x.softmax(-1), "float32", "float64"),
        (lambda x: x.softmax(-1), "float64", "float64"),
        (float32_inside, "float32", "float64, with the reference's float32 steps promoted"),
        (no_float64, "float16", "float32: the reference does not run in float64"),
        (no_float64, "float32", "the reference itself"),
        (reads_bits, "float32", "the reference itself"),
    ],
)
def test_every_oracle_is_named_and_tells_right_from_wrong(check, reference, dtype, oracle):
    def candidate(error):
        return lambda x: (x.double().exp() / x.double().exp().sum(-1, keepdim=True) * (1 + error)).to(x.dtype)

    report = check(reference, candidate(0), dtypes=dtype, only="base")
    assert report.ok, report
    assert set(report.frame.oracle) == {oracle}
    assert not check(
        reference, candidate(100 * torch.finfo(getattr(torch, dtype)).eps), dtypes=dtype, only="base"
    ).ok


def test_the_margin_shows_drift_before_it_fails(check):
    def margin(error):
        report = check(square, lambda x: (x.float() ** 2 * (1 + error)).half(), dtypes="float16", only="base")
        return rows_of(report).margin.item()

    assert margin(0) < margin(2**-11) < margin(2**-10) < 1 < margin(2**-7)


def test_an_op_may_override_the_rule(check):
    def rough(x):
        return x * x * 1.001

    assert not check(square, rough, only="base").ok
    assert not check(square, rough, only="base", rule=opbench.Rule(rtol=1e-4)).ok
    assert not check(square, square, only="base", rule=opbench.Rule(compare=lambda a, b: "never")).ok
    proxy = opbench.op(inputs=inputs, rule=opbench.Rule(rtol=0.01, reason="a lookup table"))(square)
    proxy.register("rough")(rough)
    report = check(proxy, only="base")
    assert report.ok
    assert "rtol=0.01 atol=0 (a lookup table)" in report.summary()


def test_a_declared_deviation_is_shown_and_excuses_only_its_probe(check):
    proxy = opbench.op(inputs=inputs)(square)
    proxy.register("mine", deviations={"values.nan": "hardware flushes NaN"})(
        lambda x: square(x.where(x == x, 0))
    )
    report = check(proxy, only=["base", "values.nan"])
    assert report.ok
    assert rows_of(report, "mine").status.tolist() == ["ok", "skipped"]
    assert "hardware flushes NaN" in report.summary()
    proxy.register("mine", deviations={"values.nan": "hardware flushes NaN"})(torch.sin)
    assert check(proxy, only=["base", "values.nan"]).failures.probe.tolist() == ["base"]


def test_pinned_arguments_keep_their_values_and_constants_get_no_gradient(check):
    def two(dtype, device, n=8):
        return torch.randn(n, dtype=dtype), torch.rand(n, dtype=dtype)

    def blend(x, share):
        return x * share

    def assumes_a_probability(x, share):
        return x * share.detach().clamp(0, 1)

    def failing_probes(**declared):
        proxy = opbench.op(inputs=two, **declared)(blend)
        proxy.register("mine")(assumes_a_probability)
        return set(check(proxy, inputs=None).failures.probe)

    assert "base" in failing_probes(pinned="share")
    assert "values.huge" in failing_probes(constants="share")
    assert failing_probes(pinned="share", constants="share") == set()


def test_in_place_ops(check):
    def in_place(candidate):
        proxy = opbench.op(inputs=inputs, mutates="x")(lambda x: x.mul_(2))
        proxy.register("mine")(candidate)
        return check(proxy)

    assert in_place(lambda x: x.copy_(x + x)).ok
    assert "x after the call" in in_place(lambda x: x + x).failures.reason.iloc[0]


def test_forward_only_kernels_must_say_so(check):
    def forward_only(x):
        return square(x).detach()

    failures = check(square, forward_only).failures
    assert set(failures.kind) == {"no gradient"}
    assert "backward=False" in failures.reason.iloc[0]
    assert check(square, forward_only, backward=False).ok


def test_refusing_a_second_backward_is_a_skip(check):
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.saved = [x.detach()]
            return x * x

        @staticmethod
        def backward(ctx, grad):
            if not ctx.saved:
                raise RuntimeError("the buffers were freed")
            return 2 * grad * ctx.saved.pop()

    report = check(square, Once.apply)
    assert report.ok
    assert rows_of(report).set_index("probe").status["gradient.twice"] == "skipped"


def test_a_random_reference_is_matched_draw_for_draw(check):
    def dropout(x):
        return x * (torch.rand(x.shape) > 0.5)

    report = check(dropout, lambda x: dropout(x), only=["base", "contract"])
    assert report.ok
    assert "draws random numbers" in report.summary()


def test_a_shape_that_would_time_out_is_skipped_unless_it_was_asked_for(check, monkeypatch):
    def by_columns(x):
        return torch.stack([column * column for column in x.unbind(1)], 1)

    monkeypatch.setattr(budget.Budget, "_seconds", 1e-9)
    options = {"backends": "candidate", "isolate": False}
    report = check(square, by_columns, only=["base", "shape.long"], **options)
    assert report.ok
    assert report.frame.reason.str.startswith("over the time budget").tolist() == [False, True, True]
    asked = check(square, by_columns, only=["base", "shape.long"], shapes={"cols": [64, 200]}, **options)
    assert set(asked.frame.status) == {"ok"}


def test_a_quadratic_reference_stays_within_the_memory_budget(check):
    def pairs(x):
        return (x @ x.T).sum(-1)

    rows = rows_of(check(pairs, pairs, only="shape.long")).set_index("shape")
    assert rows.status.tolist() == ["skipped", "ok"]
    assert "memory budget" in rows.reason.iloc[0]


def test_checking_leaves_the_callers_state_alone(check):
    before = torch.get_rng_state()
    assert not check(square, lambda x: torch.manual_seed(1) and x * x, isolate=False, only="base").ok
    assert torch.equal(torch.get_rng_state(), before)
    with torch.no_grad():
        assert not check(square, lambda x: x * x.detach(), only="gradient.all").ok


def test_users_text_stays_text(check):
    proxy = opbench.op(inputs=inputs, name="<b>$\\frac$/../x")(square)
    proxy.register("<script>$^$")(torch.sin)
    report = check(proxy, only="base")
    assert "<script>" not in report._repr_html_()
    assert report.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "layot"}, "unknown probe 'layot'"),
        ({"probes": "fast"}, "unknown probe level"),
        ({"timeout": 0}, "timeout must be"),
        ({"inputs": None}, "no input factory"),
        ({"backends": "candidat"}, "did you mean 'candidate'"),
    ],
)
def test_bad_options_name_the_cause(check, options, message):
    with pytest.raises(UsageError, match=message):
        check(square, square, **options)


@given(st.integers(0, 10**6), st.sampled_from(["quick", "full"]), st.sampled_from(opbench.ops.__all__))
def test_a_plan_is_repeatable_and_its_keys_are_unique(seed, level, name):
    (target,) = resolve_targets(name)
    options = CheckOptions(seed=seed, probes=level, dtypes="float32", backends=list(target.backends)[1])
    keys = [tuple(planned.key()[column] for column in CHECK_KEY) for planned in plan_checks(target, options)]
    assert len(set(keys)) == len(keys)
    assert plan_checks(target, options) == plan_checks(target, options)


@pytest.mark.slow
def test_the_pytest_helper_makes_a_test_for_each_backend(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import opbench.testing, torch\n"
        "@opbench.op(inputs=lambda dtype, device, n=8: (torch.randn(n, dtype=dtype, device=device),))\n"
        "def double(x): return x * 2\n"
        "double.register('right')(lambda x: x + x)\n"
        "double.register('wrong')(lambda x: x * x)\n"
        "double.register_lazy('absent', lambda: __import__('not_installed'))\n"
        "test_double = opbench.testing.backend_tests(double, probes='quick', dtypes='float32')\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tmp_path], capture_output=True, text=True, cwd=tmp_path
    )
    assert "1 failed, 2 passed, 1 skipped" in done.stdout
    assert "FAILED test_mine.py::test_double[double-wrong]" in done.stdout


def test_the_huge_probe_grows_past_its_threshold(monkeypatch):
    from opbench.validation.probe_runner import ProbeRunner

    def wraps_around(x):
        return square(x.flatten()[torch.arange(x.numel()) % 2**16].view(x.shape))

    monkeypatch.setattr(gpu, "HUGE_ELEMENTS", 2**16)
    options = CheckOptions(device="cpu", dtypes="bfloat16")
    for candidate, faulty in ((square, False), (wraps_around, True)):
        (target,) = resolve_targets(square, candidate, inputs=inputs)
        outcome = ProbeRunner(target, "candidate", "cpu", options).run(
            "gpu.huge", plan_checks(target, options)[0].case
        )
        assert (bool(outcome.faults), outcome.trial.margin is None) == (faulty, faulty)


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_caught(check):
    def on_default_stream(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return x * x

    assert check(square, torch.square, device="cuda", only="gpu.stream").ok
    assert not check(square, on_default_stream, device="cuda", only="gpu.stream").ok


@pytest.mark.gpu
def test_a_poisoned_context_costs_only_its_own_row(check):
    def out_of_range_when_empty(x):
        if not len(x):
            torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")].cpu()
        return x * x

    report = check(square, out_of_range_when_empty, device="cuda", only=["shape.empty", "shape.one"])
    assert rows_of(report).status.tolist() == ["error", "ok", "ok", "ok", "ok"]
