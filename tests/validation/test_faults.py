"""One planted fault of each kind. Each must be found by the probe, and for the cause, that is stated."""

import dataclasses
import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import opbench

FAULTS = {}


def matrix(dtype, device, rows=8, cols=64):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def two_matrices(dtype, device, rows=8, cols=64):
    return matrix(dtype, device, rows, cols) + matrix(dtype, device, rows, cols)


def matrix_and_vector(dtype, device, rows=8, cols=64):
    return (*matrix(dtype, device, rows, cols), torch.randn(cols, dtype=dtype, device=device))


def in_float32(function):
    """Widen the inputs, and round the result once."""

    def wrapped(*args):
        wide = (a.to(torch.promote_types(a.dtype, torch.float32)) for a in args)
        return function(*wide).to(args[0].dtype)

    return wrapped


def fault(reference, inputs, probe, kind, dtype="float32"):
    def add(candidate):
        FAULTS[candidate.__name__] = (reference, candidate, inputs, probe, kind, dtype)
        return candidate

    return add


def with_backward(forward, backward):
    """`backward(ctx, grad, *saved inputs)` replaces autograd's."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.kept = [a.clone() for a in args]
            return forward(*args)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad, *ctx.kept)

    return Function.apply


geglu = in_float32(lambda a, b: F.gelu(a) * b)
product = in_float32(torch.mul)
matvec = in_float32(torch.mv)
log_softmax = in_float32(lambda x: x.log_softmax(-1))
logsumexp = in_float32(lambda x: x.logsumexp(-1))
variance = in_float32(lambda x: (x - x.mean(-1, keepdim=True)).square().mean(-1))
unit_rows = in_float32(lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-10).rsqrt())


@fault(geglu, two_matrices, "shape.odd", "bias", "bfloat16")
def truncates(a, b):
    exact = (F.gelu(a.float()) * b.float()).contiguous()
    cut = (exact.detach().view(torch.int32) & -65536).view(torch.float32)
    return (exact + (cut - exact).detach()).bfloat16()


@fault(product, two_matrices, "shape.odd", "bias", "float16")
def rounds_down(a, b):
    exact = a.float() * b.float()
    nearest = exact.detach().half()
    lower = torch.where(nearest > exact, torch.nextafter(nearest, nearest - 1000), nearest)
    return (exact + (lower - exact).detach()).half()


@fault(lambda x: x.argsort(dim=-1, stable=True), matrix, "values.ties", "mismatch")
def unstable_sort(x):
    return x.argsort(dim=-1, descending=True, stable=True).flip(-1)


@fault(lambda x: x.clamp(-100, 100).round().to(torch.int8), matrix, "values.ties", "mismatch")
def rounds_ties_away(x):
    return (x.clamp(-100, 100).double() + 0.5 * x.sign()).to(torch.int8)


@fault(lambda x: x.amax(-1), matrix, "values.ties", "value")
def every_tied_maximum_gets_the_gradient(x):
    def backward(ctx, grad, x):
        return (x == x.amax(-1, keepdim=True)) * grad[:, None]

    return with_backward(lambda x: x.amax(-1), backward)(x)


@fault(lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn), matrix, "values.tiny", "mismatch")
def flushes_fp8_subnormals(x):
    return x.clamp(-448, 448).masked_fill(x.abs() < 2**-6, 0).to(torch.float8_e4m3fn)


@fault(lambda x: (x.mean(-1), variance(x)), matrix, "base", "value")
def second_output_is_unbiased(x):
    return x.mean(-1), x.var(-1)


@fault(lambda x: x.square().sum(-1), matrix, "gradient.all", "value")
def takes_upstream_for_ones(x):
    return with_backward(lambda x: x.square().sum(-1), lambda ctx, grad, x: 2 * x)(x)


@fault(product, two_matrices, "base", "mutation")
def uses_an_input_as_scratch(a, b):
    result = a * b
    b.data[-1, -1] = 0
    return result


@fault(product, two_matrices, "layout.offset", "mutation")
def writes_past_a_view(a, b):
    if a.storage_offset():
        a.data.as_strided([1], [1], a.storage_offset() + a.numel()).zero_()
    return a * b


@fault(unit_rows, matrix, "values.zeros", "non-finite")
def no_epsilon(x):
    return x / x.norm(dim=-1, keepdim=True)


@fault(unit_rows, matrix, "values.tiny", "value")
def larger_epsilon(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-8).rsqrt()


@fault(variance, matrix, "values.large_mean", "value")
def one_pass_variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


@fault(logsumexp, matrix, "shape.block", "value")
def pads_with_zeros(x):
    return F.pad(x, (0, -x.shape[-1] % 32)).logsumexp(-1)


@fault(geglu, two_matrices, "base", "value")
def tanh_approximation(a, b):
    return F.gelu(a, approximate="tanh") * b


@fault(matvec, matrix_and_vector, "base", "value")
def half_precision_operands(a, v):
    return a.half().float() @ v


_weights = {}


@fault(product, matrix_and_vector, "contract.stale", "value")
def caches_the_weight_by_address(x, weight):
    return x * _weights.setdefault(weight.data_ptr(), weight.clone())


@fault(matvec, matrix_and_vector, "shape.long", "value", "bfloat16")
def accumulates_in_half(a, v):
    total = a.new_zeros(len(a))
    for left, right in zip(a.split(64, 1), v.split(64), strict=True):
        total = (total + left.float() @ right.float()).to(a.dtype)
    return total


@fault(product, two_matrices, "layout.transposed", "value")
def uses_one_set_of_strides(a, b):
    return a * b.as_strided(a.shape, a.stride())


@fault(product, matrix_and_vector, "layout.stepped", "non-finite")
def assumes_a_dense_weight(x, weight):
    return x * weight.as_strided(weight.shape, [1])


@fault(product, two_matrices, "layout.offset", "non-finite")
def ignores_the_offset(a, b):
    return a.as_strided(a.shape, a.stride(), 0) * b


@fault(product, two_matrices, "layout.misaligned", "non-finite")
def rounds_the_address_down(a, b):
    return a.as_strided(a.shape, a.stride(), a.storage_offset() // 4 * 4) * b


@fault(product, two_matrices, "layout.expanded", "error")
def views_flat(a, b):
    return (a.view(-1) * b.view(-1)).view(a.shape)


@fault(product, two_matrices, "contract.state", "global state")
def draws_random_numbers(a, b):
    torch.rand(1)
    return a * b


@fault(product, two_matrices, "contract.state", "global state")
def seeds_python(a, b):
    random.seed(1)
    return a * b


@fault(product, two_matrices, "contract.state", "global state", "float16")
def sets_the_default_dtype(a, b):
    torch.set_default_dtype(a.dtype)
    return a * b


@fault(product, two_matrices, "contract.state", "global state")
def turns_grad_mode_off(a, b):
    torch.set_grad_enabled(False)
    return a * b


@fault(product, two_matrices, "contract.state", "global state")
def allows_tf32(a, b):
    torch.backends.cuda.matmul.allow_tf32 = True
    return a * b


@fault(lambda x: F.pad(x, (0, -x.shape[-1] % 16)), matrix, "shape.odd", "non-finite")
def leaves_padding_unwritten(x):
    out = x.new_empty(len(x), x.shape[-1] + -x.shape[-1] % 16)
    out[:, : x.shape[-1]] = x
    return out


@fault(lambda x: x * 1, matrix, "base", "aliasing")
def returns_its_input(x):
    return x


@fault(lambda x: (x + 1, x + 1), matrix, "base", "aliasing")
def returns_one_tensor_twice(x):
    return (x + 1,) * 2


_workspace = torch.empty(8, 64)


@fault(product, two_matrices, "contract.stale", "aliasing")
def returns_its_workspace(a, b):
    return torch.mul(a.detach(), b.detach(), out=_workspace)


@fault(lambda x: x.amax(-1), matrix, "values.nan", "lost NaN")
def maximum_ignores_nan(x):
    return x.nan_to_num(-math.inf).amax(-1)


@fault(torch.sin, matrix, "upstream.transposed", "value")
def reads_upstream_as_contiguous(x):
    return with_backward(torch.sin, lambda ctx, g, x: g.as_strided(x.shape, x.stride()) * x.cos())(x)


@fault(product, matrix_and_vector, "shape.block", "value")
def weight_gradient_drops_a_partial_block(x, weight):
    def backward(ctx, grad, x, weight):
        return grad * weight, (grad * x)[: max(len(x) // 32, 1) * 32].sum(0)

    return with_backward(torch.mul, backward)(x, weight)


@fault(product, matrix_and_vector, "shape.long", "value", "bfloat16")
def weight_gradient_accumulates_in_half(x, weight):
    def backward(ctx, grad, x, weight):
        total = torch.zeros_like(weight)
        for block in (grad.float() * x).split(16):
            total = (total + block.sum(0)).to(weight.dtype)
        return grad * weight, total

    return with_backward(torch.mul, backward)(x, weight)


@fault(in_float32(F.softplus), matrix, "values.huge", "non-finite")
def softplus_overflows(x):
    return x.exp().log1p()


@fault(unit_rows, matrix, "values.huge", "value", "float16")
def squares_in_half(x):
    squares = x.float().square()
    squares = squares.masked_fill(x.square().isinf(), math.inf)
    return (x * (squares.sum(-1, keepdim=True) + 1e-10).rsqrt()).half()


@fault(logsumexp, matrix, "values.large_mean", "non-finite")
def maximum_starts_at_zero(x):
    peak = x.detach().amax(-1).clamp_min(0)
    return peak + (x - peak[:, None]).exp().sum(-1).log()


@fault(logsumexp, matrix, "base", "metadata", "bfloat16")
def stays_float32(x):
    return x.float().logsumexp(-1)


@fault(logsumexp, matrix, "shape.one", "metadata")
def squeezes(x):
    return x.logsumexp(-1).squeeze()


@fault(logsumexp, matrix, "base", "structure")
def returns_a_tuple(x):
    return (x.logsumexp(-1),)


def wave(x, dtype=None):
    positions = torch.arange(len(x)).to(dtype or torch.float32).float()
    return (x * positions.sin()[:, None]).to(x.dtype)


@fault(wave, matrix, "shape.long", "value", "float16")
def positions_in_half(x):
    return wave(x, x.dtype)


@fault(lambda x: 2 * x.T, matrix, "shape.one", "mutation")
def contiguous_is_not_always_a_copy(x):
    work = x.T.contiguous()
    result = 2 * work
    work.data.mul_(2)
    return result


_calls = itertools.count()


@fault(product, two_matrices, "contract.repeat", "flaky")
def wrong_once_in_eleven_calls(a, b):
    return a * b + (next(_calls) % 11 == 10)


@fault(torch.sin, matrix, "gradient.all", "mutation")
def overwrites_upstream(x):
    return with_backward(torch.sin, lambda ctx, grad, x: grad.data.mul_(x.cos()).clone())(x)


@fault(in_float32(lambda x: x.softmax(-1)), matrix, "shape.long", "value", "bfloat16")
def flushes_small_probabilities(x):
    probabilities = x.float().softmax(-1)
    return probabilities.masked_fill(probabilities < 1e-5, 0).bfloat16()


@fault(logsumexp, matrix, "values.masked", "non-finite")
def wide_masked_block(x):
    blocks = [(block.detach().amax(-1), block) for block in x.split(512, -1)]
    return torch.stack(
        [peak + (block - peak[:, None]).exp().sum(-1).log() for peak, block in blocks]
    ).logsumexp(0)


@fault(log_softmax, matrix, "shape.long", "value")
def one_block_of_32k(x):
    return x - x[:, :32768].logsumexp(-1, keepdim=True)


@fault(geglu, two_matrices, "gradient.all", "value")
def forgets_one_gradient(a, b):
    return F.gelu(a) * b.detach()


@fault(geglu, two_matrices, "gradient.all", "no gradient")
def detaches(a, b):
    return geglu(a, b).detach()


@fault(product, two_matrices, "gradient.partial", "value")
def weight_gradient_needs_the_input_gradient(a, b):
    def backward(ctx, grad, a, b):
        return (grad * b, grad * a) if ctx.needs_input_grad[0] else (None, None)

    return with_backward(torch.mul, backward)(a, b)


@fault(torch.sin, matrix, "gradient.twice", "value")
def overwrites_what_it_saved(x):
    return with_backward(torch.sin, lambda ctx, grad, x: grad * x.cos_())(x)


_saved = {}


@fault(torch.sin, matrix, "gradient.two_forwards", "value")
def saves_in_a_global(x):
    _saved["x"] = x.detach().clone()
    return with_backward(torch.sin, lambda ctx, grad, x: grad * _saved["x"].cos())(x)


@fault(product, two_matrices, "shape.empty", "error")
def rejects_an_empty_batch(a, b):
    return (a * b).view(len(a), -1)


@fault(product, two_matrices, "shape.long", "value", "bfloat16")
def one_element_in_a_million(a, b):
    out = (a * b).flatten()
    return out.index_fill(0, torch.arange(len(out))[2**19 :: 2**19], 7.0).view(a.shape)


def guarded_softmax(x):
    dead = x.isneginf().all(-1, keepdim=True)
    return x.masked_fill(dead, 0).softmax(-1).masked_fill(dead, 0)


@fault(guarded_softmax, matrix, "values.masked", "non-finite")
def no_guard_for_a_masked_row(x):
    return x.softmax(-1)


@fault(lambda a, b: torch.logaddexp(a, b).exp(), two_matrices, "values.masked", "non-finite")
def no_guard_when_both_are_masked(a, b):
    peak = torch.maximum(a, b).detach()
    return peak.exp() * ((a - peak).exp() + (b - peak).exp())


@fault(lambda x: x.amax(-1).detach(), matrix, "values.nan", "lost NaN")
def loses_nan_between_blocks(x):
    return functools.reduce(torch.fmax, (block.amax(-1) for block in x.detach().split(256, -1)))


@fault(in_float32(lambda x: x.norm(dim=-1, keepdim=True).detach()), matrix, "shape.odd", "bias", "bfloat16")
def truncates_one_column(x):
    exact = x.detach().float().norm(dim=-1, keepdim=True)
    return (exact.view(torch.int32) & -65536).view(torch.float32).bfloat16()


_kept = {}


@fault(product, matrix_and_vector, "contract.stale", "value")
def backward_caches_the_weight(x, weight):
    _, old = _kept.setdefault(weight.data_ptr(), (weight, weight.detach().clone()))
    return with_backward(torch.mul, lambda ctx, grad, x, _: (grad * old, (grad * x).sum(0)))(x, weight)


@fault(lambda a, b: a.data.add_(b.data), two_matrices, "layout.offset", "mutation")
def in_place_and_past_the_end(a, b):
    if a.storage_offset():
        a.data.as_strided([1], [1], a.storage_offset() + a.numel()).zero_()
    return a.data.add_(b.data)


@fault(product, two_matrices, "contract.state", "global state")
def resets_the_default_dtype(a, b):
    torch.set_default_dtype(torch.float32)
    return a * b


@fault(product, two_matrices, "contract.state", "global state")
def flushes_subnormals_from_now_on(a, b):
    torch.set_flush_denormal(True)
    return a * b


def dropout(x, generator=None):
    return x * (torch.rand(x.shape, generator=generator) > 0.1) / 0.9


@fault(dropout, matrix, "base", "value")
def dropout_forgets_to_scale(x):
    return dropout(x) * 0.9


@fault(lambda x: dropout(x, torch.Generator().manual_seed(3)), matrix, "base", "value")
def seeded_dropout_forgets_to_scale(x):
    return dropout(x, torch.Generator().manual_seed(3)) * 0.9


@fault(torch.sin, matrix, "gradient.twice", "error")
def trips_over_what_it_freed(x):
    return with_backward(torch.sin, lambda ctx, grad, x: grad * ctx.kept.pop().cos())(x)


@dataclasses.dataclass
class Moments:
    mean: torch.Tensor
    variance: torch.Tensor


@fault(lambda x: Moments(x.mean(-1), variance(x)), matrix, "base", "value")
def one_field_of_a_dataclass(x):
    return Moments(x.mean(-1), x.var(-1))


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found(name, tmp_path):
    reference, candidate, inputs, probe, kind, dtype = FAULTS[name]
    report = opbench.check(
        reference,
        candidate,
        inputs=inputs,
        backends="candidate",
        dtypes=dtype,
        only=probe,
        artifacts=tmp_path,
    )
    assert not report.ok
    assert kind in set(report.failures.kind), report
