"""Each check that is not `ok` says why in `cause`."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opbench
from opbench._compat import Missing, dispatcher
from opbench._compat import validation as private_names
from opbench.batch import measuring
from opbench.jit.emulator.session import OverBudget
from opbench.params.plan import RunConfig
from opbench.statuses import Cause
from opbench.store.journal import Journal
from opbench.targets.resolving import resolve_targets
from opbench.validation import budget, noise

DISK_FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def inputs(dtype, device, cols=64):
    return (torch.randn(cols, dtype=dtype, device=device),)


def square():
    return opbench.op(inputs=inputs, dtypes=[torch.float32], name="square")(lambda x: x * x)


def raising(error):
    def kernel(*_):
        raise error

    return kernel


def check(op, tmp_path, only="base", isolate=False):
    options = {"probes": "quick", "device": "cpu", "artifacts": tmp_path, "isolate": isolate}
    return opbench.check(op, backends="mine", only=only, **options).frame


@pytest.mark.parametrize(
    ("kernel", "options", "only", "status", "cause"),
    [
        (lambda x: x * x, {}, "base", "ok", ""),
        (lambda x: x + x, {}, "base", "wrong", "wrong_result"),
        (lambda x: x.mul_(x).clone(), {}, "base", "wrong", "mutates_input"),
        (lambda x: x * x + 0 * torch.rand(1), {}, "base", "wrong", "changes_state"),
        (raising(KeyError()), {}, "base", "error", "exception"),
        (raising(SyntaxError()), {}, "base", "error", "broken_source"),
        (raising(DISK_FULL), {"deviations": {"base": "why"}}, "base", "error", "disk_full"),
        (raising(torch.OutOfMemoryError()), {}, "base", "skipped", "out_of_memory"),
        (raising(OverBudget("too many")), {}, "base", "skipped", "over_budget"),
        (lambda x: x + x, {"deviations": {"base": "why"}}, "base", "skipped", "known_deviation"),
        (lambda x: x * x, {"checker": lambda x: "no memory"}, "base", "skipped", "declined"),
        (lambda x: x * x, {"backward": False}, "gradient.all", "skipped", "no_backward"),
        (lambda x: x * x, {}, "layout.transposed", "skipped", "not_applicable"),
    ],
)
def test_how_a_call_ends(tmp_path, kernel, options, only, status, cause):
    op = square()
    op.register("mine", **options)(kernel)
    assert check(op, tmp_path, only)[["status", "cause"]].to_numpy().tolist() == [[status, cause]]


@pytest.mark.parametrize(
    ("error", "cause"),
    [(ImportError("no"), "unavailable"), (NameError("tl"), "broken_source"), (DISK_FULL, "disk_full")],
)
def test_how_a_load_ends(tmp_path, error, cause):
    op = square()
    op.register_lazy("mine", raising(error))
    assert check(op, tmp_path)["cause"].item() == cause
    assert opbench.status(op).set_index("backend")["cause"].to_dict() == {"mine": cause, "pytorch": ""}


@pytest.mark.parametrize(
    ("die", "causes"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["out_of_memory", "after_failure"]),
        (lambda: os._exit(3), ["crash", "after_failure"]),
        (lambda: (os.write(2, str(DISK_FULL).encode()), os._exit(1)), ["disk_full", "disk_full"]),
    ],
)
def test_how_a_worker_dies(tmp_path, die, causes):
    op = opbench.op(inputs=lambda dtype, device: torch.ones(1), dtypes=[torch.float32], name="one")(torch.neg)
    op.register("mine")(lambda x: die())
    assert list(check(op, tmp_path, ["base", "values.zeros"], isolate=True)["cause"]) == causes


def test_a_shape_over_the_budget(tmp_path, monkeypatch):
    monkeypatch.setitem(budget.MAX_ELEMENTS, "cpu", 1)
    op = square()
    op.register("mine")(lambda x: x * x)
    assert check(op, tmp_path, "shape.long")["cause"].item() == "over_budget"


def test_a_row_that_a_full_disk_spoilt_is_not_recorded(tmp_path):
    op = square()
    op.register_lazy("mine", raising(DISK_FULL))
    with pytest.raises(OSError, match="1 rows could not be made"):
        measuring.record_missing(RunConfig({}, resolve_targets(op)), "availability", tmp_path, "job")
    assert list(Journal(tmp_path, "job").recorded(["backend"])) == [("pytorch",)]


@pytest.mark.parametrize(
    ("module", "name"),
    [(noise, "decompositions"), (dispatcher, "_DispatchMode"), (private_names, "_version")],
)
def test_losing_a_private_name_skips_the_checks_that_need_it(tmp_path, monkeypatch, module, name):
    op = opbench.op(inputs=inputs, dtypes=[torch.float32], name="softmax")(lambda x: x.softmax(0))
    op.register("mine")(lambda x: x.softmax(0) * (1 + 1e-4))
    assert check(op, tmp_path)["status"].item() == "wrong"
    monkeypatch.setattr(module, name, Missing("torch._gone", "the oracle"))
    row = check(op, tmp_path).iloc[0]
    assert (row["status"], row["cause"]) == ("skipped", "missing_feature")
    assert "the oracle needs torch._gone" in row["reason"]


@pytest.mark.slow
def test_without_any_of_its_private_names_validation_imports_and_guards_state():
    script = """
import torch, opbench._compat as compat, opbench._compat.trees, opbench.targets.target
compat.private = compat.Missing
from opbench.validation import state
with state.Guard() as guard, state.poisoned_memory():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    print(torch.empty(1).item())
print(guard.changed, torch.backends.cudnn.conv.fp32_precision)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "nan\n['cuDNN convolution precision'] tf32\n", done.stderr


def test_the_manual_lists_every_cause():
    manual = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    assert [cause for cause in Cause if f"`{cause}`" not in manual] == []
