"""What a capture records, and that the params file gives back the same calls."""

import threading
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opbench
from opbench import ops
from opbench.errors import UsageError
from opbench.models import params_file
from opbench.models.case_inference import CaseFinder, NotReproducible
from opbench.models.signatures import describe_leaves
from opbench.params import loader, resolving, schema
from opbench.targets.calls import leaves_of
from opbench.targets.cases import Case
from opbench.targets.loading import builtin_ops
from opbench.tensors import tensors_in


def written(captured, folder):
    """The notes, and for each op the arguments that a run would time."""
    with warnings.catch_warnings(action="ignore"):
        notes = captured.write(folder / "model.yaml", backends="pytorch")
    config = resolving.load(folder / "model.yaml")
    made = {
        target.name: [item.case.make_inputs(target.load(), 0) for item in config.planned("timings", target)]
        for target in config.targets
    }
    return notes, made, config


def seen_by_a_kernel(args):
    def describe(value):
        if not isinstance(value, torch.Tensor):
            return type(value), value
        strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
        return value.dtype, value.shape, strides, value.data_ptr() % 16

    return [describe(value) for value in args]


def inferred(op, *args, **kwargs):
    return CaseFinder(op).infer(describe_leaves(leaves_of(op, args, kwargs)))


def op_with(inputs, **options):
    return opbench.op(inputs=inputs, **options)(lambda x, other=None: x)


def test_every_call_is_counted_though_its_route_is_remembered():
    x, weight = torch.randn(2, 3, 8), torch.ones(8)
    expected = ops.rmsnorm(x, weight)
    with opbench.capture() as captured:
        assert torch.equal(ops.rmsnorm(x, weight), expected)
        ops.rmsnorm(x, weight=weight, eps=1e-6)
        thread = threading.Thread(target=ops.rmsnorm, args=(x, weight))
        thread.start()
        thread.join()
        ops.rmsnorm(x.transpose(0, 1), weight)
        with pytest.raises(ValueError, match="must match"):
            ops.rmsnorm(x, weight[:3])
    ops.rmsnorm(x, weight)
    assert list(captured.frame["count"]) == [3, 1]
    assert "x=float32[3, 2, 8] stride [8, 24, 1]" in repr(captured)


def test_an_op_within_an_op_is_part_of_it():
    x, weight = torch.randn(2, 8), torch.ones(8)
    outer = opbench.op(name="outer")(lambda x: ops.rmsnorm(x, weight))
    with opbench.capture() as captured:
        for _ in range(2):
            outer(x)
            ops.rmsnorm(x, weight)
    assert captured.frame[["op", "count"]].values.tolist() == [["outer", 2], ["rmsnorm", 2]]


def test_one_capture_at_a_time_and_none_after_an_error():
    with pytest.raises(RuntimeError, match="another capture"), opbench.capture(), opbench.capture():
        pass
    with opbench.capture() as captured:
        pass
    with pytest.raises(UsageError, match=r"no op was called.*opbench\.swap"):
        captured.write("never.yaml")


@st.composite
def views(draw, size, dtype):
    """Of this size, in any order of dimensions, with gaps, an offset and perhaps an expanded dimension."""
    order = draw(st.permutations(range(len(size))))
    strides, step = [0] * len(size), draw(st.sampled_from([1, 1, 2]))
    for axis in order:
        strides[axis] = step * draw(st.sampled_from([1, 1, 1, 0]))
        step *= size[axis] + draw(st.sampled_from([0, 0, 3]))
    offset = draw(st.integers(0, 9))
    return torch.randn(step + offset).to(dtype).as_strided(size, strides, offset)


@settings(max_examples=25)
@given(data=st.data())
def test_the_file_gives_back_any_layout(data, tmp_path_factory):
    sizes, dtype = st.integers(1, 5), data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    size = data.draw(st.lists(sizes, min_size=1, max_size=4))
    weight = data.draw(views(size[-1:], data.draw(st.sampled_from([dtype, torch.float32]))))
    norm = (data.draw(views(size, dtype)), weight, data.draw(st.floats(0, 1e20) | st.just(1)))
    batch, seq, heads, kv_heads, pairs = (data.draw(sizes) for _ in range(5))
    width = 2 * pairs * data.draw(st.sampled_from([1, 2]))
    angles = [*data.draw(st.sampled_from([[], [1], [batch]])), seq, pairs]
    q, k = (data.draw(views([batch, seq, count, width], dtype)) for count in (heads, kv_heads))
    rope = (q, k, data.draw(views(angles, weight.dtype)), torch.ones(angles), data.draw(st.booleans()))
    with opbench.executors.use("pytorch"), opbench.capture() as captured:
        ops.rmsnorm(*norm)
        ops.rope(*rope)
    notes, made, _ = written(captured, tmp_path_factory.mktemp("capture"))
    assert notes == []
    assert seen_by_a_kernel(*made["rmsnorm"]) == seen_by_a_kernel(norm)
    assert seen_by_a_kernel(*made["rope"]) == seen_by_a_kernel(rope)


@pytest.mark.parametrize("name", builtin_ops())
def test_a_built_in_factory_is_found_again(name):
    op = builtin_ops()[name]
    shape = {dimension: 2 * size for dimension, size in op.spec.dimensions.items()}
    variant = {choice: values[-1] for choice, values in op.spec.variants.items()}
    call = inferred(op, *op.spec.inputs(op.spec.dtypes[-1], "cpu", **shape, **variant))
    assert call["arguments"] == {}


def test_halves_of_one_tensor_stay_in_one(tmp_path):
    with opbench.capture() as captured:
        ops.silu_and_mul(*torch.randn(3, 12).chunk(2, -1))
        ops.silu_and_mul(torch.randn(3, 12))
    _, made, config = written(captured, tmp_path)
    (gate, up), (packed,) = made["silu_and_mul"]
    assert (up.data_ptr() - gate.data_ptr(), up.stride(), packed.shape) == (24, (12, 1), (3, 12))
    assert all(tensor.count_nonzero() == tensor.numel() for tensor in (gate, up))
    assert config.params["calls"]["silu_and_mul"][1]["variant"] == {"packed": "True"}


def test_calls_that_differ_only_in_strides_get_rows_of_their_own(tmp_path):
    with opbench.capture() as captured:
        for width in (8, 10, 12):
            ops.rmsnorm(torch.randn(3, width)[:, :8], torch.ones(8))
    _, made, config = written(captured, tmp_path)
    assert [args[0].stride(0) for args in made["rmsnorm"]] == [8, 10, 12]
    variants = [
        key["variant"].removeprefix("float32_weight=False") for key in config.keys("timings", *config.targets)
    ]
    assert variants == ["", " with x strided", " with x strided (2)"]


def heads_of_groups(dtype, device, heads=4, groups=2, width=8):
    if heads % groups:
        raise ValueError("heads must be a multiple of groups")
    return torch.ones(3, heads * width), torch.ones(groups, width)


@pytest.mark.parametrize(
    ("inputs", "args", "shape"),
    [
        (lambda d, _, n=4: torch.ones(2 * n + 1), [torch.ones(15)], {"n": 7}),
        (lambda d, _, n=4: torch.ones(n * n), [torch.ones(49)], {"n": 7}),
        (lambda d, _, n=4, k=2: (torch.ones(n), k), [torch.ones(9), 5], {"n": 9, "k": 5}),
        (lambda d, _, b=2, s=4: torch.ones(b * s, 3), [torch.ones(7, 3)], {"b": 1, "s": 7}),
        (
            lambda d, _, n=256: (torch.ones(n), torch.ones(-(-n // 128))),
            [torch.ones(300), torch.ones(3)],
            {"n": 300},
        ),
        (lambda d, _, n=4: ([torch.ones(n), torch.ones(2)],), [(torch.ones(0), torch.ones(2))], {"n": 0}),
        (heads_of_groups, [torch.ones(3, 45), torch.ones(3, 5)], {"heads": 9, "groups": 3, "width": 5}),
    ],
    ids=["line", "square", "an int", "product", "blocks", "a list", "a constraint"],
)
def test_dimensions_of_a_users_factory(inputs, args, shape):
    call = inferred(op_with(inputs), *args)
    assert (call["shape"], call["arguments"]) == (shape, {})


def test_a_dtype_that_shows_in_no_tensor():
    op = op_with(lambda dtype, device: (torch.ones(2).to(torch.float8_e4m3fn), dtype))
    assert inferred(op, torch.ones(2).to(torch.float8_e4m3fn), torch.bfloat16)["dtype"] == "bfloat16"


def test_a_variant_is_found_by_the_object_that_it_passes():
    op = op_with(lambda d, _, act=None: (torch.ones(2), act), variants={"act": [torch.relu, torch.tanh]})
    assert inferred(op, torch.ones(2), torch.tanh)["variant"] == {"act": "tanh"}
    with pytest.raises(NotReproducible, match="other is sigmoid, which a params file cannot hold"):
        inferred(op, torch.ones(2), torch.sigmoid)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ([torch.ones(5, 4)], r"nearest .* x=float32\[5, 3\]"),
        ([torch.ones(5, 3), torch.ones(3)], "nearest .* other=None"),
        ([torch.ones(5, 3, dtype=torch.int64)], "nearest .* x=float32"),
        ([torch.ones(5, 3).to_sparse()], "sparse"),
        ([[torch.ones(5, 3)]], "gives the arguments x, other"),
    ],
)
def test_what_a_factory_cannot_give_is_refused(args, reason):
    with pytest.raises(NotReproducible, match=reason):
        inferred(op_with(lambda dtype, device, n=2: torch.ones(n, 3)), *args)


def test_what_only_looks_like_the_factorys_is_refused():
    with pytest.raises(NotReproducible, match="sparse"):
        inferred(op_with(lambda dtype, device: torch.ones(2).to_sparse()), torch.ones(9).to_sparse())
    ragged = op_with(lambda dtype, device: torch.ones(int(torch.randint(1000, ()))))
    with pytest.raises(NotReproducible, match="no dimensions"):
        inferred(ragged, *Case("ragged", "float32", "cpu", {}, {}).make_inputs(ragged, 0))


def test_whatever_is_not_reproduced_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(params_file, "MOST_KINDS", 5)
    x, weight = torch.randn(2, 8), torch.ones(8)
    with opbench.capture() as captured:
        opbench.op(name="bare")(torch.neg)(x)
        op_with(lambda dtype, device: torch.ones(2, 8), name="local")(x)
        ops.rope(torch.ones(1, 2, 1, 12), torch.ones(1, 2, 1, 12), torch.ones(2, 2), torch.ones(2, 2))
        ops.rmsnorm(x.clone().requires_grad_(), weight)
        with torch.autocast("cpu"):
            ops.rmsnorm(x, weight)
        ops.silu_and_mul(x)
    with pytest.warns(UserWarning, match="not reproduced"):
        notes = captured.write(tmp_path / "model.yaml")
    expected = [
        "bare: left out 1 call",
        "top level of a .py file",
        "rope: left out 1 call",
        "only the 5 commonest",
        "never got",
        "a gradient for weight",
        "autocast",
    ]
    assert all(words in note for words, note in zip(expected, notes, strict=True))
    assert resolving.load(tmp_path / "model.yaml").params["not_reproduced"] == notes


def test_a_training_step_is_timed_with_its_backward(tmp_path):
    with opbench.capture() as captured:
        ops.rmsnorm(torch.randn(2, 8, requires_grad=True), torch.ones(8, requires_grad=True)).sum().backward()
    notes, _, config = written(captured, tmp_path)
    assert (notes, [key["direction"] for key in config.keys("timings", *config.targets)]) == (
        [],
        ["forward+backward"],
    )


def test_a_transform_is_recorded_as_its_kernel_sees_it(tmp_path):
    with opbench.capture() as captured:
        torch.vmap(ops.rmsnorm, (0, None))(torch.ones(4, 3, 8), torch.ones(8))
    _, made, _ = written(captured, tmp_path)
    assert [args[0].shape for args in made["rmsnorm"]] == [(12, 8)]


@pytest.mark.slow
def test_a_compiled_graph_hides_the_backward_pass_and_that_is_said(tmp_path):
    norm, x = torch.compile(ops.rmsnorm, backend="aot_eager"), torch.ones(3, 8, requires_grad=True)
    with opbench.capture() as captured:
        norm(x, torch.ones(8)).sum().backward()
    (note,) = written(captured, tmp_path)[0]
    assert "hides whether it needs a backward pass" in note


def test_only_an_earlier_capture_is_overwritten(tmp_path):
    with opbench.capture() as captured:
        ops.silu_and_mul(torch.randn(3, 12))
    assert captured.write(tmp_path / "a.yaml") == captured.write(tmp_path / "a.yaml") == []
    (tmp_path / "mine.yaml").write_text("ops: rope")
    for path, words in ((tmp_path / "mine.yaml", "will not overwrite"), (tmp_path, "cannot write")):
        with pytest.raises(UsageError, match=words):
            captured.write(path)
    assert (tmp_path / "mine.yaml").read_text() == "ops: rope"


def test_real_activations_find_what_random_ones_miss(tmp_path):
    @opbench.op(inputs=lambda dtype, device, n=64: torch.randn(n, dtype=dtype))
    def double(x):
        return x * 2

    double.register("clamped")(lambda x: x.clamp(max=100) * 2)
    double.register("sound")(lambda x: x + x)
    x = torch.randn(64, 2)[:, 1]
    with torch.inference_mode(), opbench.capture(keep=2) as captured:
        for outlier in (1, 3000, 5000):
            x[7] = outlier
            double(x)
    assert [t.stride() for each in captured._counts.values() for t in tensors_in(each.examples)] == [(2,)] * 2
    report = captured.check(artifacts=tmp_path)
    assert len(report.frame) == 6
    assert report.failures[["backend", "shape"]].values.tolist() == [["clamped", "call=1"]]
    with pytest.raises(UsageError, match="dtypes= does not apply"):
        captured.check(dtypes="bf16")


@pytest.mark.parametrize("window", [(), (2, 1), ((2, 2), (1, 1), (1, 1))])
def test_a_number_may_stand_for_a_pair(window, tmp_path):
    args = torch.randn(1, 4, 9, 9), torch.randn(6, 4, 3, 3), None, *window
    with opbench.capture() as captured:
        expected = ops.conv2d(*args)
    _, made, config = written(captured, tmp_path)
    (remade,) = made["conv2d"]
    assert remade[3 : len(args)] == window and ops.conv2d(*remade).shape == expected.shape
    assert config.params["calls"]["conv2d"][0]["shape"]["stride"] == (2 if window else 1)


@pytest.mark.parametrize("text", ["1e-5", "12", "tRue", "nULL", "", "a: b", "// é", "gelu"])
def test_a_string_argument_is_read_back_as_that_string(text):
    written = params_file._as_yaml({"arguments": {"mode": text, "eps": 1e-5}, "not_reproduced": [text]})
    read = schema.convert(loader.parse(written, "model.yaml").data)
    assert read == {"arguments": {"mode": text, "eps": 1e-5}, "not_reproduced": [text]}
