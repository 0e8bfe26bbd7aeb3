"""Each kind of process-wide state is noticed when it changes, and put back."""

import random

import numpy as np
import pytest
import torch

from opbench.validation.state import Guard, tf32, tf32_is_allowed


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


def switches():
    """Every TF32 switch, new and old. An old one refuses to be read when it disagrees with the new."""
    backends = torch.backends
    owners = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    found = [owner.fp32_precision for owner in owners]
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        sets(torch.backends.cuda.matmul),
        sets(torch.backends.cudnn.conv),
    ],
)
def test_tf32_is_switched_and_put_back_however_the_user_set_it(choose, allowed):
    with tf32("cuda", allowed=not allowed):  # undoes the choice
        choose()
        before = switches()
        with tf32("cuda", allowed=allowed):
            assert [value == "tf32" for value in switches()[:3]] == [allowed] * 3
            assert tf32_is_allowed() == allowed
            assert "refused" in before or "refused" not in switches()
        assert switches() == before
