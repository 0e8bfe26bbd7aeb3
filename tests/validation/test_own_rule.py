"""`Rule(verify=)`, and float32 results of half-precision operands."""

import re
from pathlib import Path

import pytest
import torch

import opbench
from opbench.validation import Expected


@pytest.fixture(scope="module")
def svd():
    """The manual's example."""
    page = (Path(__file__).parents[2] / "docs/several-answers.md").read_text()
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names)
    return names


@pytest.fixture
def check(tmp_path):
    def run(reference, candidate, inputs, **options):
        options = {"dtypes": "float32", "only": "base", "isolate": False, "artifacts": tmp_path} | options
        return opbench.check(reference, candidate, inputs=inputs, backends="candidate", **options)

    return run


def test_verify_judges_all_outputs_together(svd, check):
    reference, candidate, inputs, rule = (svd[name] for name in ("reference", "candidate", "inputs", "rule"))

    def one_side_flipped(a):
        return (*candidate(a)[:2], -candidate(a)[2])

    assert not check(reference, candidate, inputs, only="shape.one").ok
    assert check(reference, candidate, inputs, rule=rule).ok
    assert "do not multiply" in check(reference, one_side_flipped, inputs, rule=rule).failures.reason.item()
    args = inputs(torch.float32, "cpu")
    expected = Expected(opbench.op(rule=rule)(reference), args)
    assert expected.fault(candidate(*args)) is None
    assert "do not multiply" in expected.fault(one_side_flipped(*args))


def test_gradients_are_compared_only_where_the_outputs_are_the_references(check):
    rule = opbench.Rule(verify=lambda args, actual, expected: torch.allclose(actual.abs(), expected.abs()))

    def row(candidate):
        return check(torch.sin, candidate, (torch.arange(9.0),), rule=rule, only="gradient.all").frame.iloc[0]

    assert row(lambda x: x.sin()).status == "ok"
    assert row(lambda x: (2 * x - x.detach()).sin()).status == "wrong"
    other_sign = row(lambda x: -x.sin())
    assert other_sign.status == "skipped"
    assert "verify" in other_sign.reason


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"verify": lambda args, actual, expected: 1 / 0}, "own result makes the op's own rule raise Zero"),
        ({"verify": lambda args, actual, expected: None}, "must return True, False or a reason"),
        ({"verify": lambda args, actual, expected: [True][int(actual[0] != expected[0])]}, "IndexError"),
        ({"compare": lambda actual, oracle: actual == oracle}, "output makes the op's own rule raise"),
    ],
)
def test_a_broken_rule_is_named(rule, words, check):
    report = check(torch.sin, torch.cos, (torch.arange(4.0),), rule=opbench.Rule(**rule))
    assert not report.ok
    assert words in report.frame.reason.item()


def operands(dtype, device, rows=16, inner=256):
    return tuple(torch.randn(rows, inner, dtype=dtype, device=device) for _ in range(2))


def product(a, b):
    return a.float() @ b.float().T


def in_half_blocks(a, b):
    blocks = zip(a.split(16, 1), b.split(16, 1), strict=True)
    return sum(left @ right.T for left, right in blocks).float()


@pytest.mark.parametrize(
    ("reference", "candidate", "is_sound"),
    [
        (lambda a, b: product(a.float().sigmoid(), b), lambda a, b: product(a.sigmoid(), b), True),
        (lambda a, b: product(a, b) * 0.3, lambda a, b: product(a * 0.3, b), True),
        (lambda a, b: (a.float() * b).sum(1), lambda a, b: (a * b).sum(1, dtype=torch.float32), True),
        (product, in_half_blocks, False),
        (product, lambda a, b: (a @ b.T).float(), False),
        (lambda a, b: a.float().sum(1), lambda a, b: a.sum(1).float(), False),
        (lambda a, b: product(a.float().sigmoid(), b), lambda a, b: product(a.sigmoid(), b) * 1.02, False),
    ],
)
def test_a_float32_result_may_have_half_operands_but_no_half_sums(reference, candidate, is_sound, check):
    assert check(reference, candidate, operands, dtypes="bfloat16").ok == is_sound
