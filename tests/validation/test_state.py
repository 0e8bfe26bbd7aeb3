"""Each kind of process-wide state is noticed when it changes, and put back."""

import random

import numpy as np
import pytest
import torch

from opbench.validation.state import Guard


def sets(owner):
    return lambda: setattr(owner, "fp32_precision", "ieee" if owner.fp32_precision == "tf32" else "tf32")


@pytest.mark.parametrize(
    ("change", "read", "name"),
    [
        (np.random.rand, lambda: str(np.random.get_state()), "NumPy's random state"),
        (lambda: np.random.seed(12345), lambda: str(np.random.get_state()), "NumPy's random state"),
        (random.random, random.getstate, "Python's random state"),
        (lambda: torch.set_default_device("meta"), torch.get_default_device, "the default device"),
        *(
            (sets(owner), lambda owner=owner: owner.fp32_precision, name)
            for owner, name in (
                (torch.backends.cuda.matmul, "CUDA matmul precision"),
                (torch.backends.cudnn.conv, "cuDNN convolution precision"),
                (torch.backends.mkldnn.matmul, "CPU matmul precision"),
            )
        ),
    ],
)
def test_a_change_is_named_and_undone(change, read, name):
    before = read()
    for _ in range(2):
        with Guard() as idle:
            pass
        with Guard() as guard:
            change()
        assert (idle.changed, guard.changed, read()) == ([], [name], before)
