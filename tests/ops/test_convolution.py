"""The convolution ops against PyTorch's function, and how their algorithms are chosen."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import opbench
from opbench import Declined, ops
from opbench.dispatch import tuning
from opbench.dispatch.devices import device_name
from opbench.dispatch.fingerprints import fingerprint
from opbench.dispatch.tuning import table
from opbench.ops.convolution.algorithms import Algorithm, Im2col, Vendor

ALGORITHMS = {
    "vendor": Vendor(),
    "vendor[layout=nchw]": Vendor("nchw"),
    "vendor[layout=nhwc]": Vendor("nhwc"),
    "im2col": Im2col(),
}
BACKENDS = [*ALGORITHMS, "pytorch"]
X, WEIGHT = torch.ones(2, 4, 5, 7), torch.ones(6, 4, 3, 3)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def layers(draw):
    """x, weight and the window."""
    torch.manual_seed(0)
    batch, (groups, filters), channels = draw(st.integers(0, 3)), draw(pairs(1, 3)), draw(st.integers(1, 2))
    kernel, stride, dilation, padding = (draw(pairs(*ends)) for ends in ((1, 3), (1, 3), (1, 2), (0, 2)))
    size = [d * (k - 1) + 1 + draw(st.integers(0, 4)) for k, d in zip(kernel, dilation, strict=True)]
    x, weight = torch.randn(batch, groups * channels, *size), torch.randn(groups * filters, channels, *kernel)
    if draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    return x.requires_grad_(), weight.requires_grad_(), (stride, padding, dilation, groups)


def assert_same(found, expected, leaves):
    upstream = torch.randn_like(expected)
    both = [(y, *torch.autograd.grad(y, leaves, upstream, retain_graph=True)) for y in (found, expected)]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


@given(layers())
def test_each_algorithm_of_each_pass_matches_pytorch(layer):
    x, weight, window = layer
    expected = functional.conv2d(x, weight, None, *window)
    upstream = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, (x, weight), upstream)
    for backend in BACKENDS:
        with torch.no_grad():
            found = (
                ops.conv2d.call_with_backend(backend, x, weight, None, *window),
                ops.conv2d_input_grad.call_with_backend(backend, upstream, weight, x.shape[2:], *window),
                ops.conv2d_filter_grad.call_with_backend(backend, upstream, x, weight.shape[2:], *window),
            )
        torch.testing.assert_close(found, (expected, *gradients), atol=1e-4, rtol=1e-4)


@given(layers(), st.sampled_from(BACKENDS), st.booleans(), st.booleans())
def test_fused_conv2d_is_its_formula(layer, backend, has_bias, has_side):
    x, weight, window = layer
    convolved = functional.conv2d(x, weight, None, *window)
    bias, side = (torch.randn(shape, requires_grad=True) for shape in (len(weight), convolved.shape[1:]))
    expected = functional.silu(0.5 * convolved - 2 * has_side * side + has_bias * bias[:, None, None])
    extras = (bias if has_bias else None, side if has_side else None)
    found = ops.fused_conv2d.call_with_backend(backend, x, weight, *extras, 0.5, -2, "silu", *window)
    assert_same(found, expected, [x, weight, *(each for each in extras if each is not None)])


@given(layers(), st.sampled_from(BACKENDS))
def test_graph_conv2d_is_its_chain(layer, backend):
    x, weight, window = layer
    scale = torch.randn(len(weight), 1, 1, requires_grad=True)
    expected = (functional.conv2d(x, weight, None, *window) * scale + 1).tanh()
    found = ops.graph_conv2d.call_with_backend(backend, x, weight, "mul($0); add(1); tanh", [scale], *window)
    assert_same(found, expected, [x, weight, scale])


@given(layers(), st.sampled_from([(0, None), (None, 0), (4, 2)]))
def test_a_vmap_over_any_window_is_a_loop(layer, in_dims):
    *tensors, window = layer
    samples = [[t if dim is None else t * n for t, dim in zip(tensors, in_dims, strict=True)] for n in (1, 2)]
    stacks = [
        pair[0] if dim is None else torch.stack(pair, dim)
        for pair, dim in zip(zip(*samples, strict=True), in_dims, strict=True)
    ]
    found = torch.vmap(lambda x, weight: ops.conv2d(x, weight, None, *window), in_dims)(*stacks)
    assert_same(found, torch.stack([functional.conv2d(*s, None, *window) for s in samples]), tensors)


@pytest.mark.parametrize("backend", ALGORITHMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_result_has_pytorchs_strides_and_may_be_changed_in_place(backend, dtype, channels_last):
    x, *rest = ops.conv2d.spec.inputs(dtype, "cpu", channels_last=channels_last)
    result = ops.conv2d.call_with_backend(backend, x.requires_grad_(), *rest)
    assert result.stride() == functional.conv2d(x, *rest).stride()
    result.relu_().sum().backward()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_layout_descriptor_hands_the_library_that_layout(layout, channels_last, monkeypatch):
    seen = []
    monkeypatch.setattr(functional, "conv2d", lambda *args: seen.extend(args[:2]) or torch.conv2d(*args))
    args = ops.conv2d.spec.inputs(torch.float32, "cpu", channels_last=channels_last)
    ops.conv2d.call_with_backend(f"vendor[layout={layout}]", *args)
    assert [tensor.stride(1) == 1 for tensor in seen] == [layout == "nhwc"] * 2


@contextlib.contextmanager
def tuned(path, choices):
    entries = []
    for op, name in choices.items():
        bucket = tuning.bucket_of(op, op.spec.inputs(torch.float32, "cpu"), {})
        direction = "forward+backward" if op is ops.conv2d else "forward"
        prints = {each: fingerprint(op, op.backends[each]) for each in (name, "vendor")}
        where = (op.name, "cpu", device_name("cpu"), direction, bucket)
        entries.append(table.Entry(*where, op.backends[name].descriptor, "vendor", 2.0, prints))
    path.write_text(table.as_text(entries, "test"))
    opbench.load_tuning(path)
    try:
        yield
    finally:
        opbench.load_tuning(None)


def test_a_tuning_table_chooses_the_three_passes_apart(tmp_path, monkeypatch):
    ran, run = [], Algorithm._run
    monkeypatch.setattr(
        Algorithm,
        "_run",
        lambda own, step, *args: ran.append((step.__name__, type(own), vars(own))) or run(own, step, *args),
    )
    choices = {
        ops.conv2d: "vendor[layout=nhwc]",
        ops.conv2d_input_grad: "im2col",
        ops.conv2d_filter_grad: "vendor[layout=nchw]",
    }
    with tuned(tmp_path / "tuning.json", choices):
        ops.conv2d(X.clone().requires_grad_(), WEIGHT.clone().requires_grad_(), padding=1).sum().backward()
    assert ran == [
        ("_forward", Vendor, {"layout": "nhwc"}),
        ("_input_grad", Im2col, {}),
        ("_filter_grad", Vendor, {"layout": "nchw"}),
    ]


def test_a_bucket_follows_the_layer_and_not_how_it_is_spelt():
    def bucket(*args, **kwargs):
        return tuning.bucket_of(ops.conv2d, args, kwargs)

    assert bucket(X, WEIGHT, stride=2) == bucket(X, WEIGHT, torch.ones(6), (2, 2), [0, 0])
    others = [
        bucket(X, WEIGHT),
        bucket(X, WEIGHT, stride=2),
        bucket(X, WEIGHT, dilation=2),
        bucket(X, WEIGHT[:, :2], groups=2),
        bucket(X, torch.ones(6, 4, 4, 4)),
        bucket(X.bfloat16(), WEIGHT.bfloat16()),
        bucket(X.contiguous(memory_format=torch.channels_last), WEIGHT),
    ]
    assert len(set(others)) == len(others)


def test_a_bad_call_gets_the_ops_own_error_under_a_table(tmp_path):
    with tuned(tmp_path / "t.json", {ops.conv2d: "im2col"}), pytest.raises(ValueError, match="stride must"):
        ops.conv2d(X, WEIGHT, stride=0)


def test_second_and_batched_gradients():
    x, weight, bias, *window = ops.conv2d.spec.inputs(torch.float32, "cpu", stride=2)

    def derivatives(convolution):
        result = convolution(x.requires_grad_(), weight.requires_grad_(), bias, *window).tanh()
        upstream = torch.linspace(-1, 1, 2 * result.numel()).view(2, *result.shape)
        batched = torch.autograd.grad(result, x, upstream, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        return batched, torch.autograd.grad(first.square().sum(), weight)

    torch.testing.assert_close(derivatives(ops.conv2d), derivatives(functional.conv2d), atol=1e-4, rtol=1e-4)


def test_im2col_declines_columns_that_would_fill_the_memory():
    with pytest.raises(Declined, match=r"columns would take 35\.\d GiB"):
        ops.conv2d.call_with_backend("im2col", torch.ones(1).expand(256, 4, 1024, 1024), WEIGHT)


def test_flops_and_bytes():
    args = ops.conv2d.spec.inputs(torch.float32, "cpu", kernel=1, stride=2, padding=0, groups=2)
    assert ops.conv2d.spec.flops(*args) == 2 * (2 * 6 * 3 * 4) * 2
    assert ops.conv2d.spec.bytes_moved(*args) == 4 * (2 * 4 * 3 * 4 + 6 * 2 + 6 + 2 * 6 * 3 * 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv2d(X[0], WEIGHT), r"must be \(batch, channels"),
        (lambda: ops.conv2d(X, WEIGHT, groups=2), "needs 8 channels"),
        (lambda: ops.conv2d(X, WEIGHT, groups=0), "groups must be"),
        (lambda: ops.conv2d(X, WEIGHT, padding="same"), "padding must be a whole number"),
        (lambda: ops.conv2d(X, WEIGHT, stride=(1, 1, 1)), "or a pair"),
        (lambda: ops.conv2d(X, WEIGHT, dilation=3), "does not fit"),
        (lambda: ops.conv2d(X, WEIGHT, torch.ones(4)), "each of the 6 filters"),
        (lambda: ops.conv2d(X[:, :0], WEIGHT[:, :0]), "only the batch may be empty"),
        (lambda: ops.fused_conv2d(X, WEIGHT, side=X), "side .* does not broadcast"),
        (lambda: ops.fused_conv2d(X, WEIGHT, conv_scale=torch.ones(())), "conv_scale must be a Python"),
        (lambda: ops.fused_conv2d(X, WEIGHT, activation="elu"), "unknown activation"),
        (lambda: ops.graph_conv2d(X, WEIGHT, "add($0)", [X]), r"operand \$0 .* does not broadcast"),
        (lambda: ops.graph_conv2d(X, WEIGHT, "add($0)", X), "must be a list of tensors"),
        (lambda: ops.graph_conv2d(X, WEIGHT, ["relu"]), "graph must be text"),
        (lambda: ops.conv2d_input_grad(X, WEIGHT, (5, 7)), "must have the result's shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
