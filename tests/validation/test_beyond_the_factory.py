"""Faults that show only on arguments which the factory never gives. Each has a sound twin."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.errors import UsageError
from opbench.validation.probes import scalars


def factory(make):
    def inputs(dtype, device, rows=6, cols=8):
        return make(lambda *size: torch.randn(size, dtype=dtype, device=device), rows, cols)

    return inputs


matrix = factory(lambda new, rows, cols: (new(rows, cols),))
pair = factory(lambda new, rows, cols: (new(rows, cols), new(rows, cols)))
with_vector = factory(lambda new, rows, cols: (new(rows, cols), new(cols)))
labelled = factory(lambda new, rows, cols: (new(rows, cols), torch.randint(cols, (rows,)), -100))
indexed = factory(lambda new, rows, cols: (new(rows, cols), torch.randperm(rows)))


def function(forward, backward, wrap=lambda f: f):
    """`forward(ctx, *args)` and `backward(ctx, grad)` as an autograd function."""
    members = {"forward": staticmethod(forward), "backward": staticmethod(wrap(backward))}
    return type("Function", (torch.autograd.Function,), members).apply


def exp_with(backward, keep=lambda ctx, out: ctx.save_for_backward(out), **options):
    def forward(ctx, x):
        keep(ctx, out := x.exp())
        return out

    return function(forward, backward, **options)


def exp_backward(ctx, grad):
    return grad * ctx.saved_tensors[0]


def gram_forward(ctx, x):
    ctx.save_for_backward(x)
    return x @ x.T


def loss(logits, labels, ignore_index):
    return F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="sum")


def loss_that_ignores(ignored):
    def candidate(logits, labels, ignore_index):
        each = -logits.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return each[~ignored(labels, ignore_index)].sum()

    return candidate


def shifted(x, bias=None):
    return x.clone() if bias is None else x + bias


_history = []

# probe, factory, reference, faulty candidate, part of the reason
CASES = {
    "slope_above_one": (
        "argument.scalar",
        factory(lambda new, rows, cols: (new(rows, cols), 0.01)),
        lambda x, slope: F.leaky_relu(x, slope),
        lambda x, slope: torch.maximum(x, x * slope),
        "slope set to 2.5",
    ),
    "default_dim": (
        "argument.scalar",
        matrix,
        lambda x, dim=-1: x.softmax(dim),
        lambda x, dim=-1: x.softmax(-1),
        "dim set to 0",
    ),
    "flag": (
        "argument.scalar",
        factory(lambda new, rows, cols: (new(rows, cols), True)),
        lambda x, unbiased: x.var(1, unbiased=unbiased),
        lambda x, unbiased: x.var(1),
        "unbiased set to False",
    ),
    "ignore_index_is_a_class": (
        "argument.scalar",
        labelled,
        loss,
        loss_that_ignores(lambda labels, _: labels < 0),
        "ignore_index set to",
    ),
    "ignore_index_among_labels": (
        "argument.index",
        labelled,
        loss,
        loss_that_ignores(lambda labels, _: labels != labels),
        "labels holding -100, which is ignore_index",
    ),
    "repeated_index": (
        "argument.index",
        indexed,
        lambda x, index: torch.zeros_like(x).index_add(0, index, x),
        lambda x, index: torch.zeros_like(x).index_copy(0, index, x),
        "index with repeats",
    ),
    "negative_index": (
        "argument.index",
        factory(lambda new, rows, cols: (new(rows, cols), torch.arange(rows))),
        lambda x, index: x[index],
        lambda x, index: x[index.clamp(min=0)],
        "index holding -1",
    ),
    "no_bias": ("argument.none", with_vector, shifted, lambda x, bias=None: x + bias, "bias set to None"),
    "broadcast": (
        "argument.broadcast",
        pair,
        lambda a, b: a * b,
        lambda a, b: a * F.pad(b.flatten(), (0, a.numel() - b.numel())).view(a.shape),
        "b broadcast from (1, 8)",
    ),
    "index_width": (
        "argument.dtype",
        indexed,
        lambda x, index: x[index],
        lambda x, index: x[index.repeat(2).view(torch.int64)[: len(index)] % len(x)],
        "index in int32",
    ),
    "conjugate": (
        "argument.conjugate",
        factory(lambda new, rows, cols: (torch.complex(new(rows), new(rows)),)),
        lambda z: 2 * z,
        lambda z: 2 * (z.conj() if z.is_conj() else z),
        "z as a conjugate view",
    ),
    "tail": (
        "argument.shift",
        matrix,
        lambda x: F.logsigmoid(x),
        lambda x: x.sigmoid().log(),
        "x shifted by 16",
    ),
    "second_derivative": (
        "gradient.second",
        matrix,
        lambda x: x.exp(),
        exp_with(lambda ctx, grad: grad * ctx.saved_tensors[0].detach().requires_grad_()),
        "the second derivative by x",
    ),
    "one_gradient_has_no_graph": (
        "gradient.second",
        pair,
        lambda a, b: a * b,
        function(
            lambda ctx, a, b: ctx.save_for_backward(a, b) or a * b,
            lambda ctx, grad: (grad * ctx.saved_tensors[1], (grad * ctx.saved_tensors[0]).detach()),
        ),
        "the gradient of b has no graph",
    ),
    "autocast_in_backward": (
        "contract.autocast",
        matrix,
        lambda x: x @ x.T,
        function(gram_forward, lambda ctx, grad: (grad + grad.T) @ ctx.saved_tensors[0]),
        "under autocast: it raises in backward",
    ),
    "autocast_loses_digits": (
        "contract.autocast",
        with_vector,
        lambda x, w: (x * w).sum(1),
        lambda x, w: (x @ w[:, None])[:, 0].float(),
        "under autocast: output is off",
    ),
    "output_on_ctx": (
        "contract.memory",
        matrix,
        lambda x: x.exp(),
        exp_with(lambda ctx, grad: grad * ctx.out, keep=lambda ctx, out: setattr(ctx, "out", out)),
        "a reference cycle",
    ),
    "leak": (
        "contract.memory",
        matrix,
        lambda x: x.exp(),
        lambda x: _history.append(x.detach() + 1) or x.exp(),
        "192 bytes stay allocated: something still refers",
    ),
}


@pytest.fixture
def check(tmp_path):
    def check(*target, only, **options):
        defaults = {"dtypes": "float32", "device": "cpu", "backends": "candidate", "isolate": False}
        return opbench.check(*target, only=only, artifacts=tmp_path, **defaults | options)

    return check


@pytest.mark.parametrize("name", CASES)
def test_it_is_a_warning_that_names_a_declaration(check, name):
    probe, inputs, reference, candidate, reason = CASES[name]
    report = check(reference, candidate, inputs=inputs, only=["base", probe])
    base, row = report.frame.itertuples()
    assert report.ok
    assert (base.status, row.status, row.level) == ("ok", "skipped", "warning")
    assert reason in row.reason
    assert row.remedy
    assert not check(reference, candidate, inputs=inputs, only=["base", probe], strict=True).ok


@pytest.mark.parametrize("name", CASES)
def test_its_sound_twin_passes_strictly(check, name):
    probe, inputs, reference, *_ = CASES[name]
    op = opbench.op(inputs=inputs)(reference)
    op.register("candidate")(reference)
    assert check(op, only=probe, strict=True).frame.status.tolist() == ["ok"]


@pytest.mark.parametrize("declaration", ["pinned", "deviations", "checker"])
def test_a_declaration_settles_a_warning(check, declaration):
    probe, inputs, reference, candidate, _ = CASES["slope_above_one"]
    op = opbench.op(inputs=inputs, pinned=["slope"] * (declaration == "pinned"))(reference)
    options = {"deviations": {probe: "slopes are small"}, "checker": lambda x, slope: 0 < slope < 1}
    op.register("candidate", **{name: options[name] for name in options if name == declaration})(candidate)
    assert check(op, only=["base", probe], strict=True).ok


def test_a_scalar_that_the_reference_ignores_is_left_alone(check):
    inputs = factory(lambda new, rows, cols: (new(rows, cols), cols))
    pair = (lambda x, width: 2 * x), (lambda x, width: 2 * x[:, :width])
    assert check(*pair, inputs=inputs, only="argument.scalar").frame.cause.tolist() == ["not_applicable"]


def test_a_fault_on_base_is_not_repeated_as_warnings(check):
    rows = check(lambda a, b: a * b, lambda a, b: a + b, inputs=pair, only=["base", "argument"]).frame
    assert set(rows.cause[1:]) == {"after_failure"}


@pytest.mark.parametrize(
    "candidate",
    [
        exp_with(exp_backward, wrap=torch.autograd.function.once_differentiable),
        exp_with(lambda ctx, grad: exp_backward(ctx, grad).detach()),
    ],
)
def test_a_backend_may_refuse_second_derivatives(check, candidate):
    report = check(torch.exp, candidate, inputs=matrix, only=["base", "gradient.second"], strict=True)
    assert report.ok
    assert "refuses second derivatives" in report.frame.reason[1]


def test_a_table_that_is_cached_once_is_not_kept_memory(check):
    tables = {}

    def candidate(x):
        return x * tables.setdefault(x.shape, torch.full(x.shape, 2.0))

    assert check(lambda x: 2 * x, candidate, inputs=matrix, only="contract.memory", strict=True).ok


_calls = itertools.count()


def sums_in_a_new_order(x):
    return sum(x.roll(next(_calls), 1).unbind(1))


@pytest.mark.parametrize(
    ("name", "probe", "lacking"),
    [
        ("deterministic", "contract.repeat", sums_in_a_new_order),
        ("batch_invariant", "contract.batch", lambda x: sum(x.unbind(1)[:: 1 if len(x) > 16 else -1])),
    ],
)
def test_a_property_is_reported_and_can_be_required(check, name, probe, lacking):
    def outcome(candidate, **options):
        rows = check(lambda x: x.sum(1), candidate, inputs=matrix, only=probe, **options).frame
        return rows[["status", "holds"]].to_numpy().tolist()

    assert outcome(lacking) == [["ok", "no"]]
    assert outcome(lacking, require=name) == [["wrong", "no"]]
    assert outcome(lambda x: sum(x.unbind(1)), require=name) == [["ok", "yes"]]


def test_batch_invariance_does_not_apply_where_the_reference_mixes_rows(check):
    pair = (lambda x: x.softmax(0)), (lambda x: x.T.softmax(1).T)
    assert check(*pair, inputs=matrix, only="contract.batch").frame.cause.tolist() == ["not_applicable"]
    required = check(*pair, inputs=matrix, only="base", require="batch_invariant")
    assert "cannot be observed" in required.failures.reason.item()


def test_an_unknown_property_is_refused(check):
    with pytest.raises(UsageError, match="did you mean 'deterministic'"):
        check(torch.exp, torch.sin, inputs=matrix, only="base", require="determinstic")


@given(
    st.sampled_from(["dim", "p", "scale", "k", "stride"]),
    st.one_of(
        st.booleans(), st.integers(-200, 200), st.floats(), st.tuples(st.integers(0, 3), st.integers(0, 3))
    ),
    st.integers(0, 4),
)
def test_other_scalars_are_new_distinct_and_of_the_same_type(name, value, rank):
    others = scalars.others(name, value, rank)
    assert others
    assert value not in others
    assert len(set(others)) == len(others)
    assert {type(other) for other in others} == {type(value)}


def test_autocast_is_left_out_where_the_reference_disagrees_with_itself(check):
    def two_paths(x):
        return x @ x.T if x.requires_grad else (x[:, None] * x).sum(-1)

    report = check(two_paths, lambda x: two_paths(x), inputs=matrix, only="contract.autocast", strict=True)
    assert report.frame.cause.tolist() == ["outside_domain"]


def test_a_library_call_that_rejects_an_operand_refuses_it(check):
    pair = (lambda x, w: (x * w).sum(1)), (lambda x, w: x @ w)
    assert check(*pair, inputs=with_vector, only="argument.broadcast").frame.level.tolist() == ["refusal"]


def test_a_wrong_answer_on_a_part_of_the_batch_fails(check):
    report = check(lambda x: 2 * x, lambda x: 2 * x + (len(x) == 8), inputs=matrix, only="contract.batch")
    assert report.failures.reason.item().startswith("on 8 of its rows alone")
