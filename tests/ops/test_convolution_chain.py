"""The serialised chain of `graph_conv2d`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from opbench.ops.convolution import chain

X, OPERAND = torch.linspace(-3, 3, 8), torch.linspace(1, 2, 8)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", X),
        (" add( -1.5e0 ) ;\n mul(2); ", (X - 1.5) * 2),
        ("sub($0); div($0)", (X - OPERAND) / OPERAND),
        ("relu()", X.relu()),
        ("leaky_relu(.1)", functional.leaky_relu(X, 0.1)),
        ("clamp(0, 2)", X.clamp(0, 2)),
        ("sigmoid; tanh", X.sigmoid().tanh()),
        ("gelu; silu", functional.silu(functional.gelu(X))),
        ("gelu_tanh", functional.gelu(X, approximate="tanh")),
    ],
)
def test_steps(text, expected):
    operands = [OPERAND] * ("$" in text)
    assert torch.equal(chain.apply(chain.parse(text, len(operands)), X, operands), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("relu; gleu", r"step 2 \('gleu'\): unknown step; there are: add, clamp"),
        ("relu tanh", "semicolons separate"),
        ("add(mul(2))", "semicolons separate"),
        ("torch.relu", "a step is a name"),
        ("add", "add takes 1 argument, not 0"),
        ("relu(1)", "relu takes 0 arguments, not 1"),
        ("add($1)", r"no operand \$1: the call has 1"),
        ("add(1 + 1)", "not a number or an operand"),
        ("add(nan)", "not a number"),
        ("mul(1e999)", "too large for float32"),
        ("clamp($0, 1)", r"'\$0' is not a number$"),
        ("clamp(6, 0)", "lower bound is above"),
        ("relu", r"never uses the operand \$0"),
        pytest.param("relu;" * 65, "65 steps; the limit is 64", id="many"),
        pytest.param(" " * 5000, "5,000 characters", id="long"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        chain.parse(text, 1)


WORDS = [
    "add($0);",
    "relu;",
    "mul(2);",
    "clamp",
    "add",
    "(",
    ")",
    ",",
    ";",
    "$",
    "0",
    "-",
    ".",
    "e",
    "٣",
    " ",
]


@given(st.lists(st.sampled_from(WORDS)).map("".join))
def test_any_text_runs_or_is_refused_as_a_graph(text):
    try:
        steps = chain.parse(f"add($0); {text}", 1)
    except ValueError as error:
        assert str(error).startswith("graph")
    else:
        assert chain.apply(steps, X, [OPERAND]).shape == X.shape
