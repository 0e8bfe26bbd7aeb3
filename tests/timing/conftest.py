import pytest
import torch

import opbench


def _inputs(dtype, device, rows=4, cols=8):
    if cols == 13:
        raise ValueError("cols must not be 13")
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


@pytest.fixture
def square():
    """Makes an op that squares its input, with these backends beside the reference."""

    def make(options=None, **backends):
        proxy = opbench.op(**{"inputs": _inputs, "name": "square"} | (options or {}))(lambda x: x * x)
        for name, kernel in backends.items():
            proxy.register(name)(kernel)
        return proxy

    return make


@pytest.fixture
def bench():
    """The rows of a short `bench` on the CPU, by backend."""

    def run(*targets, **options):
        defaults = {"dtypes": "float32", "device": "cpu", "budget": 0.01, "threads": 1, "isolate": False}
        return opbench.bench(*targets, **defaults | options).frame.set_index("backend")

    return run


@pytest.fixture
def from_call():
    """`from_call(n, kernel)` squares its input, but is `kernel` from its nth call in a process on."""

    def make(number, kernel):
        calls = [0]

        def backend(x):
            calls[0] += 1
            return kernel(x) if calls[0] >= number else x * x

        return backend

    return make
