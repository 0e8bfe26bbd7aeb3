"""Runs of the reference on one input: as it is, in float64, and with rounding noise."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opbench._compat import MissingFeature
from opbench._compat.validation import version_of
from opbench.errors import describe_error
from opbench.targets.arguments import Arguments, copy_tensors, is_real, same_bits
from opbench.validation import state
from opbench.validation.measures import Size, size_of
from opbench.validation.memory import raise_if_out_of_memory
from opbench.validation.noise import Jitter, NarrowestArithmetic, Rerounding, unit_roundoff
from opbench.validation.passes import Pass, Results, after_the_call, detached
from opbench.validation.promotion import DrawsRandomNumbers, Promotion, in_float64, widen
from opbench.validation.rule import OutsideDomain

MakeUpstream = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

FLOAT64 = "float64"
PROMOTED = "float64, with the reference's float32 steps promoted"
FLOAT32 = "float32: the reference does not run in float64"
ITSELF = "the reference itself"
RANDOM = "the reference itself: it draws random numbers, so other draws are judged by their distribution"

_LINEAR_NOISE = 2.0**-40  # far above float64's rounding, far below any curvature


class Oracle:
    """Holds the reference's results, `usual`, and computes the `exact` ones on first need."""

    def __init__(
        self,
        reference: Callable[..., Any],
        arguments: Arguments,
        wanted: Sequence[str] = (),
        make_upstream: MakeUpstream | None = None,
        *,
        precise: bool = True,
        is_steered: bool = False,
    ) -> None:
        self._is_steered = is_steered
        self.reference, self.arguments, self.precise = reference, arguments, precise
        self.name = ITSELF
        self.saw_steps = False
        self._dtype: torch.dtype | None = None
        self._halves_kept: int | None = None
        self._jitters: dict[tuple[int, bool], Results] = {}
        self._operands_overflow = False
        self._rerounded: dict[int, Results] = {}
        self._run_forward()
        self.wanted: Sequence[str] = ()
        self.upstream: Mapping[str, Tensor] = {}
        self.no_gradients = "no input takes a gradient"
        if wanted and make_upstream:
            self._run_backward(wanted, make_upstream)

    def _run_forward(self) -> None:
        given = self.arguments.copy()
        versions = {name: version_of(tensor) for name, tensor in given.tensors.items()}
        try:
            with state.Guard() as guard:
                self.first = Pass(guard.watching(self.reference), given)
        except Exception as error:
            raise_if_out_of_memory(error, "the reference")
            raise OutsideDomain(f"the reference raises {describe_error(error)}") from error
        self.changes_state = guard.changed
        self.mutated = [
            name
            for name, tensor in given.tensors.items()
            if version_of(tensor) != versions[name] or not same_bits(tensor, self.arguments.tensors[name])
        ]
        self.mutated += [name for name in self.first.arguments.reassigned() if name not in self.mutated]
        self.outputs = self.first.returned | after_the_call(self.first.arguments, self.mutated)
        self.usual = detached(self.outputs)

    def _run_backward(self, wanted: Sequence[str], make_upstream: MakeUpstream) -> None:
        try:
            with state.Guard():
                run = Pass(self.reference, self.arguments.copy(), wanted, self.mutated)
                upstream = make_upstream(run.differentiable())
                if not upstream:
                    self.no_gradients = "the reference has no gradient"
                    return
                self.usual |= run.backward(copy_tensors(upstream))
        except Exception as error:
            raise_if_out_of_memory(error, "the reference's backward")
            self.no_gradients = f"the reference's backward raises {describe_error(error)}"
        else:
            self.wanted, self.upstream, self.no_gradients = wanted, upstream, ""

    @cached_property
    def exact(self) -> Results:
        """The best results that this reference can give. `name` then says how they were made."""
        if not self._is_steered and self.advances_random_state:
            self.name = RANDOM
            return self.usual
        for dtype in (torch.float64, torch.float32) if self.precise else ():
            if dtype == torch.float32 and self._storage_dtype is None:
                break
            self._dtype, self._halves_kept = dtype, None
            try:
                results, promotion = self._rerun()
            except OutsideDomain:
                raise
            except DrawsRandomNumbers:  # from a generator of its own
                self.name = RANDOM
                break
            except Exception as error:  # whatever else stops it in this dtype, the next may do
                raise_if_out_of_memory(error, "the oracle")
                continue
            if _shapes(results) != _shapes(self.usual):
                continue
            if promotion is None:
                self.name = FLOAT32
                return results
            unrounded = self._before_last_rounding(results, promotion.half_requests)
            self.name = PROMOTED if promotion.intervened or unrounded else FLOAT64
            return unrounded or results
        self._dtype = None
        return self.usual

    @property
    def advances_random_state(self) -> bool:
        return any(map(state.is_random_state, self.changes_state))

    @property
    def has_exact(self) -> bool:
        return "exact" in vars(self)

    def steered(self, reference: Callable[..., Any]) -> "Oracle":
        """The oracle of this reference with its choices made for it, so that it leaves nothing to chance."""
        return Oracle(
            reference,
            self.arguments,
            self.wanted,
            lambda _: self.upstream,
            precise=self.precise,
            is_steered=True,
        )

    def run(self, reference: Callable[..., Any], *, exact: bool = False, gradients: bool = True) -> Results:
        """The results of a steered reference, made as `usual` or `exact` were. Empty if it raises."""
        if exact:
            self.exact  # noqa: B018 - it settles the dtype
        other = copy.copy(self)
        other.reference, other._dtype = reference, self._dtype if exact else None
        if not gradients:
            other.wanted, other.upstream = (), {}
        try:
            return other._rerun()[0]
        except MissingFeature:
            raise
        except Exception as error:  # it may assert what only its own choice gives
            raise_if_out_of_memory(error, "the oracle")
            return {}

    def _before_last_rounding(self, rounded: Results, half_requests: int) -> Results | None:
        """The results before the reference rounds them to a half dtype that it names or is given.

        Tries promoting every request for a half dtype, then only the last. A run counts if its results
        round to `rounded`, so a cast that the later steps depend on stays.
        """
        if not half_requests or not any(_is_half(value) for value in self.usual.values()):
            return None
        for kept in sorted({0, half_requests - 1}):
            self._halves_kept = kept
            try:
                results = self._rerun()[0]
            except Exception as error:  # it may need the half dtype
                raise_if_out_of_memory(error, "the oracle")
                continue
            if _shapes(results) == _shapes(rounded) and all(
                _round_alike(results[name], rounded[name], usual) for name, usual in self.usual.items()
            ):
                return results
        self._halves_kept = None
        return None

    @property
    def in_float64(self) -> bool:
        return self.name in (FLOAT64, PROMOTED)

    @cached_property
    def _storage_dtype(self) -> torch.dtype | None:
        halves = (tensor.dtype for tensor in self.arguments.tensors.values() if _is_half(tensor))
        return next(halves, None)

    def _rerun(self, mode: Any = None) -> tuple[Results, Promotion | None]:
        given = self.arguments.copy()
        if (dtype := self._dtype) is not None:
            given = given.map(lambda tensor: widen(tensor, dtype))
        if isinstance(mode, Jitter):
            given = given.map(mode.perturbed)
        promotion = None

        def call(*args: Any) -> Any:
            nonlocal promotion
            if dtype != torch.float64:
                return self.reference(*args)
            with in_float64(self._halves_kept, may_draw=self._is_steered) as promotion:
                return self.reference(*args)

        with state.Guard(), contextlib.ExitStack() as stack:
            if mode:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # a fused attention would hide its sums
                stack.enter_context(mode)
            run = Pass(call, given, self.wanted, self.mutated)
            results = detached(run.outputs)
            if isinstance(mode, Jitter):
                stack.enter_context(mode.backward())
            if self.upstream:
                results |= run.backward({name: g.clone() for name, g in self.upstream.items()})
        return results, promotion

    def spreads(self, name: str, where: Tensor | None) -> Iterator[Size]:
        """How far rounding noise moves this result, in one run after another."""
        exact = self.exact[name]
        doubles = self.name == FLOAT64 and self.usual[name].dtype == torch.float64
        unit = unit_roundoff(torch.float64 if doubles else torch.float32)
        shrink = _LINEAR_NOISE / unit_roundoff(torch.float32) if self.in_float64 else 1.0
        for run in range(0 if self.name == RANDOM else 5):  # other draws would pass for rounding
            key = run, self._is_wider_than_operands(name)
            if key not in self._jitters:
                self._jitters[key] = self._jitter(*key, shrink)
            if (moved := self._jitters[key].get(name)) is None:
                return
            counted = moved.isfinite() if where is None else moved.isfinite() & where
            yield size_of(moved, exact, counted).times(unit / unit_roundoff(torch.float32) / shrink)

    def _is_wider_than_operands(self, name: str) -> bool:
        return self._storage_dtype is not None and self.usual[name].dtype == torch.float32

    def overflows_as_operand(self, name: str) -> bool:
        """Whether this float32 result comes from a product whose operand overflows half precision."""
        if not self._is_wider_than_operands(name):
            return False
        next(self.spreads(name, None), None)
        return self._operands_overflow

    def _jitter(self, seed: int, half_operands: bool, shrink: float) -> Results:
        def run(shrink: float) -> Results:
            mode = Jitter(seed, unit_roundoff(torch.float32), shrink, self._storage_dtype, half_operands)
            results = self._try(mode)
            self._operands_overflow |= mode.operands_overflow
            self.saw_steps |= mode.saw_steps
            return {
                name: value for name, value in results.items() if isinstance(value, Tensor) and is_real(value)
            }

        moved = run(shrink)
        if self.saw_steps and self.in_float64:
            # Smooth movement follows the size of the noise. A broken tie does not, and is no floor.
            for name, less_moved in run(shrink / 16).items():
                exact = self.exact[name]
                jumped = (less_moved - exact).abs() > (moved[name] - exact).abs() / 2
                moved[name] = torch.where(jumped, exact, moved[name])
        return moved

    def rerounded(self, name: str) -> Iterator[Tensor]:
        """This result as other roundings would give it. Runs come in pairs with opposite noise."""
        for run in range(12 if self.in_float64 else 0):
            if run not in self._rerounded:
                self._rerounded[run] = self._try(
                    Rerounding(run // 2, 1 if run % 2 else -1, self._arithmetic_dtype)
                )
            if name in self._rerounded[run]:
                yield self._rerounded[run][name]

    def ignores_nan(self, name: str) -> Tensor | None:
        """Where this result is the same whatever number stands in place of the inputs' NaN.

        The reference may still give NaN there, as zero times NaN. A kernel may skip what a mask rules out.
        """
        runs = [results.get(name) for results in self._with_stand_ins]
        if not runs or not all(
            isinstance(run, Tensor) and run.shape == self.usual[name].shape for run in runs
        ):
            return None
        return runs[0].isfinite() & (runs[0] == runs[1]) & (runs[0] == runs[2])

    @cached_property
    def _with_stand_ins(self) -> list[Any]:
        names = [name for name in self.arguments.reals() if self.arguments.tensors[name].isnan().any()]

        def run(number: float) -> Results:
            given = self.arguments.map(lambda tensor: tensor.masked_fill(tensor.isnan(), number), names)
            return Oracle(self.reference, given).usual

        try:
            return [run(number) for number in (-1e4, 0.5, 1e4)] if names else []
        except OutsideDomain:
            return []

    @cached_property
    def _arithmetic_dtype(self) -> torch.dtype:
        with state.Guard(), NarrowestArithmetic() as watch:
            Pass(self.reference, self.arguments.copy())
        return watch.dtype

    def _try(self, mode: Any) -> Results:
        try:
            results = self._rerun(mode)[0]
        except MissingFeature:  # without this floor a sound backend could fail
            raise
        except Exception as error:  # noise may break what the reference asserts; the other floors still hold
            raise_if_out_of_memory(error, "the oracle")
            return {}
        return results if _shapes(results) == _shapes(self.exact) else {}


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and is_real(value) and value.element_size() == 2


def _round_alike(a: Any, b: Any, usual: Any) -> bool:
    """Whether two results are the same in the dtype of the reference's own."""
    return same_bits(a.to(usual.dtype), b.to(usual.dtype)) if isinstance(usual, Tensor) else a == b


def _shapes(results: Results) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in results.items()}
