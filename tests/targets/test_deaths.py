"""What a factory or a reference that hangs or exhausts memory costs `check`, `bench` and `profile`."""

import os
import shutil
import time

import pytest
import torch
from projects import DOUBLE

import opbench
from opbench.errors import UsageError
from opbench.machine import host
from opbench.process import workers
from opbench.targets.resolving import resolve_targets

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a worker must inherit the test's state")
DTYPES = ["float32", "bfloat16"]
BENCH = {"device": "cpu", "budget": 0.005, "threads": 1}


@pytest.fixture
def hang(tmp_path, monkeypatch):
    """A function that hangs. The timeout ends as soon as it does, so no test depends on the clock."""
    log, check = tmp_path / "hangs", workers.Worker._check
    log.touch()

    def check_at_once(worker):
        if str(worker.child.pid) in log.read_text().split():
            worker._phase, worker._deadline = worker._read_phase(), 0
        check(worker)

    def hang():
        with log.open("a") as file:
            print(os.getpid(), file=file)
        time.sleep(600)

    monkeypatch.setattr(workers.Worker, "_check", check_at_once)
    hang.count = lambda: len(log.read_text().split())
    return hang


def make(in_factory=lambda n: None, in_reference=lambda x: None, default=8):
    def inputs(dtype, device, n=default):
        in_factory(n)
        return (torch.randn(n, dtype=dtype, device=device),)

    def double(x):
        in_reference(x)
        return x * 2

    op = opbench.op(inputs=inputs, dtypes=[getattr(torch, name) for name in DTYPES])(double)
    op.register("sound")(lambda x: x + x)
    op.register("wrong_at_5")(lambda x: x + x + (len(x) == 5))
    return op


def check(op, sizes=(5,), **more):
    return opbench.check(op, device="cpu", probes="quick", backward=False, shapes={"n": list(sizes)}, **more)


@pytest.mark.parametrize(("where", "who"), [("in_factory", "input factory"), ("in_reference", "reference")])
@pytest.mark.parametrize("only", [None, ["values", "layout"]])
def test_an_op_that_always_hangs_costs_a_check_one_timeout(hang, where, who, only):
    report = check(make(**{where: lambda _: hang()}), only=only)
    assert hang.count() == 1
    assert report.headline().startswith(f"FAILED: the {who} of double hung")
    assert report.failures[["backend", "status"]].to_numpy().tolist() == [["pytorch", "timeout"]]
    assert "test_deaths.py, line" in report.summary()


@pytest.mark.parametrize("where", ["in_factory", "in_reference"])
def test_and_a_timing_one(hang, where):
    op, both = make(**{where: lambda _: hang()}), ["forward", "forward+backward"]
    timings = opbench.bench(op, shapes={"n": [1, 2, 3]}, directions=both, **BENCH)
    assert hang.count() == 1
    assert timings.frame["cause"].value_counts().to_dict() == {"after_failure": 35, "reference_crash": 1}
    assert "double, the op itself: timeout" in repr(timings)


def test_and_a_profile_one(hang):
    profile = opbench.profile(make(lambda n: hang()), device="cpu")
    assert hang.count() == 1 and not profile.ok


def test_and_one_while_gpu_code_is_placed(hang):
    op = make(lambda n: hang())
    op.register("asks")(lambda x: x.cuda() * 2)
    report = opbench.check(op, probes="quick")
    assert (hang.count(), len(report.failures)) == (1, 1)


def test_a_factory_that_exhausts_memory_is_tried_once(monkeypatch, tmp_path):
    limit = host.resident_bytes(os.getpid()) + (200 << 20)

    def hoard(n):
        (tmp_path / str(os.getpid())).touch()
        kept = []
        while host.resident_bytes(os.getpid()) < 1.05 * limit:  # a fork starts with less than its parent
            kept.append(torch.ones(1 << 24))
        time.sleep(600)

    monkeypatch.setenv("OPBENCH_MEMORY_GIB", str(limit / 2**30))
    assert check(make(hoard)).headline().startswith("FAILED: the input factory of double ran out of memory")
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hangs_on", "count"),
    [
        (lambda x: len(x) == 100, 1),
        (lambda x: len(x) == 16, 1),  # only the budgets try this size
        (lambda x: x.isnan().any(), 1),
        (lambda x: x.dtype == torch.bfloat16, 1),
        (lambda x: len(x) >= 100, 3),  # a larger shape of the probes comes before the two smallest
    ],
)
def test_a_later_hang_hides_no_fault_elsewhere(hang, hangs_on, count):
    op = make(in_reference=lambda x: hangs_on(x) and hang())
    report = check(op, [100, 200, 300, 400, 5])
    assert hang.count() == count
    assert set(report.failures["backend"]) == {"wrong_at_5"}


@pytest.mark.slow
def test_nor_does_a_large_default_shape_where_a_small_one_is_given(hang):
    report = check(make(lambda n: n > 1000 and hang(), default=1 << 21))
    assert set(report.failures["backend"]) == {"wrong_at_5"}
    assert "the input factory hung" in report.headline()


@pytest.mark.slow
def test_a_backend_that_makes_the_reference_hang_is_blamed_and_hides_no_other(hang):
    held = []
    op = make(in_reference=lambda x: held and hang())
    op.register("keeps_a_lock")(lambda x: (held.append(len(x)), x + x)[1])
    op.register("wrong_on_strides")(lambda x: x + x + (not x.is_contiguous()))
    failures = check(op, dtypes="float32", only=["base", "layout"], strict=True).failures
    assert {"keeps_a_lock", "wrong_on_strides"} <= set(failures["backend"])


@pytest.mark.parametrize("call", [opbench.check, opbench.bench, opbench.profile])
def test_an_import_has_the_callers_timeout(call, tmp_path):
    (tmp_path / "hangs.py").write_text("import time; time.sleep(600)")
    with pytest.raises(UsageError, match=r"no answer within 0\.1 s"):
        call(tmp_path / "hangs.py", timeout=0.1)


@pytest.mark.slow
def test_but_a_build_does_not_count(tmp_path):
    (tmp_path / "ninja").symlink_to(shutil.which("sleep"))
    build = f"import subprocess; subprocess.run(['sleep', '4'], executable={str(tmp_path / 'ninja')!r})\n"
    (tmp_path / "builds.py").write_text(build + DOUBLE)
    assert [target.name for target in resolve_targets(tmp_path / "builds.py", timeout=3)] == ["double"]


def test_a_timing_that_hangs_at_its_first_shape_keeps_the_others(hang):
    frame = opbench.bench(make(lambda n: n == 100 and hang()), shapes={"n": [100, 4]}, **BENCH).frame
    assert hang.count() == 1
    assert list(frame["status"] == "ok") == list(frame["shape"] == "n=4")
