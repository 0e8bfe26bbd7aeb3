// The norms: a block works on one row at a time, N elements a thread and step. The row is read again after
// each sum, and then comes from the cache. norm_host.py describes the arguments.
#include "opbench/blocks.cuh"

using namespace opbench;

struct Statistics {
  float mean, scale;
};

template <int N, class T>
__device__ __forceinline__ Statistics statistics(const T* x, int64 cols, float eps, bool centered) {
  float mean = 0, squares = 0;
  if (centered) {
    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> values = load<N>(x + col);
#pragma unroll
      for (int i = 0; i < N; ++i) mean += values[i];
    }
    mean = block_sum(mean) / cols;
  }
  for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    Floats<N> values = load<N>(x + col);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (values[i] - mean) * (values[i] - mean);
  }
  return {mean, rsqrtf(block_sum(squares) / cols + eps)};
}

template <int N, class T> __device__ __forceinline__ Floats<N> load_normed(const T* x, Statistics row) {
  Floats<N> values = load<N>(x);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = (values[i] - row.mean) * row.scale;
  return values;
}

template <int N, class T, class W>
__device__ __forceinline__ void forward_row(const T* x, const W* weight, const W* bias, T* out, int64 cols,
                                            float eps, bool centered) {
  Statistics row = statistics<N>(x, cols, eps, centered);
  for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    Floats<N> result = load_normed<N>(x + col, row) * load<N>(weight + col);
    store(out + col, bias ? result + load<N>(bias + col) : result);
  }
}

template <class T, class W, int N>
__global__ void norm_forward(const T* __restrict__ x, const T* __restrict__ residual, const W* __restrict__ weight,
                             const W* __restrict__ bias, T* __restrict__ sum, T* __restrict__ out, int64 rows,
                             int64 cols, int64 x_stride, int64 residual_stride, float eps, bool centered) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    if (!residual) {
      forward_row<N>(x + row * x_stride, weight, bias, out + row * cols, cols, eps, centered);
      continue;
    }
    // A thread reads back only the columns of the sum that it stored itself, so no barrier is needed.
    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N)
      store(sum + row * cols + col, load<N>(residual + row * residual_stride + col) + load<N>(x + row * x_stride + col));
    forward_row<N, T>(sum + row * cols, weight, bias, out + row * cols, cols, eps, centered);
  }
}

// With n the normalised row and g = grad_out * weight:  grad_x = scale * (g - n * mean(g * n)), and less
// scale * mean(g) if centered. A thread owns its columns of the block's partial sums, so no atomics are needed.
template <class T, class W, int N>
__global__ void norm_backward(const T* __restrict__ x, const W* __restrict__ weight, const T* __restrict__ grad_out,
                              const T* __restrict__ grad_sum, T* __restrict__ grad_x, float* __restrict__ weight_parts,
                              float* __restrict__ bias_parts, int64 rows, int64 cols, int64 x_stride,
                              int64 grad_out_stride, float eps, bool centered) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const T *x_row = x + row * x_stride, *grad_out_row = grad_out + row * grad_out_stride;
    Statistics stats = statistics<N>(x_row, cols, eps, centered);

    float projection = 0, shift = 0;
    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> normed = load_normed<N>(x_row + col, stats), g = load<N>(grad_out_row + col) * load<N>(weight + col);
#pragma unroll
      for (int i = 0; i < N; ++i) projection += g[i] * normed[i], shift += g[i];
    }
    projection = block_sum(projection) / cols;
    shift = centered ? block_sum(shift) / cols : 0;

    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> normed = load_normed<N>(x_row + col, stats), upstream = load<N>(grad_out_row + col);
      Floats<N> result = upstream * load<N>(weight + col);
#pragma unroll
      for (int i = 0; i < N; ++i) result[i] = (result[i] - shift - normed[i] * projection) * stats.scale;
      store(grad_x + row * cols + col, grad_sum ? result + load<N>(grad_sum + row * cols + col) : result);
      int64 part = blockIdx.x * cols + col;
      if (weight_parts) store(weight_parts + part, load<N>(weight_parts + part) + upstream * normed);
      if (bias_parts) store(bias_parts + part, load<N>(bias_parts + part) + upstream);
    }
  }
}
