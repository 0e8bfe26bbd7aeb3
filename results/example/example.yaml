ops: rmsnorm
backends: [pytorch, torch_native, torch_compile, cpp, cuda_inline]
dtypes: [float32, bfloat16]
variants: {rmsnorm: {float32_weight: false}}
budget: 0.3
shapes: {rmsnorm: {rows: [1, 256, 4k], cols: 2048}}
check_shapes: {rmsnorm: []}
