// silu(gate) * up: each thread takes N adjacent elements.
#include "opbench/blocks.cuh"

using namespace opbench;

struct Position { int64 row, col; };

template <int N> __device__ __forceinline__ Position position(int64 cols) {
  int64 element = (int64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  int64 row = element < cols ? 0 : element / cols;  // contiguous inputs are one row, and skip the division
  return {row, element - row * cols};
}

template <class T, int N>
__global__ void silu_and_mul_forward(const T* __restrict__ gate, const T* __restrict__ up, T* __restrict__ out,
                                     int64 rows, int64 cols, int64 gate_stride, int64 up_stride, int64 up_offset) {
  auto [row, col] = position<N>(cols);
  if (row >= rows) return;
  Floats<N> g = load<N>(gate + row * gate_stride + col);
  Floats<N> u = load<N>(up + up_offset + row * up_stride + col);
#pragma unroll
  for (int i = 0; i < N; ++i) u[i] *= g[i] / (1 + expf(-g[i]));
  store(out + row * cols + col, u);
}

template <class T, int N>
__global__ void silu_and_mul_backward(const T* __restrict__ gate, const T* __restrict__ up,
                                      const T* __restrict__ grad_out, T* grad_gate, T* grad_up, int64 rows,
                                      int64 cols, int64 gate_stride, int64 up_stride, int64 up_offset,
                                      int64 grad_out_stride) {
  auto [row, col] = position<N>(cols);
  if (row >= rows) return;
  Floats<N> g = load<N>(gate + row * gate_stride + col);
  Floats<N> u = load<N>(up + up_offset + row * up_stride + col);
  Floats<N> upstream = load<N>(grad_out + row * grad_out_stride + col);
  Floats<N> for_gate, for_up;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float sigmoid = 1 / (1 + expf(-g[i]));
    for_gate[i] = upstream[i] * u[i] * sigmoid * (1 + g[i] * (1 - sigmoid));
    for_up[i] = upstream[i] * (g[i] * sigmoid);
  }
  int64 at = row * (cols + up_offset) + col;
  store(grad_gate + at, for_gate);
  store(grad_up + up_offset + at, for_up);
}
