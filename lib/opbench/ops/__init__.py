"""The built-in ops. Each family's folder holds the reference and its Triton, CUDA and C++ kernels."""

from opbench.ops.activations.silu_and_mul_op import silu_and_mul
from opbench.ops.norms.add_rmsnorm_op import add_rmsnorm
from opbench.ops.norms.rmsnorm_op import rmsnorm
from opbench.ops.positions.rope_op import rope
from opbench.ops.quantised.quant_matmul_op import quant_matmul
from opbench.ops.quantised.scaled_fp8_quant_op import scaled_fp8_quant
from opbench.ops.quantised.scaled_mm_op import scaled_mm

__all__ = ["add_rmsnorm", "quant_matmul", "rmsnorm", "rope", "scaled_fp8_quant", "scaled_mm", "silu_and_mul"]
