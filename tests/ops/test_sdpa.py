"""`sdpa` against PyTorch's function, and that each backend runs the kernel that it names."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from opbench import Declined, check, ops
from opbench.dispatch.devices import has_card
from opbench.ops.attention import sdpa_kernels

inputs = ops.sdpa.spec.inputs
ON_CPU = ["pytorch", "flash", "math"]


def by_torch(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def operators(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events() if "aten::_scaled_dot_product" in event.name}


@given(
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    seq=st.integers(1, 9),
    kv_seq=st.integers(1, 9),
    mask=st.sampled_from(ops.sdpa.spec.variants["mask"]),
    scale=st.sampled_from([None, 0.7]),
)
def test_results_and_gradients_are_those_of_pytorchs_function(kv_heads, group, seq, kv_seq, mask, scale):
    torch.manual_seed(0)
    shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "seq": seq, "kv_seq": kv_seq}
    args = (*inputs(torch.float32, "cpu", mask=mask, **shape), scale)
    leaves = [tensor.requires_grad_() for tensor in args[:3]]
    upstream = torch.randn_like(args[0])
    expected = by_torch(*args)
    expected = (expected, *torch.autograd.grad(expected, leaves, upstream))
    for backend in ON_CPU:
        result = ops.sdpa.call_with_backend(backend, *args)
        torch.testing.assert_close((result, *torch.autograd.grad(result, leaves, upstream)), expected)


@pytest.mark.parametrize("shape", [(), (9,), (6, 1), (6, 9), (4, 1, 9), (2, 1, 1, 9), (2, 4, 6, 9)], ids=str)
@pytest.mark.parametrize("backend", ON_CPU)
def test_masks_broadcast(backend, shape):
    torch.manual_seed(0)
    tensors, additive = inputs(torch.float32, "cpu")[:3], torch.randn(shape)
    for mask in (additive, additive > -0.5):
        expected = by_torch(*tensors, mask.expand(2, 4, 6, 9).contiguous())
        torch.testing.assert_close(ops.sdpa.call_with_backend(backend, *tensors, mask), expected)


@pytest.mark.parametrize(
    ("backend", "operator"),
    [
        ("flash", "aten::_scaled_dot_product_flash_attention_for_cpu"),
        ("math", "aten::_scaled_dot_product_attention_math"),
    ],
)
def test_a_backend_runs_its_own_kernel_whatever_pytorch_would_choose(backend, operator):
    args = inputs(torch.float32, "cpu")
    for allowed in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(allowed):
            assert operators(lambda: ops.sdpa.call_with_backend(backend, *args)) == {operator}


def test_the_gpus_way_of_forcing_raises_in_place_of_a_substitute_and_restores_the_switches():
    args = (*inputs(torch.float32, "cpu"), None)
    assert operators(lambda: sdpa_kernels.forced("flash", *args)) == {
        "aten::_scaled_dot_product_flash_attention_for_cpu"
    }
    with pytest.raises(RuntimeError, match=r"No (viable|available)"):
        sdpa_kernels.forced("efficient", *args)
    assert torch.backends.cuda.math_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_pytorchs_reasons_become_the_backends(backend, recwarn):
    if backend == "cudnn" and torch.version.cuda and not torch.cuda.is_available():
        pytest.skip("a CUDA build of torch asks the driver, even about CPU tensors")
    reason = sdpa_kernels.gpu_objection(backend, *inputs(torch.float32, "cpu"))
    assert reason and "Triggered internally" not in reason and not recwarn.list


@pytest.mark.parametrize(("seq", "kv_seq"), [(6, 9), (9, 6), (6, 6), (1, 5), (5, 1)])
def test_gpu_flash_is_given_causal_attention_in_squares(seq, kv_seq):
    args = inputs(torch.float32, "cpu", seq=seq, kv_seq=kv_seq)
    leaves = [tensor.requires_grad_() for tensor in args[:3]]
    calls = sdpa_kernels.gpu_calls("flash", *args)
    assert all(query.shape[2] == key.shape[2] for query, key, *_, is_causal in calls if is_causal)
    results = torch.cat([sdpa_kernels.forced("flash", *call, None) for call in calls], 2), by_torch(*args)
    found, expected = ((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in results)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("built", "reason"), [(False, "has no cuDNN"), (True, "compute capability 8.0")])
def test_cudnn_is_unavailable_where_it_would_decline_every_call(monkeypatch, built, reason):
    monkeypatch.setattr(sdpa_kernels, "virtual_device", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: built)
    for name, answer in (("is_available", True), ("device_count", 1), ("get_device_capability", (7, 5))):
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(RuntimeError, match=reason):
        ops.sdpa.backends["cudnn"].loader()


@pytest.mark.parametrize("backend", ["efficient", "cudnn"])
def test_the_fused_kernels_share_their_deviations(backend):
    assert ops.sdpa.backends[backend].deviations.keys() == {"values.nan", "values.huge"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_on_a_gpu_rows_reach_the_kernels_aligned_and_are_copied_only_for_that(dtype):
    def rows(width):
        return torch.randn(2, 4, 6, width, dtype=dtype, device="cuda")[..., :16]

    aligned, apart = rows(24), rows(17)
    batches_apart = torch.randn(2, 4 * 6 * 16 + 1, dtype=dtype, device="cuda")[:, :-1].view(2, 4, 6, 16)
    query, key, value, _ = sdpa_kernels._for_fused("efficient", aligned, apart, batches_apart, None)
    assert query is aligned
    for copy, original in ((key, apart), (value, batches_apart)):
        assert torch.equal(copy, original) and all(s * dtype.itemsize % 16 == 0 for s in copy.stride()[:3])


@pytest.mark.gpu
def test_on_a_gpu_the_upstream_gradient_reaches_the_kernel_aligned(monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda query, *_, **__: query * 2)
    args, addresses = inputs(torch.float16, "cuda"), []
    result = sdpa_kernels.forced("efficient", args[0].requires_grad_(), *args[1:], None)
    result.grad_fn.register_prehook(lambda gradients: addresses.append(gradients[0].data_ptr() % 16))
    result.backward(result.new_ones(result.numel() + 1)[1:].view(result.shape))
    assert addresses == [0]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_on_a_gpu_a_fused_kernel_passes_the_causal_probes_or_says_what_it_lacks(backend):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash and cudnn need compute capability 8.0")
    options = {"dtypes": "float16", "variants": {"mask": "causal"}, "device": "cuda", "isolate": False}
    rows = check(
        "sdpa", backends=backend, only=["base", "layout.misaligned", "upstream.misaligned"], **options
    ).frame
    assert set(rows.status) == {"ok" if has_card() else "skipped"}, rows.reason.tolist()
    assert has_card() or rows.reason.str.contains("virtual GPU").all()


def test_flash_serves_by_default_and_math_where_it_declines():
    query, key, value, mask, _ = inputs(torch.float32, "cpu", mask="additive")
    assert ops.sdpa.explain(query, key, value, mask).chosen == "flash"
    for args, reason in [
        ((query, key, value[..., :8]), "one head_dim"),
        ((query, key, value, mask.requires_grad_()), "no gradient for attn_mask"),
    ]:
        assert ops.sdpa.explain(*args).chosen == "math"
        torch.testing.assert_close(ops.sdpa(*args), by_torch(*args))
        with pytest.raises(Declined, match=reason):
            ops.sdpa.call_with_backend("flash", *args)
    found, expected = (torch.autograd.grad(f(*args).square().sum(), mask) for f in (ops.sdpa, by_torch))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("scale", [0, -0.5])
def test_a_scale_that_would_spoil_the_mask_goes_to_the_reference(scale):
    args = (*inputs(torch.float32, "cpu"), scale)
    assert ops.sdpa.explain(*args).chosen == "pytorch" and ops.sdpa(*args).isfinite().all()


def test_no_keys_give_zeros():
    assert torch.equal(ops.sdpa(*inputs(torch.float32, "cpu", kv_seq=0)), torch.zeros(2, 4, 6, 16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[0], k[0], v[0]), r"needs \(batch, heads, seq, head_dim\)"),
        (lambda q, k, v: (q[:, :3], k, v), "3 query heads cannot share 2"),
        (lambda q, k, v: (q, k, v[:, :, :4]), "heads and seq of value"),
        (lambda q, k, v: (q, k, v, torch.ones(5, 9)), "does not broadcast"),
        (lambda q, k, v: (q, k, v, torch.ones(6, 9), True), "not both"),
        (lambda q, k, v: (q, k, v, torch.ones(6, 9).long()), "boolean or floating-point"),
        (lambda q, k, v: (q, k, v, 0.1), "must be a tensor"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.sdpa(*change(*inputs(torch.float32, "cpu")[:3]))


@given(seq=st.integers(0, 7), kv_seq=st.integers(0, 7))
def test_causal_flops_count_the_pairs_that_attend(seq, kv_seq):
    args = inputs(torch.float32, "cpu", seq=seq, kv_seq=kv_seq)
    assert ops.sdpa.spec.flops(*args) == 2 * 4 * 4 * 16 * torch.ones(seq, kv_seq).tril().sum()
