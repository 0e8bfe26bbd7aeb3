# Every probe, dtype and backend, forward and backward. Keys: docs/params.md.
# Widths are those of real models; rows and seq count tokens.
ops: [rmsnorm, add_rmsnorm, silu_and_mul, rope, scaled_fp8_quant, scaled_mm, quant_matmul]
notebooks: [dispatch, history]
probes: full
directions: [forward, forward+backward]
budget: 0.5
compile_shapes: 4
timeout: 5min

shapes:
  rmsnorm:
    - {rows: &tokens [1, 32, 256, 2k], cols: [1280, 2048]}    # Qwen2.5-VL: vision, 3B
  add_rmsnorm:
    - {rows: *tokens, cols: 2048}
  silu_and_mul:
    - {rows: *tokens, cols: [3420, 11008]}
  rope:
    - {batch: 1, seq: *tokens, heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: 1, seq: *tokens, heads: 16, kv_heads: 2, head_dim: 128}
  scaled_fp8_quant:
    - {rows: [1, 2k], cols: 2048}
  scaled_mm:
    - {m: [1, 32], n: 2560, k: 2048}    # Qwen2.5-VL-3B: q, k and v together
  quant_matmul:
    - {m: [1, 32], n: 2560, k: 2048}

gpu_shapes:
  rmsnorm:
    - {rows: &long [8k, 32k], cols: [1280, 2048]}
    - {rows: &all [1, 32, 256, 2k, 8k, 32k], cols: [576, 3584]}    # SmolLM2-135M, Qwen2.5-VL-7B
  add_rmsnorm:
    - {rows: *long, cols: 2048}
    - {rows: *all, cols: [1280, 3584]}
  silu_and_mul:
    - {rows: *long, cols: [3420, 11008]}
    - {rows: *all, cols: [1536, 18944]}
  rope:
    - {batch: 1, seq: *long, heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: 1, seq: *long, heads: 16, kv_heads: 2, head_dim: 128}
    - {batch: 1, seq: *all, heads: 9, kv_heads: 3, head_dim: 64}
    - {batch: 1, seq: *all, heads: 28, kv_heads: 4, head_dim: 128}
  scaled_fp8_quant:
    - {rows: *all, cols: [3584, 11008]}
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
  silu_and_mul: {rows: [1, 32], cols: [1536, 3420, 11008, 18944]}
  rope:
    - {batch: 1, seq: [1, 32], heads: 9, kv_heads: 3, head_dim: 64}
    - {batch: 1, seq: [1, 32], heads: 16, kv_heads: 16, head_dim: 80}
    - {batch: 1, seq: [1, 32], heads: 16, kv_heads: 2, head_dim: 128}
    - {batch: 1, seq: [1, 32], heads: 28, kv_heads: 4, head_dim: 128}
  scaled_fp8_quant: {rows: 32, cols: [2048, 11008]}
  scaled_mm: &kv_projection {m: 32, n: 256, k: 2048}
  quant_matmul: *kv_projection

# For `opbench run --engine slurm`; add your partition.
slurm: {cpus: 4, memory: 32G, time: 2h}
