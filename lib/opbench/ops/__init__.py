"""The built-in ops. Each family's folder holds the reference and its Triton, CUDA and C++ kernels."""

from opbench.ops.activations.silu_and_mul_op import silu_and_mul
from opbench.ops.attention.sdpa_op import sdpa
from opbench.ops.convolution.conv2d_op import conv2d
from opbench.ops.convolution.fused_conv2d_op import fused_conv2d
from opbench.ops.convolution.gradient_ops import conv2d_filter_grad, conv2d_input_grad
from opbench.ops.convolution.graph_conv2d_op import graph_conv2d
from opbench.ops.matmul.fused_matmul_op import fused_matmul
from opbench.ops.norms.add_rmsnorm_op import add_rmsnorm
from opbench.ops.norms.rmsnorm_op import rmsnorm
from opbench.ops.positions.rope_op import rope

__all__ = [
    "add_rmsnorm",
    "conv2d",
    "conv2d_filter_grad",
    "conv2d_input_grad",
    "fused_conv2d",
    "fused_matmul",
    "graph_conv2d",
    "rmsnorm",
    "rope",
    "sdpa",
    "silu_and_mul",
]
