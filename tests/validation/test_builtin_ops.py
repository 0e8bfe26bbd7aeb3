"""The validator on the built-in ops."""

import pytest
from builtin import ALL_OPS

import opbench
import opbench.testing
from opbench.dispatch.devices import has_card
from opbench.targets.arguments import Arguments, with_gradients
from opbench.tensors import tensors_in

pytestmark = pytest.mark.usefixtures("covering_checks")
RUN_WITHOUT_A_GPU = {"pytorch", "torch_compile", "torch_native", "cpp", "cuda_inline", "triton"}
RUN_WITHOUT_A_GPU |= {"vendor", "im2col", "flash", "math"}
QUICK = {"probes": "quick", "strict": True, "dtypes": "bfloat16"}

test_quick_probes = opbench.testing.backend_tests(
    ["layernorm", "rope", "silu_and_mul", "unpermute"], backends="cpp", **QUICK
)
test_quick_probes_emulated = opbench.testing.backend_tests(
    "rmsnorm",
    backends=["cuda_inline", "triton"],
    only=["base", "shape.odd", "layout", "gradient.all"],
    **QUICK,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "backend"),
    [pytest.param(op, backend, id=f"{op.name}-{backend}") for op in ALL_OPS for backend in op.backends],
)
def test_full_probes(op, backend, covering_checks):
    own = op.backends[backend]
    covering_checks.thorough = own.executor in ("cpp", "cuda_inline")  # our kernels, where rows are cheap
    # In a worker, Inductor would spend longer on setting itself up than on compiling.
    report = opbench.check(op, backends=backend, strict=True, isolate=not own.compiles_per_shape)
    if not report.failures.empty:
        pytest.fail(report.summary(), pytrace=False)
    rows = report.frame.assign(family=report.frame.probe.str.partition(".")[0])
    if (rows.status == "skipped").all() and (has_card() or own.executor not in RUN_WITHOUT_A_GPU):
        pytest.skip(rows.reason.iloc[0])
    rows = rows[~rows.family.isin(inapplicable_families(op, own))]
    passed = rows[rows.status == "ok"]
    assert set(passed.family) == set(rows.family), report.summary()
    assert set(passed.dtype) == set(rows.dtype) or has_card(), report.summary()
    assert len(passed) > len(rows) / 2, report.summary()


def inapplicable_families(op, backend):
    args = op.spec.inputs(op.spec.dtypes[0], "cpu")
    results = tensors_in(op.__wrapped__(*with_gradients(op, args)))
    is_trained = backend.backward and any(result.requires_grad for result in results)
    has_values = Arguments.of(op, args).reals(op.spec.pinned)
    return ["gradient", "upstream"] * (not is_trained) + ["values", "argument"] * (not has_values)
