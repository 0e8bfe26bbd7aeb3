import pytest
from builtin import MEMORY_BOUND_OPS

import opbench
import opbench.testing

OPS = [op.name for op in MEMORY_BOUND_OPS]
QUICK = {"probes": "quick", "dtypes": "bfloat16"}

test_quick_probes = opbench.testing.backend_tests(
    ["layernorm", "rope", "silu_and_mul", "unpermute"], backends="cpp", **QUICK
)
test_quick_probes_emulated = opbench.testing.backend_tests(
    "rmsnorm",
    backends=["cuda_inline", "triton"],
    only=["base", "shape.odd", "layout", "gradient.all"],
    **QUICK,
)
test_full_probes = pytest.mark.slow(opbench.testing.backend_tests(OPS))
