"""What an op should give on one input, and the judgement of what a backend gave."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments, is_real, same_bits
from opbench.validation import contract, own_rule
from opbench.validation.answers.chance import Chance, Sampler
from opbench.validation.answers.ties import Ties
from opbench.validation.comparison import Comparison
from opbench.validation.measures import all_finite, size_of
from opbench.validation.oracle import Oracle
from opbench.validation.passes import GRADIENT, Pass, Results, after_the_call, detached, named_leaves
from opbench.validation.rule import Fault, OutsideDomain, Rule
from opbench.validation.verdict import margin_if_near

# The RMS error that TF32 may cause, over the result's RMS. A gradient moves far where a kink is crossed.
_TF32_OUTPUT_SHARE, _TF32_GRADIENT_SHARE = 0.01, 0.2
_UNVERIFIED = (
    "`verify` accepts other outputs than the reference's, so nothing says what must follow from them"
)


class Judge:
    """Judges results against one oracle, and where they differ, against the op's other right answers.

    `redraws` yields oracles on other inputs of the same kind. `sample` calls the backend many times.
    """

    def __init__(
        self,
        oracle: Oracle,
        rule: Rule,
        redraws: Callable[[], Iterable[Oracle]] = tuple,
        sample: Sampler | None = None,
        seed: int = 0,
    ) -> None:
        self.oracle, self.rule = oracle, rule
        self.left_out: dict[str, Cause] = {}  # what could not be judged, by reason
        self._comparison = Comparison(oracle, rule, redraws)
        self._ties = Ties(self._comparison, self.left_out)
        self.chance = Chance(self._comparison, self.left_out, sample, seed)
        # The calls that gave another answer than the reference's, and its outputs. Gradients must follow it.
        self._departed: WeakKeyDictionary[Pass, Results] = WeakKeyDictionary()

    def margin(self, results: Results, *, bias: bool = False, run: Pass | None = None) -> float:
        """The worst margin among `results`, which `run` gave. Raises a Fault for the first that is wrong."""
        results = detached(results)
        for name, value in results.items():
            contract.require_same_kind(name, value, self.oracle.usual[name])
        if run is None:
            return self.margin_among(results, results, bias=bias)
        if self.rule.verify:
            return self._verified(results, run)
        if run in self._departed:
            return self._of_another_answer(results, self._departed[run] | results)
        try:
            return self._comparison.margin(results, bias=bias)
        except Fault as fault:
            self._raise_if_only_one_answer(fault)
        outputs = {
            name: value.to(self.oracle.usual[name].dtype, copy=True) if isinstance(value, Tensor) else value
            for name, value in detached(run.outputs).items()
            if name in self.oracle.outputs
        }
        self._departed[run] = outputs
        return self._of_another_answer(results, outputs | results)

    def margin_among(self, results: Results, shown: Results, *, bias: bool = False) -> float:
        """The same for a call that is over. `shown` holds `results` and all else that it gave."""
        try:
            return self._comparison.margin(results, bias=bias)
        except Fault as fault:
            self._raise_if_only_one_answer(fault)
        return self._of_another_answer(results, shown)

    def _raise_if_only_one_answer(self, fault: Fault) -> None:
        if fault.kind == "bias" or not (self.chance.exists or self._ties.exist):
            raise fault

    def _of_another_answer(self, results: Results, shown: Results) -> float:
        return (self.chance if self.chance.exists else self._ties).margin(results, shown)

    def _verified(self, results: Results, run: Pass) -> float:
        """`verify` judges what the call returns. The rest is compared only if that is the reference's."""
        if results.keys() & run.returned.keys():
            own_rule.verify(self.rule, self.oracle, run.result)
        if not (rest := {name: value for name, value in results.items() if name not in run.returned}):
            return 0.0
        if not self._is_the_references(detached(run.returned)):
            if all(name.startswith(GRADIENT) for name in rest):
                raise OutsideDomain(_UNVERIFIED)
            self.left_out[_UNVERIFIED] = Cause.NOT_APPLICABLE
            return 0.0
        return self.margin_among(rest, detached(run.outputs) | rest)

    def _is_the_references(self, outputs: Results) -> bool:
        try:
            self._comparison.margin(outputs)
        except Fault:
            return False
        # Where the reference gives another answer in float64, that comparison lets any through.
        reals = [name for name, value in outputs.items() if isinstance(value, Tensor) and is_real(value)]
        return all(
            size_of(outputs[name], right[name]).rms <= size_of(right[name]).rms / 4
            for right in (self.oracle.usual, self.oracle.exact)
            for name in reals
        )


def own_nan(oracle: Oracle, names: Iterable[str], *, exact: bool = True) -> bool:
    """Whether the reference makes a NaN from inputs that hold none: in its own dtype, or the `exact` one."""
    if not any(_has_nan(oracle.usual[name]) or (exact and _has_nan(oracle.exact[name])) for name in names):
        return False
    return not any(_has_nan(tensor) for tensor in oracle.arguments.tensors.values())


def _has_nan(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return isinstance(value, float) and math.isnan(value)
    return not (is_real(value) and all_finite(value.to_dense())) and bool(
        value.to_dense().float().isnan().any()
    )


class Expected:
    """The right results for one input, for callers that run the backend themselves, as timing does.

    The inputs that require grad are differentiated, with one `upstream` tensor for each output that does.
    `args` is read later, so no backend may touch it. Raises OutsideDomain if the reference rejects it.
    """

    def __init__(
        self, proxy: OpsProxy, args: Sequence[Any], upstream: Sequence[Tensor] | None = None
    ) -> None:
        arguments = Arguments.of(proxy, args)
        wanted = [name for name, tensor in arguments.tensors.items() if tensor.requires_grad and upstream]
        self._oracle = Oracle(
            proxy._pytorch_fallback,
            arguments,
            wanted,
            lambda outputs: dict(zip(outputs, upstream or (), strict=False)),
        )
        if wanted and self._oracle.no_gradients:
            raise OutsideDomain(self._oracle.no_gradients)
        self._rule: Rule = proxy.spec.rule or Rule()
        self._judge = Judge(self._oracle, self._rule)

    def fault(
        self,
        outputs: Any,
        gradients: Sequence[Tensor | None] | None = None,
        args: Any = None,
        *,
        tf32: bool = False,
    ) -> str | None:
        """What is wrong, or None. `args` are the backend's arguments after the call, for an in-place op.

        `tf32` also lets through an error as large as TF32 may cause, which is too coarse to stand alone.
        """
        oracle = self._oracle
        results = named_leaves(outputs)
        try:
            contract.require_same_structure(results, oracle.first.returned)
            if args is not None:
                results |= after_the_call(Arguments(args, oracle.arguments.parameters), oracle.mutated)
            for name, gradient in zip(oracle.wanted, gradients or (), strict=False):
                usual = oracle.usual[GRADIENT + name]
                results[GRADIENT + name] = torch.zeros_like(usual) if gradient is None else gradient
            results = detached(results)
            doubtful = {
                name: value
                for name, value in results.items()
                if not (self._is_near(name, value) or (tf32 and self._is_within_tf32(name, value)))
            }
            if self._rule.verify and (doubtful.keys() & oracle.first.returned.keys()):
                own_rule.verify(self._rule, oracle, outputs)
            elif doubtful and not own_nan(oracle, doubtful):
                self._judge.margin_among(doubtful, results)
        except Fault as fault:
            return fault.reason
        return None

    def _is_within_tf32(self, name: str, actual: Any) -> bool:
        usual = self._oracle.usual[name]
        if not (isinstance(actual, Tensor) and is_real(actual)):
            return False
        share = _TF32_GRADIENT_SHARE if name.startswith(GRADIENT) else _TF32_OUTPUT_SHARE
        finite = usual.isfinite()
        return size_of(actual, usual, finite).rms <= share * size_of(usual, where=finite).rms

    def _is_near(self, name: str, actual: Any) -> bool:
        """Whether it is so near the reference that the rule must hold, whatever float64 would say."""
        usual = self._oracle.usual[name]
        contract.require_same_kind(name, actual, usual)
        if not isinstance(actual, Tensor):
            return False
        return same_bits(actual, usual) or margin_if_near(actual, usual, self._rule) is not None
