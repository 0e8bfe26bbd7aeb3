import itertools
import time

import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opbench
from opbench.errors import UsageError
from opbench.targets.target import describe
from opbench.timing import TIMING_COLUMNS, TIMING_KEY, TimingOptions, Timings, plan_timings, run, run_timings
from opbench.timing.ceilings import Ceilings

BOTH = ["forward", "forward+backward"]
QUICK = {"dtypes": "float32", "device": "cpu", "budget": 0.002, "threads": 1, "isolate": False}


def test_a_row_has_every_column_in_its_type(square):
    target = describe(square({"flops": lambda x: x.numel()}, mine=torch.square, broken=lambda x: 1 / 0))
    options = TimingOptions(**QUICK | {"isolate": True})
    rows = {row["backend"]: row for row in run_timings(target, plan_timings(target, options), options)}
    for row in rows.values():
        assert list(row) == list(TIMING_COLUMNS)
        assert all(type(row[name]) is kind or row[name] is None for name, kind in TIMING_COLUMNS.items())
    mine = rows["mine"]
    assert mine["low_us"] <= mine["median_us"] <= mine["high_us"]
    assert mine["speedup_low"] <= mine["speedup"] <= mine["speedup_high"]
    paired = pd.Series(rows["pytorch"]["samples_us"]) / pd.Series(mine["samples_us"])
    assert paired.quantile(0.5, "lower") <= mine["speedup"] * 1.000001
    assert paired.quantile(0.5, "higher") >= mine["speedup"] * 0.999999
    assert (mine["bytes_moved"], mine["flops"], mine["threads"], mine["clock"]) == (256, 32, 1, "wall")
    assert mine["gb_per_s"] == pytest.approx(256 / mine["median_us"] / 1e3)
    assert mine["tflop_per_s"] == pytest.approx(32 / mine["median_us"] / 1e6)
    assert mine["ceiling_tflop_per_s"] > 0 and 0 < mine["ceiling_share"] < 1 and mine["device_name"]
    assert (rows["broken"]["status"], rows["broken"]["median_us"]) == ("error", None)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_part_of_a_plan_gives_exactly_its_rows_still_paired(square, data):
    target = describe(square(mine=torch.square, triton=torch.square))
    options = TimingOptions(**QUICK, shapes={"rows": [1, 2]}, directions=BOTH)
    plan = plan_timings(target, options)
    part = data.draw(st.lists(st.sampled_from(plan), unique_by=lambda item: str(item.key())))
    rows = list(run_timings(target, part, options))
    assert sorted([row[name] for name in TIMING_KEY] for row in rows) == sorted(
        list(i.key().values()) for i in part
    )
    assert all(row["verdict"] for row in rows if row["backend"] == "mine")


def test_planning_runs_no_user_code_and_spreads_the_compile_budget(square):
    proxy = square({"inputs": lambda dtype, device, rows=1: 1 / 0})
    proxy.register_lazy("compiled", lambda: 1 / 0, compiles_per_shape=True)
    for budget, expected in [
        (0, []),
        (1, [256]),
        (2, [1, 256]),
        (3, [1, 16, 256]),
        (None, [1, 4, 16, 64, 256]),
    ]:
        options = TimingOptions(**QUICK, shapes={"rows": [64, 1, 256, 4, 16]}, compile_shapes=budget)
        items = [item for item in plan_timings(describe(proxy), options) if item.backend == "compiled"]
        assert sorted(item.case.shape["rows"] for item in items if not item.skip) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "budget"),
        ({"timeout": None}, "timeout"),
        ({"threads": True}, "threads"),
        ({"compile_shapes": -1}, "compile_shapes"),
        ({"seed": 1.5}, "seed"),
        ({"directions": "backwards"}, "forward\\+backward"),
        ({"directions": []}, "no direction"),
        ({"clocks": "graph"}, "needs a GPU"),
        ({"cache": "tepid"}, "unknown cache"),
        ({"backends": "mien"}, "did you mean 'mine'"),
        ({"backends": []}, "backends is empty"),
        ({"shapes": {"row": 1}}, "did you mean 'rows'"),
        ({"dtype": "float32"}, "did you mean 'dtypes'"),
    ],
)
def test_bad_options_are_named(square, bench, options, message):
    with pytest.raises(UsageError, match=message):
        bench(square(mine=torch.square), **options)


def test_skips_say_why(square, bench):
    def declines(x):
        raise opbench.Declined("not today")

    proxy = square(triton=torch.square, declines=declines)
    proxy.register("picky", checker=lambda x: "needs 16 columns")(torch.square)
    proxy.register_lazy("absent", lambda: __import__("no_such_package"))
    rows = bench(proxy).drop("pytorch")
    assert set(rows["status"]) == {"skipped"}
    for backend, words in {
        "triton": "cuda",
        "declines": "not today",
        "picky": "16",
        "absent": "no_such",
    }.items():
        assert words in rows.loc[backend, "reason"]
    assert rows.loc[["triton", "declines", "picky", "absent"], "cause"].tolist() == [
        "other_device",
        "declined",
        "declined",
        "unavailable",
    ]


def test_shapes_that_cannot_be_had_are_skipped(square, bench):
    shapes = [{"cols": 13}, {"rows": 10**7, "cols": 10**7}, {"rows": 10**12, "cols": 10**12}, {"rows": 0}]
    rows = bench(square(), shapes=shapes)
    assert rows["status"].tolist() == ["skipped", "skipped", "skipped", "ok"]
    assert rows["cause"].tolist() == ["outside_domain", "out_of_memory", "out_of_memory", ""]
    assert "must not be 13" in rows["reason"].iloc[0]
    assert "needs about" in rows["reason"].iloc[1] and "too large" in rows["reason"].iloc[2]


def test_a_case_that_the_reference_rejects_is_skipped_and_a_broken_factory_is_an_error(square, bench):
    assert (
        bench(torch.linalg.inv, torch.inverse, inputs=square().spec.inputs)["status"].tolist()
        == ["skipped"] * 2
    )
    assert bench(square({"inputs": lambda dtype, device: {}["x"]}))["status"].tolist() == ["error"]


def test_backward_is_timed_where_there_is_one(square, bench):
    rows = bench(square(mine=torch.square, forward_only=lambda x: x.detach() ** 2), directions=BOTH[1])
    assert rows["status"].to_dict() == {"mine": "ok", "forward_only": "skipped", "pytorch": "ok"}
    assert rows.loc["mine", "bytes_moved"] == 4 * 128  # input, output, and the gradient of each
    argmax = bench(torch.argmax, torch.argmax, inputs=square().spec.inputs, directions=BOTH)
    assert argmax["status"].tolist() == ["ok", "ok", "skipped", "skipped"]


def test_rows_name_the_backend_that_dispatch_picks_even_if_it_was_not_timed(square, bench):
    proxy = square()
    proxy.register("small", checker=lambda x: len(x) < 3, backward=False)(torch.square)
    rows = bench(proxy, backends="pytorch", shapes={"rows": [1, 4]}, directions=BOTH)
    assert rows["dispatched"].tolist() == ["small", "pytorch", "pytorch", "pytorch"]


def test_only_a_target_that_dispatches_says_what_it_picks(square, bench):
    class Foreign:
        def available_backends(self):
            return ["first", "second", "pytorch"]

        def call_with_backend(self, name, x):
            return x * x

    inputs = square().spec.inputs
    assert set(bench(torch.square, torch.square, inputs=inputs)["dispatched"]) == {""}
    assert set(bench(Foreign(), inputs=inputs)["dispatched"]) == {""}
    Foreign.explain = lambda self, x: {"first": "too small", "second": "chosen"}
    assert set(bench(Foreign(), inputs=inputs)["dispatched"]) == {"second"}


def test_peak_memory_counts_temporaries(square, bench):
    rows = bench(square(wasteful=lambda x: x.repeat(10, 1)[:4] * x))
    assert rows["peak_bytes"].to_dict() == {"wasteful": 11 * 128, "pytorch": 128}


def test_the_first_call_is_reported_apart_and_inputs_are_made_outside_the_clock(square, bench, monkeypatch):
    skew, made = [0], []
    monkeypatch.setattr("opbench.timing.clocks.perf_counter_ns", lambda: time.perf_counter_ns() + skew[0])

    def compiles(x):
        skew[0] = 2 * 10**12
        return x * x

    def inputs(dtype, device):
        made.append(dtype)
        return torch.randn(4, dtype=dtype)

    rows = bench(square({"inputs": inputs}, compiles=compiles))
    assert rows.loc["compiles", "first_call_us"] > 1e9 > rows.loc["pytorch", "first_call_us"]
    assert len(made) == 2  # before and after


def test_a_result_beyond_the_ceiling_is_suspect(square, bench):
    rows = bench(square({"bytes_moved": lambda x: 1e13}))
    assert rows.loc["pytorch", "suspect"] and "GB/s" in rows.loc["pytorch", "note"]
    assert "TFLOP/s" in bench(square({"flops": lambda x: 1e15})).loc["pytorch", "note"]


def test_a_ceiling_that_was_measured_low_is_measured_again_before_anyone_is_accused(
    square, bench, monkeypatch
):
    low = Ceilings({1 << 18: 1.0})
    monkeypatch.setattr(run, "_ceilings", {("cpu", 1): (float("inf"), low)})
    assert not bench(square())["suspect"].any()
    assert low.bandwidth(256) > 1e6


def test_the_ceiling_follows_the_working_set():
    ceilings = Ceilings({1000: 50.0, 4000: 100.0, 16000: 25.0})
    assert [ceilings.bandwidth(size) for size in (10, 4000, 8000, 1e9)] == pytest.approx([100, 100, 50, 25])
    assert ceilings.beaten(8000 / 120, 8000, None, "float32") is None
    assert ceilings.beaten(32000 / 120, 32000, None, "float32")


def test_variants_and_dtypes_are_crossed(bench):
    def inputs(dtype, device, power=2):
        return torch.rand(8, dtype=dtype), power

    proxy = opbench.op(inputs=inputs, variants={"power": [2, 3]})(lambda x, power: x**power)
    assert bench(proxy)["variant"].tolist() == ["power=2"]
    rows = bench(proxy, variants={"power": [2, 3]}, dtypes=["fp32", "BF16"], cache="COLD", budget=0.001)
    expected = itertools.product(["float32", "bfloat16"], ["power=2", "power=3"], ["cold"])
    assert list(zip(rows["dtype"], rows["variant"], rows["cache"], strict=True)) == list(expected)


def test_a_file_is_a_target(tmp_path, bench):
    (tmp_path / "cube.py").write_text(
        "import torch\n"
        "def inputs(dtype, device, size=8): return torch.randn(size, dtype=dtype, device=device)\n"
        "def reference(x): return x**3\n"
        "def candidate(x): return x * x * x\n"
    )
    assert bench(tmp_path / "cube.py", isolate=True)["status"].to_dict() == {
        "candidate": "ok",
        "pytorch": "ok",
    }


def test_the_display_keeps_names_as_text_and_shows_failures(square):
    proxy = square(**{"<b>fast</b>": torch.square, "off": lambda x: x + 1})
    timings = opbench.bench(proxy, **QUICK)
    assert "&lt;b&gt;fast" in timings._repr_html_() and "<b>fast" not in timings._repr_html_()
    assert "<b>fast</b>" in repr(timings) and "off: wrong" in repr(timings)
    assert "off: wrong" in repr(Timings(timings.frame[timings.frame["backend"] == "off"]))
    assert repr(Timings.from_rows([])) == "No timings."
    assert timings.plot("speedup")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(UsageError, match="several ops"):
        Timings(pd.concat([timings.frame, timings.frame.assign(op="other")])).plot()


def test_an_op_that_draws_random_numbers_is_checked_on_the_same_draws(square, bench):
    rows = bench(
        torch.nn.functional.dropout,
        lambda x: torch.dropout(x, 0.5, True),
        inputs=square().spec.inputs,
        directions=BOTH,
    )
    assert set(rows["status"]) == {"ok"}


@pytest.mark.slow
def test_torch_compile_is_timed_within_its_budget_of_shapes(bench):
    rows = bench(
        "rmsnorm",
        backends="torch_compile",
        shapes={"rows": [1, 8]},
        directions=BOTH,
        compile_shapes=1,
        isolate=True,
        timeout=600,
    )
    assert rows["status"].tolist() == ["skipped", "skipped", "ok", "ok"]


def test_an_8_bit_input_doubles_the_compute_ceiling(bench):
    def ceiling(storage):
        def inputs(dtype, device):
            return (torch.ones(8, device=device).to(storage),)

        op = opbench.op(inputs=inputs, flops=lambda x: 8)(lambda x: x.float())
        return bench(op).loc["pytorch", "ceiling_tflop_per_s"]

    ceiling(torch.int16)  # measures the ceiling, which is then kept
    assert ceiling(torch.int8) == 2 * ceiling(torch.int16)


def test_example_arguments_may_leave_out_defaults_that_the_cost_model_needs(bench):
    rows = bench(
        opbench.ops.conv2d, inputs=(torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)), backends="vendor"
    )
    assert rows.loc["vendor", "flops"] == 2 * 27 * 18
