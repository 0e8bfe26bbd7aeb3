"""Call any backend of an op: natively where it can run, else emulated."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from opbench.jit import emulate


def each_backend(*names):
    """Parametrizes `call(op, *args)`, which takes and gives CPU tensors. GPU backends run both ways."""
    cases = [pytest.param(_caller(name, "cpu"), id=name) for name in names]
    on_gpu = [name for name in names if name != "cpp"]
    cases += [pytest.param(_caller(name, "cuda"), id=f"{name}-gpu", marks=pytest.mark.gpu) for name in on_gpu]
    return pytest.mark.parametrize("call", cases)


def _caller(name, device):
    def call(op, *args):
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args)
        assert op.backends[name].declines(args, {}) is None
        with emulate():
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, op.backends[name].loader()(*args))

    return call
