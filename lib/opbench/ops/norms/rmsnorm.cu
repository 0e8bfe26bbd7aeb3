// RMSNorm: a block works on one row at a time, N elements a thread and step.
// The row is read again after each sum, and then comes from the cache.
#include "opbench/blocks.cuh"

using namespace opbench;

template <int N, class T> __device__ __forceinline__ float inverse_rms(const T* x, int64 cols, float eps) {
  float squares = 0;
  for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    Floats<N> values = load<N>(x + col);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += values[i] * values[i];
  }
  return rsqrtf(block_sum(squares) / cols + eps);
}

template <int N, class T, class W>
__device__ __forceinline__ void forward_row(const T* x, const W* weight, T* out, int64 cols, float eps) {
  float scale = inverse_rms<N>(x, cols, eps);
  for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    Floats<N> values = load<N>(x + col), weights = load<N>(weight + col);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = values[i] * scale * weights[i];
    store(out + col, values);
  }
}

template <class T, class W, int N>
__global__ void rmsnorm_forward(const T* __restrict__ x, const W* __restrict__ weight, T* __restrict__ out,
                                int64 rows, int64 cols, int64 x_stride, float eps) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x)
    forward_row<N>(x + row * x_stride, weight, out + row * cols, cols, eps);
}

// A thread reads back only the columns of the sum that it stored itself, so no barrier is needed.
template <class T, class W, int N>
__global__ void add_rmsnorm_forward(const T* __restrict__ residual, const T* __restrict__ x,
                                    const W* __restrict__ weight, T* __restrict__ sum, T* __restrict__ out,
                                    int64 rows, int64 cols, int64 residual_stride, int64 x_stride, float eps) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> values = load<N>(residual + row * residual_stride + col);
      Floats<N> added = load<N>(x + row * x_stride + col);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += added[i];
      store(sum + row * cols + col, values);
    }
    forward_row<N, T>(sum + row * cols, weight, out + row * cols, cols, eps);
  }
}

// With n = x * scale and g = grad_out * weight:  grad_x = scale * (g - n * mean(g * n)).
// A thread owns its columns of the block's row of grad_weight_parts, so no atomics are needed.
template <class T, class W, int N>
__global__ void rmsnorm_backward(const T* __restrict__ x, const W* __restrict__ weight,
                                 const T* __restrict__ grad_out, T* __restrict__ grad_x,
                                 float* __restrict__ grad_weight_parts, int64 rows, int64 cols, int64 x_stride,
                                 int64 grad_out_stride, float eps) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const T* x_row = x + row * x_stride;
    const T* grad_out_row = grad_out + row * grad_out_stride;
    float scale = inverse_rms<N>(x_row, cols, eps);

    float projection = 0;
    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> values = load<N>(x_row + col), weights = load<N>(weight + col);
      Floats<N> upstream = load<N>(grad_out_row + col);
#pragma unroll
      for (int i = 0; i < N; ++i) projection += upstream[i] * weights[i] * (values[i] * scale);
    }
    projection = block_sum(projection) / cols;

    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> normed = load<N>(x_row + col), weights = load<N>(weight + col);
      Floats<N> upstream = load<N>(grad_out_row + col), result;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        normed[i] *= scale;
        result[i] = (upstream[i] * weights[i] - normed[i] * projection) * scale;
      }
      store(grad_x + row * cols + col, result);
      if (!grad_weight_parts) continue;
      float* part = grad_weight_parts + blockIdx.x * cols + col;
      Floats<N> sums = load<N>(part);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += upstream[i] * normed[i];
      store(part, sums);
    }
  }
}
