"""A candidate that is built for fewer dtypes than opbench tries by default."""

import pytest
import torch

import opbench

CUDA = """
import torch
from opbench.jit import CudaKernel

SOURCE = "__global__ void twice(float* x, int n) { if (blockIdx.x < n) x[blockIdx.x] *= 2; }"
kernel = CudaKernel(SOURCE, "twice", "float*, int")
backward = False

def inputs(dtype, device, n=10):
    return (torch.randn(n, dtype=dtype, device=device),)

def reference(x):
    return 2 * x

def candidate(x):
    y = x.contiguous().clone()
    kernel(y, len(y), grid=len(y), block=1)
    return y
"""


def inputs(dtype, device, rows=4, cols=4):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def twice(x):
    return 2 * x


def twice_through_qr(x):
    torch.linalg.qr(x.detach())  # its AT_DISPATCH has no 16-bit types
    return 2 * x


def twice_through_bmm(x):
    torch.bmm(x.float()[None], x.T[None])  # it reads both as float32, and complains as data_ptr<float> does
    return 2 * x


def statuses(frame):
    rows = frame[frame.backend == "candidate"]
    return rows.groupby("dtype").status.agg(set).to_dict()


def check_file(tmp_path, text, **options):
    path = tmp_path / "twice.py"
    path.write_text(text)
    return opbench.check(path, only=["base", "layout.stepped"], **options)


def test_a_float32_kernel_passes_and_the_summary_says_what_was_left_out(tmp_path):
    report = check_file(tmp_path, CUDA)
    assert report.ok
    assert statuses(report.frame) == {"float32": {"ok"}, "float16": {"skipped"}, "bfloat16": {"skipped"}}
    assert "not built for float16" in report.summary()


@pytest.mark.parametrize(
    ("declaration", "options"), [("dtypes = [torch.float16]", {}), ("", {"dtypes": "float16"})]
)
def test_a_dtype_that_was_named_must_work(tmp_path, declaration, options):
    assert statuses(check_file(tmp_path, CUDA + declaration, **options).frame) == {"float16": {"error"}}


def test_a_wrong_tensor_of_the_candidates_own_is_an_error(tmp_path):
    report = check_file(tmp_path, CUDA.replace(".clone()", ".double()"))
    assert set(map(frozenset, statuses(report.frame).values())) == {frozenset({"error"})}


@pytest.mark.parametrize("candidate", [twice_through_qr, twice_through_bmm])
def test_check_and_bench_skip_a_dtype_that_torch_rejects(candidate):
    expected = {"float32": {"ok"}, "float16": {"skipped"}, "bfloat16": {"skipped"}}
    options = {"inputs": inputs, "device": "cpu"}
    assert statuses(opbench.check(twice, candidate, only="base", **options).frame) == expected
    assert statuses(opbench.bench(twice, candidate, budget=0.02, **options).frame) == expected


def test_a_dtype_that_is_missing_on_one_path_only_is_an_error():
    def candidate(x):
        return 2 * x if x.is_contiguous() else twice_through_qr(x)

    report = opbench.check(twice, candidate, inputs=inputs, only=["base", "layout.stepped"], device="cpu")
    assert statuses(report.frame)["float16"] == {"ok", "error"}


def test_a_registered_backend_must_decline_by_its_checker():
    op = opbench.op(inputs=inputs)(twice)
    op.register("candidate")(twice_through_qr)
    assert statuses(opbench.check(op, only="base", device="cpu").frame)["float16"] == {"error"}
