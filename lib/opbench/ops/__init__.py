"""The built-in ops. Each family's folder holds the reference and its Triton, CUDA and C++ kernels."""

from opbench.ops.activations.silu_and_mul_op import silu_and_mul
from opbench.ops.norms.add_rmsnorm_op import add_rmsnorm
from opbench.ops.norms.rmsnorm_op import rmsnorm
from opbench.ops.positions.rope_op import rope

__all__ = ["add_rmsnorm", "rmsnorm", "rope", "silu_and_mul"]
