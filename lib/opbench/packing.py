"""The packed weights that `ops.quant_matmul` takes, and the 8-bit operands of `ops.scaled_mm`."""

from opbench.ops.quantised.formats import PackedWeight, dequantise, pack, sort_act_order, unpack
from opbench.ops.quantised.rounding import quantise, quantise_8bit

__all__ = ["PackedWeight", "dequantise", "pack", "quantise", "quantise_8bit", "sort_act_order", "unpack"]
