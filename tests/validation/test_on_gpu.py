"""TF32, late inputs and a full card, on `cuda` tensors."""

import pytest
import torch
from torch.nn import functional

import opbench
from opbench.validation import state

pytestmark = pytest.mark.gpu


@pytest.fixture
def check(tmp_path):
    def check(reference, candidate, inputs, only):
        options = {"dtypes": "float32", "device": "cuda", "isolate": False, "artifacts": tmp_path}
        report = opbench.check(reference, candidate, inputs=inputs, only=only, **options)
        return report.frame.set_index("backend").loc["candidate"]

    return check


def images(dtype, device):
    return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in ((2, 8, 9, 9), (8, 8, 3, 3)))


def convolve(x, weight):
    return functional.conv2d(x, weight)


def always_tf32(x, weight):
    def rounded(tensor):
        return tensor + (tensor.half().to(tensor.dtype) - tensor).detach()  # the same 10-bit mantissa

    return convolve(rounded(x), rounded(weight))


def like_cudnn(x, weight):
    uses_tf32 = x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    return (always_tf32 if uses_tf32 else convolve)(x, weight)


@pytest.mark.parametrize("reference", [convolve, like_cudnn])
@pytest.mark.parametrize(("candidate", "status"), [(like_cudnn, "ok"), (always_tf32, "wrong")])
def test_tf32_passes_only_where_it_follows_the_switch(check, reference, candidate, status):
    assert check(reference, candidate, images, "base").status == status
    assert torch.backends.cudnn.allow_tf32


def test_switching_tf32_off_is_a_change_of_global_state(check):
    def leaves_it_off(x, weight):
        torch.backends.cudnn.allow_tf32 = False
        return convolve(x, weight)

    def puts_it_back(x, weight):
        before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
        result = convolve(x, weight)
        torch.backends.cudnn.allow_tf32 = before
        return result

    assert check(convolve, leaves_it_off, images, "contract.state").kind == "global state"
    assert check(convolve, puts_it_back, images, "contract.state").status == "ok"
    assert state.tf32_is_allowed()


INTEGERS = {
    "drawn": lambda device: torch.randint(1, 9, (64,), device=device),
    "fixed": lambda device: torch.arange(1, 9, device=device, dtype=torch.int32),
    "expanded": lambda device: torch.arange(1, 9, device=device).expand(3, 8),
    "boolean": lambda device: torch.arange(8, device=device) % 2 == 0,
    "fp8": lambda device: torch.arange(1.0, 9, device=device).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("kind", INTEGERS)
def test_inputs_of_any_dtype_arrive_late_and_stay_in_range_until_then(check, kind):
    seen = []

    def double(x):
        return x.float() * 2

    def on_default_stream(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            seen.append(x.float())
            return double(x)

    def inputs(dtype, device):
        return (INTEGERS[kind](device),)

    assert check(double, double, inputs, "gpu.stream").status == "ok"
    assert check(double, on_default_stream, inputs, "gpu.stream").status == "wrong"
    assert all(seen[0].min() <= x.min() and x.max() <= seen[0].max() for x in seen)


def test_with_no_input_to_delay_the_stream_probe_is_no_pass(check):
    def constant(dtype, device):
        return (torch.full((4,), 7, device=device),)

    row = check(torch.neg, lambda x: -x, constant, "gpu.stream")
    assert row.status == "skipped" and "no input on the GPU" in row.reason


def test_a_backend_that_the_card_refuses_is_skipped(check):
    def hungry(x, weight):
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=x.device)

    row = check(convolve, hungry, images, "base")
    assert row.status == "skipped"
    assert row.reason.startswith("too large for memory: the backend raises OutOfMemoryError")


@pytest.mark.real_gpu("only cuDNN picks TF32 by layout")
def test_float32_convolutions_pass_and_are_timed_in_every_layout():
    backends = ["vendor", "vendor[layout=nchw]", "vendor[layout=nhwc]"]
    options = {"backends": backends, "dtypes": "float32", "device": "cuda", "isolate": False}
    shapes = {"batch": 8, "channels": 64, "filters": 64, "height": 28, "width": 28}
    assert opbench.check("conv2d", only="base", shapes=shapes, **options).ok
    rows = opbench.bench("conv2d", shapes=shapes, clocks="device", budget=0.1, **options).frame
    assert set(rows.status) == {"ok"} and not rows.suspect.any(), rows.reason.tolist()
