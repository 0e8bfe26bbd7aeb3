// Building blocks for CUDA kernels: wide loads into float32 registers, block-wide sums, searches.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace opbench {

using int64 = long long;  // NVRTC has no <cstdint>

// N elements that move together: in one 128-bit access when they fill 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T items[N]; };

template <int N> struct Floats {
  float items[N];
  __device__ float& operator[](int i) { return items[i]; }
  __device__ float operator[](int i) const { return items[i]; }
};

template <int N> __device__ __forceinline__ Floats<N> operator+(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] += b[i];
  return a;
}

template <int N> __device__ __forceinline__ Floats<N> operator*(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= b[i];
  return a;
}

template <int N> __device__ __forceinline__ Floats<N> operator*(Floats<N> a, float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= factor;
  return a;
}

template <int N, class T> __device__ __forceinline__ Floats<N> load(const T* from) {
  Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = float(pack.items[i]);
  return values;
}

// To global memory only.
template <int N, class T> __device__ __forceinline__ void store(T* to, const Floats<N>& values) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.items[i] = T(values[i]);
  if constexpr (sizeof pack % 16 == 0) {
    // The compiler may split an assignment into elements, and cannot split __stwb (write-back, the default policy).
#pragma unroll
    for (int i = 0; i < sizeof pack / 16; ++i) {
      __stwb(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<const uint4*>(&pack)[i]);
    }
  } else {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  }
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}

// Every thread gets the sum over a one-dimensional block of whole warps.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float warp_sums[32];
  value = warp_sum(value);
  if (blockDim.x == 32) return value;
  int lane = threadIdx.x % 32;
  __syncthreads();  // an earlier call may still be reading warp_sums
  if (lane == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? warp_sums[lane] : 0.0f);
}

// The sum over this thread and those before it, in a one-dimensional block of whole warps.
// `total` becomes the sum over the block.
__device__ __forceinline__ int64 block_scan(int64 value, int64& total) {
  __shared__ int64 warp_totals[32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int64 before = __shfl_up_sync(0xffffffffu, value, distance);
    if (lane >= distance) value += before;
  }
  __syncthreads();  // an earlier call may still be reading warp_totals
  if (lane == 31) warp_totals[warp] = value;
  __syncthreads();
  total = 0;
  for (int other = 0; other < blockDim.x / 32; ++other) {
    if (other == warp) value += total;
    total += warp_totals[other];
  }
  return value;
}

// Of `count` ascending values `stride` apart, the index of the last that is at most `value`. The first must be.
__device__ __forceinline__ int64 last_at_most(const int64* values, int64 count, int64 stride, int64 value) {
  int64 low = 0, high = count;
  while (high - low > 1) {
    int64 middle = (low + high) / 2;
    if (values[middle * stride] <= value) low = middle;
    else high = middle;
  }
  return low;
}

}  // namespace opbench
