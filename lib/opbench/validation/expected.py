"""What an op should give on one input, and the judgement of what a backend gave."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments, is_real, same_bits
from opbench.validation import contract
from opbench.validation.measures import Size, all_finite, one_rounding, size_of
from opbench.validation.oracle import Oracle
from opbench.validation.passes import GRADIENT, Pass, Results, after_the_call, detached, named_leaves
from opbench.validation.rule import Fault, OutsideDomain, Rule
from opbench.validation.verdict import CLOSE, Verdict

# The RMS error that TF32 may cause, over the result's RMS. A gradient moves far where a kink is crossed.
_TF32_OUTPUT_SHARE, _TF32_GRADIENT_SHARE = 0.01, 0.2


class Judge:
    """Judges results against one oracle. `redraws` yields oracles on other inputs of the same kind."""

    def __init__(self, oracle: Oracle, rule: Rule, redraws: Callable[[], Iterable[Oracle]] = tuple) -> None:
        self.oracle, self.rule, self._redraws = oracle, rule, redraws
        self.left_out: dict[str, Cause] = {}  # what could not be judged, by reason
        self._passed: dict[str, tuple[Tensor, float]] = {}

    def margin(self, results: Results, *, bias: bool = False, run: Pass | None = None) -> float:
        """The worst margin among `results`, which `run` gave. Raises a Fault for the first that is wrong."""
        return max(
            (self._margin(name, value, bias) for name, value in detached(results).items()), default=0.0
        )

    def _margin(self, name: str, actual: Any, bias: bool) -> float:
        usual = self.oracle.usual[name]
        contract.require_same_kind(name, actual, usual)
        if not isinstance(actual, Tensor):
            return self._python_value(name, actual, usual)
        if name not in self._passed or not same_bits(actual, self._passed[name][0]):
            margin = Verdict(self.oracle, name, self.rule, self._typical).margin(actual, bias=bias)
            self._passed[name] = actual.clone(), margin
        return self._passed[name][1]

    def _python_value(self, name: str, actual: Any, usual: Any) -> float:
        exact = self.oracle.exact[name]
        if isinstance(usual, float) and math.isfinite(usual) and math.isfinite(exact):
            dtypes = [t.dtype for t in self.oracle.arguments.tensors.values() if is_real(t)] or [
                torch.float32
            ]
            rounding = max(one_rounding(Size(0, max(abs(exact), 1)), dtype).peak for dtype in dtypes)
            margin = abs(actual - exact) / max(abs(usual - exact), rounding) / self.rule.limit
        elif isinstance(usual, float) and not math.isfinite(usual):
            margin = math.inf if math.isfinite(actual) else 0.0
        else:
            margin = 0.0 if actual in (usual, exact) else math.inf
        if not margin <= 1:
            raise Fault("value", f"{name} is {actual!r}, where the reference gives {usual!r}", math.inf)
        return margin

    @cached_property
    def _other_results(self) -> list[Results]:
        return [oracle.usual for oracle in self._redraws()]

    def _typical(self, name: str) -> Size | None:
        values = [results[name] for results in self._other_results if name in results]
        sizes = [size_of(value) for value in values if is_real(value) and all_finite(value)]
        if not sizes:
            return None
        return Size(
            sum(size.rms for size in sizes) / len(sizes), sum(size.peak for size in sizes) / len(sizes)
        )


def own_nan(oracle: Oracle, names: Iterable[str]) -> bool:
    """Whether the reference makes a NaN, in its own dtype or the oracle's, from inputs that hold none."""
    if any(_has_nan(tensor) for tensor in oracle.arguments.tensors.values()):
        return False
    return any(_has_nan(oracle.usual[name]) or _has_nan(oracle.exact[name]) for name in names)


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
            doubtful = {
                name: value
                for name, value in detached(results).items()
                if not (self._is_near(name, value) or (tf32 and self._is_within_tf32(name, value)))
            }
            if doubtful and not own_nan(oracle, doubtful):
                Judge(oracle, self._rule).margin(doubtful)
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
        if same_bits(actual, usual):
            return True
        if not is_real(actual) or self._rule.compare or self._rule.has_tolerances:
            return False
        floor = one_rounding(size_of(usual), usual.dtype)
        return math.isfinite(floor.peak) and size_of(actual, usual).over(floor) <= CLOSE * self._rule.limit
