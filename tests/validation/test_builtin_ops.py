import pytest

import opbench
import opbench.testing

OPS = opbench.ops.__all__

test_quick_probes = opbench.testing.backend_tests(
    OPS, backends=["cpp", "cuda_inline", "triton"], probes="quick", dtypes="bfloat16"
)
test_full_probes = pytest.mark.slow(opbench.testing.backend_tests(OPS))
