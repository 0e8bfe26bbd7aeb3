"""The packed weight formats. A weight is `(k, n)`, the transpose of an `nn.Linear`'s."""

from typing import NamedTuple

import torch
from torch import Tensor

from opbench.ops.common.arguments import widened

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BEYOND_HALF = 0x1FFF  # the bits of float32's mantissa that float16 lacks
PER_WORD = 8  # 4-bit codes in an int32
CODES = {"gptq": (0, 15), "awq": (0, 15), "w8a16": (-128, 127), "w4a8": (-8, 7)}  # lowest and highest
SCHEMES = tuple(CODES)
WITH_ZEROS = ("gptq", "awq")


class PackedWeight(NamedTuple):
    """A packed weight's parts, in the order of the op's arguments: `quant_matmul(x, *packed)`."""

    qweight: Tensor
    scales: Tensor
    qzeros: Tensor | None = None
    group_scales: Tensor | None = None
    scheme: str = "gptq"

    @property
    def shape(self) -> tuple[int, int]:
        """`(k, n)` of the weight that it stands for."""
        rows, cols = self.qweight.shape
        if self.scheme == "w8a16":
            return rows, cols
        return (rows, cols * PER_WORD) if self.scheme == "awq" else (rows * PER_WORD, cols)

    @property
    def groups(self) -> int:
        return (self.scales if self.group_scales is None else self.group_scales).shape[0]

    @property
    def group_size(self) -> int:
        return self.shape[0] // self.groups

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self if isinstance(part, Tensor)]


def pack(
    scheme: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_scales: Tensor | None = None,
) -> PackedWeight:
    """Pack integer `codes`, `(k, n)`, and for gptq and awq the true zero points, `(groups, n)`."""
    require_scheme(scheme)
    _require_codes("codes", codes, scheme)
    if scheme == "w8a16":
        qweight = codes.to(torch.int8, copy=True)
    else:
        qweight = to_words(codes, dim=1 if scheme == "awq" else 0, interleaved=scheme == "awq")
    if zeros is not None and scheme in WITH_ZEROS:
        _require_codes("zeros", zeros, scheme)
        zeros = to_words(zeros - 1, dim=1) if scheme == "gptq" else to_words(zeros, dim=1, interleaved=True)
    packed = PackedWeight(qweight, scales, zeros, group_scales, scheme)
    require_layout(packed)
    return packed


def unpack(packed: PackedWeight) -> tuple[Tensor, Tensor | None]:
    """The codes and zero points that `pack` took, as int32."""
    require_layout(packed)
    qweight, _, qzeros, _, scheme = packed
    if scheme == "w8a16":
        return qweight.int(), None
    if scheme == "w4a8":
        return (from_words(qweight, dim=0) ^ 8) - 8, None  # two's complement
    assert qzeros is not None
    if scheme == "awq":
        return from_words(qweight, dim=1, interleaved=True), from_words(qzeros, dim=1, interleaved=True)
    return from_words(qweight, dim=0), (from_words(qzeros, dim=1) + 1) & 15  # GPTQ stores one less


def dequantise(packed: PackedWeight) -> Tensor:
    """The `(k, n)` weight that `packed` stands for, in float32, or float64 if its scales are."""
    codes, zeros = unpack(packed)
    k, n = packed.shape
    grouped = codes.reshape(packed.groups, packed.group_size, n)
    if zeros is not None:
        grouped = grouped - zeros[:, None]
    if packed.group_scales is not None:  # the tensor cores take this product, so it is itself fp8
        grouped = to_fp8(grouped * packed.group_scales.float()[:, None]).float()
    return (grouped * widened(packed.scales)[:, None]).reshape(k, n)


def sort_act_order(packed: PackedWeight, g_idx: Tensor) -> tuple[PackedWeight, Tensor]:
    """For GPTQ's `desc_act`: the weight with each group's rows together, and the order for `x`'s columns."""
    codes, zeros = unpack(packed)
    if g_idx.shape != codes.shape[:1]:
        raise ValueError(f"g_idx {tuple(g_idx.shape)} must name a group for each of {len(codes)} rows")
    groups, order = g_idx.sort(stable=True)
    if not (groups == torch.arange(len(codes), device=g_idx.device) // packed.group_size).all():
        raise ValueError(f"g_idx must put {packed.group_size} rows in each of {packed.groups} groups")
    return pack(packed.scheme, codes[order], packed.scales, zeros, packed.group_scales), order


def to_fp8(values: Tensor) -> Tensor:
    """Convert to fp8, rounding to nearest even and saturating."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def rounded_to_odd(values: Tensor) -> Tensor:
    """Float32 `values` cut to float16's precision, with the last bit set if any was lost.

    On sm_89 Triton casts float32 to fp8 through float16, which turns a value just past a tie into the tie.
    These pass through float16 unchanged, and round to the same fp8 as `values`.
    """
    bits = values.view(torch.int32)
    return ((bits | ((bits & BEYOND_HALF) + BEYOND_HALF)) & ~BEYOND_HALF).view(torch.float32)


def to_words(codes: Tensor, dim: int, interleaved: bool = False) -> Tensor:
    """The low four bits of eight neighbours along `dim`, in one int32."""
    if codes.shape[dim] % PER_WORD:
        raise ValueError(f"{'kn'[dim]} must be a multiple of {PER_WORD} to be packed, not {codes.shape[dim]}")
    lanes = (codes.int() & 15).unflatten(dim, (codes.shape[dim] // PER_WORD, PER_WORD))
    return (lanes << _shifts(codes.device, dim, interleaved)).sum(dim + 1, dtype=torch.int32).contiguous()


def from_words(words: Tensor, dim: int, interleaved: bool = False) -> Tensor:
    return ((words.unsqueeze(dim + 1) >> _shifts(words.device, dim, interleaved)) & 15).flatten(dim, dim + 1)


def _shifts(device: torch.device, dim: int, interleaved: bool) -> Tensor:
    """The lowest bit of each of a word's codes. Interleaved, the even ones fill its low half."""
    lane = torch.arange(PER_WORD, dtype=torch.int32, device=device)
    shifts = 4 * (lane // 2) + 16 * (lane % 2) if interleaved else 4 * lane
    return shifts[:, None] if dim == 0 else shifts


def require_scheme(scheme: str) -> None:
    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}. Known: {', '.join(SCHEMES)}")


def require_layout(packed: PackedWeight) -> None:
    """Raises ValueError unless the parts have the dtypes and shapes of their scheme."""
    qweight, scales, qzeros, group_scales, scheme = packed
    require_scheme(scheme)
    for name, part, needed in (
        ("zero points", qzeros, scheme in WITH_ZEROS),
        ("group_scales", group_scales, scheme == "w4a8"),
    ):
        if (part is not None) != needed:
            raise ValueError(f"{scheme} {'needs' if needed else 'takes no'} {name}")
    _require_matrix("qweight", qweight, torch.int8 if scheme == "w8a16" else torch.int32)
    _require_matrix("scales", scales, None)
    if group_scales is not None:
        _require_matrix("group_scales", group_scales, FP8)
    (k, n), groups = packed.shape, packed.groups
    if groups == 0 or k % groups:
        raise ValueError(f"the {k} rows of this {scheme} weight do not divide into {groups} groups")
    _require_shape("scales", scales, (groups if group_scales is None else 1, n), packed)
    if group_scales is not None:
        _require_shape("group_scales", group_scales, (groups, n), packed)
    if qzeros is not None:
        _require_matrix("qzeros", qzeros, torch.int32)
        if n % PER_WORD:
            raise ValueError(f"n must be a multiple of {PER_WORD} for {scheme}, not {n}")
        _require_shape("qzeros", qzeros, (groups, n // PER_WORD), packed)


def _require_matrix(name: str, part: Tensor, dtype: torch.dtype | None) -> None:
    """Raise unless `part` is a matrix of `dtype`, or for None of floats with 16 bits or more."""
    if not isinstance(part, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(part).__name__}")
    fits = part.dtype == dtype if dtype else part.is_floating_point() and part.dtype.itemsize > 1
    if part.ndim != 2 or not fits:
        raise ValueError(
            f"{name} must be a matrix of {dtype or 'floats'}, not {tuple(part.shape)} of {part.dtype}"
        )


def _require_shape(name: str, part: Tensor, shape: tuple[int, int], packed: PackedWeight) -> None:
    if part.shape != shape:
        raise ValueError(
            f"{name} must be {shape}, not {tuple(part.shape)}: as {packed.scheme}, "
            f"qweight {tuple(packed.qweight.shape)} holds a weight of {packed.shape}"
        )


def _require_codes(name: str, codes: Tensor, scheme: str) -> None:
    low, high = CODES[scheme]
    if codes.ndim != 2 or codes.is_floating_point():
        raise ValueError(f"{name} must be a matrix of integers, not {tuple(codes.shape)} of {codes.dtype}")
    if codes.numel() and not codes.is_meta and not low <= int(codes.min()) <= int(codes.max()) <= high:
        raise ValueError(
            f"{name} of {scheme} must lie in {low} to {high}, not {int(codes.min())} to {int(codes.max())}"
        )
