"""The built-in ops. Each family's folder holds the reference and its Triton, CUDA and C++ kernels."""

from opbench.dispatch import registry as _registry

with _registry.built_in():
    from opbench.ops.activations.silu_and_mul_op import silu_and_mul
    from opbench.ops.attention.sdpa_op import sdpa
    from opbench.ops.convolution.conv2d_op import conv2d
    from opbench.ops.convolution.fused_conv2d_op import fused_conv2d
    from opbench.ops.convolution.gradient_ops import conv2d_filter_grad, conv2d_input_grad
    from opbench.ops.convolution.graph_conv2d_op import graph_conv2d
    from opbench.ops.experts.permute_op import permute
    from opbench.ops.experts.unpermute_op import unpermute
    from opbench.ops.indices.rope_index_op import get_rope_index
    from opbench.ops.indices.window_index_op import get_window_index
    from opbench.ops.loss.cross_entropy_op import cross_entropy
    from opbench.ops.matmul.fused_matmul_op import fused_matmul
    from opbench.ops.norms.add_rmsnorm_op import add_rmsnorm
    from opbench.ops.norms.layernorm_op import layernorm
    from opbench.ops.norms.rmsnorm_op import rmsnorm
    from opbench.ops.peers.liger import register_liger
    from opbench.ops.positions.m_rope_op import m_rope
    from opbench.ops.positions.rope_op import rope
    from opbench.ops.positions.rot_pos_emb_op import rot_pos_emb
    from opbench.ops.quantised.quant_matmul_op import quant_matmul
    from opbench.ops.quantised.scaled_fp8_quant_op import scaled_fp8_quant
    from opbench.ops.quantised.scaled_mm_op import scaled_mm
    from opbench.ops.torch_native import register_native

    register_liger(add_rmsnorm, cross_entropy, layernorm, m_rope, rmsnorm, rope, silu_and_mul)
    register_native(add_rmsnorm, cross_entropy, layernorm, rmsnorm, silu_and_mul)
    register_native(fused_matmul, scaled_mm, sdpa)
    register_native(conv2d, conv2d_filter_grad, conv2d_input_grad, fused_conv2d, graph_conv2d)

__all__ = [
    "add_rmsnorm",
    "conv2d",
    "conv2d_filter_grad",
    "conv2d_input_grad",
    "cross_entropy",
    "fused_conv2d",
    "fused_matmul",
    "get_rope_index",
    "get_window_index",
    "graph_conv2d",
    "layernorm",
    "m_rope",
    "permute",
    "quant_matmul",
    "rmsnorm",
    "rope",
    "rot_pos_emb",
    "scaled_fp8_quant",
    "scaled_mm",
    "sdpa",
    "silu_and_mul",
    "unpermute",
]
