# Every op, probe, dtype and backend, forward and backward. Keys: docs/params.md.
# Widths are those of real models; rows, seq, tokens and m count tokens.
ops: all    # one that has no shapes below runs at its input factory's defaults
notebooks: [dispatch, quantisation, history]
probes: full
directions: [forward, forward+backward]
budget: 0.5
compile_shapes: 4
timeout: 5min

# So that two cores finish within half an hour.
on_cpu: {probes: quick, dtypes: [float32, bfloat16], budget: 0.2, compile_shapes: 1, leave_out: liger}

# The counts of the GPU kernels, at each op's largest shape under `shapes`.
profile: {arch: sm_90, backends: [triton, cuda_inline], dtypes: bfloat16}

shapes:
  rmsnorm: {rows: &tokens [1, 256, 2k], cols: [1280, 2048]}    # Qwen2.5-VL: vision, 3B
  add_rmsnorm: {rows: *tokens, cols: 2048}
  layernorm: {rows: *tokens, cols: 1280}
  silu_and_mul: {rows: *tokens, cols: [3420, 11008]}
  rope:
    - {batch: 1, seq: *tokens, heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: 1, seq: *tokens, heads: 16, kv_heads: 2, head_dim: 128}
  m_rope: {batch: 1, seq: *tokens, heads: 16, kv_heads: 2, head_dim: 128}
  rot_pos_emb: &grids {images: [1, 8], frames: 1, height: 16, width: 16}    # 448 pixels square
  get_window_index: *grids
  get_rope_index: &prompts {batch: [1, 8], text: 512, images: 2, frames: 8, height: 16, width: 16}
  get_rope_index_spatial: *prompts
  permute: {tokens: [1, 256], cols: 2048, topk: 8, experts: 128}    # Qwen3-30B-A3B
  unpermute: {tokens: [1, 256], cols: 2048, topk: 8}
  cross_entropy: {rows: [1, 64], classes: 151936}
  sdpa: {batch: 1, seq: 256, kv_seq: 256, heads: 16, kv_heads: 2, head_dim: 128}
  fused_matmul: {m: [1, 32], n: 3420, k: 1280}
  conv2d: &layer {batch: 1, channels: 256, filters: 256, height: 14, width: 14}    # ResNet-50
  conv2d_input_grad: *layer
  conv2d_filter_grad: *layer
  fused_conv2d: *layer
  graph_conv2d: *layer
  scaled_fp8_quant: {rows: [1, 2k], cols: 2048}
  scaled_mm: &qkv {m: [1, 32], n: 2560, k: 2048}    # Qwen2.5-VL-3B: q, k and v together
  quant_matmul: *qkv

gpu_shapes:
  rmsnorm:
    - {rows: &more [32, 8k, 32k], cols: [1280, 2048]}
    - {rows: &all [1, 32, 256, 2k, 8k, 32k], cols: [576, 3584]}    # SmolLM2-135M, Qwen2.5-VL-7B
  add_rmsnorm:
    - {rows: *more, cols: 2048}
    - {rows: *all, cols: [1280, 3584]}
  layernorm:
    - {rows: *more, cols: 1280}
    - {rows: *all, cols: 4096}
  silu_and_mul:
    - {rows: *more, cols: [3420, 11008]}
    - {rows: *all, cols: [1536, 18944]}
  rope:
    - {batch: 1, seq: *more, heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: 1, seq: *more, heads: 16, kv_heads: 2, head_dim: 128}
    - {batch: 1, seq: *all, heads: 9, kv_heads: 3, head_dim: 64}
    - {batch: 1, seq: *all, heads: 28, kv_heads: 4, head_dim: 128}
  m_rope:
    - {batch: 1, seq: *more, heads: 16, kv_heads: 2, head_dim: 128}
    - {batch: 1, seq: *all, heads: 28, kv_heads: 4, head_dim: 128}
  rot_pos_emb: &videos {images: [1, 8], frames: [1, 64], height: 26, width: 46}    # 720p
  get_window_index: *videos
  get_rope_index: &long_prompts {batch: [1, 8], text: 4k, images: 4, frames: 16, height: 26, width: 46}
  get_rope_index_spatial: *long_prompts
  permute: {tokens: [2k, 8k, 32k], cols: 2048, topk: 8, experts: 128}
  unpermute: {tokens: [2k, 8k, 32k], cols: 2048, topk: 8}
  cross_entropy: {rows: [256, 2k, 4k], classes: [151936, 152064]}
  sdpa:
    - {batch: 1, seq: 2k, kv_seq: 2k, heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: [1, 8], seq: 2k, kv_seq: 2k, heads: 16, kv_heads: 2, head_dim: 128}
    - {batch: 1, seq: 4k, kv_seq: 4k, heads: 28, kv_heads: 4, head_dim: 128}
  fused_matmul:
    - {m: *all, n: 11008, k: 2048}
    - {m: *all, n: 2048, k: 11008}
    - {m: *all, n: 18944, k: 3584}
  conv2d: &layers
    - {batch: 64, channels: 3, filters: 64, height: 224, width: 224, kernel: 7, stride: 2, padding: 3}
    - {batch: 64, channels: 64, filters: 64, height: 56, width: 56}
    - {batch: 64, channels: 128, filters: 128, height: 56, width: 56, stride: 2}
    - {batch: 64, channels: 256, filters: 1024, height: 14, width: 14, kernel: 1, padding: 0}
    - {batch: 64, channels: 512, filters: 512, height: 7, width: 7}
  conv2d_input_grad: *layers
  conv2d_filter_grad: *layers
  fused_conv2d: *layers
  graph_conv2d: *layers
  scaled_fp8_quant: {rows: *all, cols: [3584, 11008]}
  scaled_mm: &projections    # gate and up together, then down: Qwen2.5-VL-3B and 7B
    - {m: &batches [1, 32, 256, 2k, 8k], n: 22016, k: 2048}
    - {m: *batches, n: 2048, k: 11008}
    - {m: *batches, n: 37888, k: 3584}
    - {m: *batches, n: 3584, k: 18944}
  quant_matmul: *projections

# Float64 copies of the largest shapes are slow to check, and timing checks its own outputs.
check_shapes:
  rmsnorm: {rows: [1, 32], cols: [576, 1280, 2048, 3584]}
  add_rmsnorm: {rows: [1, 32], cols: [2048, 3584]}
  layernorm: {rows: [1, 32], cols: 1280}
  silu_and_mul: {rows: [1, 32], cols: [1536, 3420, 11008, 18944]}
  rope:
    - {batch: 1, seq: [1, 32], heads: 9, kv_heads: 3, head_dim: 64}
    - {batch: 1, seq: [1, 32], heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: 1, seq: [1, 32], heads: 16, kv_heads: 2, head_dim: 128}
    - {batch: 1, seq: [1, 32], heads: 28, kv_heads: 4, head_dim: 128}
  m_rope: {batch: 1, seq: [1, 32], heads: 16, kv_heads: 2, head_dim: 128}
  rot_pos_emb: &image {images: 1, frames: 1, height: 16, width: 16}
  get_window_index: *image
  get_rope_index: &prompt {batch: 2, text: 512, images: 2, frames: 2, height: 16, width: 16}
  get_rope_index_spatial: *prompt
  permute: {tokens: 8, cols: 2048, topk: 8, experts: 128}
  unpermute: {tokens: 8, cols: 2048, topk: 8}
  cross_entropy: {rows: 4, classes: 151936}
  sdpa: {batch: 1, seq: 32, kv_seq: 32, heads: 16, kv_heads: 2, head_dim: [80, 128]}
  fused_matmul: {m: 32, n: 64, k: 1280}
  conv2d: &small    # the stem, and a grouped and dilated layer
    - {batch: 1, channels: 3, filters: 64, height: 32, width: 32, kernel: 7, stride: 2, padding: 3}
    - {channels: 32, filters: 32, height: 14, width: 14, padding: 2, dilation: 2, groups: 8}
  conv2d_input_grad: *small
  conv2d_filter_grad: *small
  fused_conv2d: *small
  graph_conv2d: *small
  scaled_fp8_quant: {rows: 32, cols: [2048, 11008]}
  scaled_mm: &kv_projection {m: 32, n: 256, k: 2048}
  quant_matmul: *kv_projection

# Each variant is compiled, checked and timed apart. `opbench check` takes them all.
variants:
  sdpa: {mask: [causal, boolean]}
  scaled_mm: {operands: [fp8, int8], scaling: per_channel}
  quant_matmul: {scheme: [gptq, awq, w8a16, w4a8]}
  fused_matmul: {activation: gelu}
  conv2d: &nchw {channels_last: false}
  conv2d_input_grad: *nchw
  conv2d_filter_grad: *nchw
  fused_conv2d: *nchw
  graph_conv2d: *nchw

# For `opbench run --engine slurm`; add your partition.
slurm: {cpus: 4, memory: 32G, time: 2h}
