"""Rounding noise, injected into every operation of the reference.

`Jitter` asks how far float32 arithmetic could move a result: the floor for ill-conditioned inputs.
`Rerounding` asks whether rounding could tip a result over a step: an argmax, a quantisation level.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opbench._compat.dispatcher import DispatchMode, schema_of
from opbench._compat.validation import decompositions
from opbench.targets.arguments import is_real
from opbench.tensors import map_tensors, tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move or select values, and round nothing.
_EXACT = _names(
    """_to_copy copy clone cat stack index index_select index_put _index_put_impl gather scatter embedding
    masked_fill masked_select flip roll repeat tril triu constant_pad_nd _unsafe_view unsafe_split fill zero
    where full full_like zeros zeros_like ones ones_like new_zeros new_ones new_full scalar_tensor arange
    empty empty_like empty_strided new_empty max min amax amin aminmax maximum minimum clamp clamp_min
    clamp_max sort topk relu threshold_backward abs neg sign sgn round floor ceil trunc
    max_pool2d_with_indices slice_backward select_backward convert_element_type"""
)
# Fused operations hide sums and cancellations, so they are taken apart.
_FUSED = _names(
    """_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward native_group_norm native_group_norm_backward"""
)
_PRODUCTS = _names("mm bmm mv dot addmm baddbmm addmv")
_SUMS = _PRODUCTS | _names("sum mean cumsum convolution index_add scatter_add")
# Besides these, any comparison or cast that gives integers is a step.
_STEPS = _names("round floor ceil trunc sign sgn threshold_backward hardtanh_backward leaky_relu_backward")
_STEPS |= _names("remainder fmod floor_divide frac")

ROUNDING_RMS = 0.43  # of one rounding, in units of |value| * unit_roundoff
_BACKWARD_WEIGHT = 0.4  # a backward held wholly in half precision may be 4 times worse, not 10
_OPERAND_WEIGHT = 0.6  # likewise, for operands rounded to half precision
_SEQUENTIAL_RMS = 0.3  # of a sequential sum, in units of unit_roundoff * (sqrt(n) * |sum| + sum of |terms|)


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def _name(func: Any) -> str:
    return func.overloadpacket.__name__.rstrip("_")


def _rounds(func: Any) -> bool:
    return not func.is_view and torch.Tag.inplace_view not in func.tags and _name(func) not in _EXACT


def _narrows_a_double(func: Any, args: Any, kwargs: Any) -> bool:
    target = kwargs.get("dtype") if _name(func) == "_to_copy" else None
    return bool(
        target and target.is_floating_point and target.itemsize < 4 and args[0].dtype == torch.float64
    )


def _sum_length(name: str, args: Any, result: Tensor) -> float:
    operands = tensors_in(args)
    if name in _PRODUCTS:
        return operands[-2].shape[-1]
    if name == "convolution":
        return math.prod(operands[1].shape[1:])
    if name == "cumsum":
        return result.shape[args[1]] if result.ndim else 1
    return max((operand.numel() for operand in operands), default=1) / result.numel()


def _summation_error(func: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor | None:
    """RMS error, in unit roundoffs, of adding this operation's terms one by one. None if it adds none."""
    name = _name(func)
    length = _sum_length(name, args, result)
    if length <= 1 and name not in _SUMS:
        return None
    error = result.abs() * math.sqrt(length)
    if name in _SUMS and not schema_of(func).is_mutable:
        error += func(*map_tensors(lambda t: t.abs() if is_real(t) else t, args), **kwargs).abs()
    return error * _SEQUENTIAL_RMS


def _finite(noise: Tensor) -> Tensor:
    return noise.nan_to_num_(0.0, 0.0, 0.0)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.data_ptr() == b.data_ptr()


def _hash(values: Tensor, salt: int) -> Tensor:
    """A number of magnitude 0.5 to 1 and either sign that depends on the value alone."""
    bits = (values.float().view(torch.int32).long() + salt * 0x9E3779B1) * 0x2545F4914F6CDD1D
    bits = ((bits ^ (bits >> 29)) * 0x5851F42D4C957F2D) >> 40
    fraction = (bits + 0.5) / 2.0**24
    return fraction + 0.5 * fraction.sign()


class Jitter(DispatchMode):
    """Adds independent noise, as large as a rounding of relative size `unit`, to each arithmetic result.

    `shrink` scales all noise down, so that the result moves linearly and crosses no step.
    `half_operands` adds the noise of rounding the factors of sums of products to `storage`.
    """

    def __init__(
        self, seed: int, unit: float, shrink: float, storage: torch.dtype | None, half_operands: bool = False
    ) -> None:
        super().__init__()
        self.operands_overflow = False
        self._half_operands = half_operands
        self._last_product: tuple[str, Tensor] | None = None
        self.unit, self.shrink, self.storage = unit, shrink, storage
        self.saw_steps = False
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self._in_backward = False

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Also add the noise of storing operands in the inputs' dtype, as a sound backward kernel may."""
        self._in_backward = self.storage is not None
        try:
            yield
        finally:
            self._in_backward = False

    def perturbed(self, tensor: Tensor) -> Tensor:
        return tensor + self._noise(tensor.abs() * ROUNDING_RMS) if is_real(tensor) else tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _name(func) in _FUSED and (decomposed := decompositions.get(func)):
            with self:
                return map_tensors(Tensor.contiguous, decomposed(*args, **kwargs))
        rounds = _rounds(func)
        if rounds and self._in_backward and not schema_of(func).is_mutable:
            args = map_tensors(self._as_stored, args)
        elif self._half_operands and not schema_of(func).is_mutable:
            args = self._with_half_operands(_name(func), args)
        if _narrows_a_double(func, args, kwargs):
            # Through float32, where shrunken noise breaks no tie. torch 2.16 would round in one step.
            args = (args[0].float(), *args[1:])
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if not self.saw_steps and any(map(is_real, tensors_in(args))):
            narrowed = _name(func) == "_to_copy" and outputs[0].element_size() < 4
            self.saw_steps = _name(func) in _STEPS or narrowed or not all(map(is_real, outputs))
        for output in outputs if rounds else ():
            if is_real(output) and output.numel() and output.layout == torch.strided:
                size = _summation_error(func, args, kwargs, output)
                output.add_(self._noise(output.abs() * ROUNDING_RMS if size is None else size))
        if self._half_operands and _name(func) in _PRODUCTS | {"mul"}:
            self._last_product = _name(func), outputs[0]
        return result

    def _with_half_operands(self, name: str, args: Any) -> Any:
        """A tensor core takes its operands in half precision. What that holds exactly gets no noise."""
        if name in _PRODUCTS or name == "convolution":
            first = 1 if name.startswith(("add", "badd")) else 0  # the addend goes into the accumulator
            factors = args[first : first + 2]
            for factor in filter(is_real, factors):
                self.operands_overflow |= bool((factor.to(self.storage).isinf() & factor.isfinite()).any())
            return (*args[:first], *map(self._as_operand, factors), *args[first + 2 :])
        if self._last_product is None:
            return args
        # A kernel may scale an operand where the reference scales the product, or sum rounded products.
        kind, product = self._last_product
        if name not in (("sum", "mean") if kind == "mul" else ("mul", "div")):
            return args
        return map_tensors(lambda t: self._as_operand(t) if _shares_memory(t, product) else t, args)

    def _as_operand(self, tensor: Tensor) -> Tensor:
        """Equal values move together, so their errors add up in a sum, as those of rounding do."""
        if not is_real(tensor) or tensor.layout != torch.strided or self.storage is None:
            return tensor
        lost, magnitude = (tensor - tensor.to(self.storage)).abs(), tensor.abs()
        size = lost.maximum(magnitude * unit_roundoff(self.storage) * ROUNDING_RMS)
        size = size.where(lost > magnitude * unit_roundoff(torch.float32), 0.0)
        return tensor + _finite(size * _hash(tensor, self._seed)) * (_OPERAND_WEIGHT * self.shrink)

    def _as_stored(self, tensor: Tensor) -> Tensor:
        if not is_real(tensor) or tensor.layout != torch.strided:
            return tensor
        lost = tensor - tensor.to(self.storage)
        return tensor + _finite(lost * self._uniform(tensor)) * (_BACKWARD_WEIGHT * self.shrink)

    def _noise(self, size: Tensor) -> Tensor:
        # Without float64, noise under two roundings of the dtype at hand would itself be rounded away.
        unit = self.unit if size.dtype == torch.float64 else 2 * unit_roundoff(size.dtype)
        return _finite(size * self._uniform(size)).mul_(unit * self.shrink)

    def _uniform(self, like: Tensor) -> Tensor:
        """Uniform noise with mean 0 and RMS 1."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._seed)
        blank = torch.empty(like.shape, dtype=torch.float32, device=like.device)
        return blank.uniform_(-(3**0.5), 3**0.5, generator=self._generators[like.device])


class Rerounding(DispatchMode):
    """Rounds every inexact result to `dtype`, several roundings off, upwards or downwards.

    Results that `dtype` holds exactly stay, and equal values move together, so exact ties remain ties.
    """

    def __init__(self, seed: int, sign: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._reach = sign * unit_roundoff(dtype) * (16 if dtype.itemsize >= 4 else 2)
        self._salt = seed << 20

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        for output in tensors_in(result) if _rounds(func) else ():
            if output.dtype == torch.float64 and output.numel() and output.layout == torch.strided:
                size = output.abs()
                if (summed := _summation_error(func, args, kwargs, output)) is not None:
                    size += summed * (unit_roundoff(torch.float32) / unit_roundoff(self.dtype))
                self._salt += 1
                moved = (output + _finite(size * _hash(output, self._salt)) * self._reach).to(self.dtype)
                exact = output.to(self.dtype) == output
                if _name(func) == "div" and not kwargs.get("rounding_mode"):
                    # Kernels multiply by the reciprocal, which can be inexact where the quotient is not.
                    divisor = torch.as_tensor(args[1], dtype=torch.float64, device=output.device)
                    exact &= (output * divisor * divisor.reciprocal().float()).float() == output
                output.copy_(torch.where(exact, output, moved))
        return result


class NarrowestArithmetic(DispatchMode):
    """Finds the narrowest dtype to which the reference rounds a value that it goes on to use."""

    def __init__(self) -> None:
        super().__init__()
        self.dtype = torch.float32
        self._rounded: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for operand in tensors_in(args):
            if any(operand is rounded for rounded in self._rounded):
                self.dtype = operand.dtype
        if _rounds(func) or _name(func) == "_to_copy":
            self._rounded += [out for out in tensors_in(result) if is_real(out) and out.element_size() == 2]
        return result
