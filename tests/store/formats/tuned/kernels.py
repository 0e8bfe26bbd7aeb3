"""The tables beside this file hold its digest, so it must not change."""

import torch
from r_helper import TWO

import opbench


def inputs(dtype, device, rows=2, cols=8):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return x * TWO


double.register("usual")(lambda x: x * TWO)
double.register("mine", automatic=False)(lambda x: x + x)
