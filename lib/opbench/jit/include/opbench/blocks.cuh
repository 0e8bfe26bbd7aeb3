// Building blocks for CUDA kernels: wide loads into float32 registers, and block-wide sums.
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

}  // namespace opbench
