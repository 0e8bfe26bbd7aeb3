import pytest

import opbench
import opbench.testing

OPS = opbench.ops.__all__
QUICK = {"probes": "quick", "dtypes": "bfloat16"}

test_quick_probes = opbench.testing.backend_tests(OPS, backends="cpp", **QUICK)
test_quick_probes_emulated = opbench.testing.backend_tests(
    OPS, backends=["cuda_inline", "triton"], only=["base", "shape.odd", "layout", "gradient.all"], **QUICK
)
test_full_probes = pytest.mark.slow(opbench.testing.backend_tests(OPS))
