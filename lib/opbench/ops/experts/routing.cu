// permute and unpermute: a block takes one token at a time, N elements a thread and step.
// routing_host.py describes the arguments. `places` holds each slot's row, or -1.
#include "opbench/blocks.cuh"

using namespace opbench;

// A token is read again for each slot, and then comes from the cache.
template <class T, class W, int N>
__global__ void routing_spread(const T* __restrict__ source, const int64* __restrict__ places,
                               const W* __restrict__ probs, T* __restrict__ out, const T* __restrict__ partner,
                               W* __restrict__ dots, int64 tokens, int64 topk, int64 kept, int64 cols, int64 stride,
                               int64 partner_stride) {
  for (int64 token = blockIdx.x; token < tokens; token += gridDim.x) {
    for (int64 slot = token * topk; slot < (token + 1) * topk; ++slot) {
      int64 row = places[slot];
      float prob = probs ? float(probs[slot]) : 1, dot = 0;
      for (int64 col = threadIdx.x * N; row >= 0 && col < cols; col += blockDim.x * N) {
        Floats<N> values = load<N>(source + token * stride + col);
        store(out + row * cols + col, values * prob);
        if (!dots) continue;
        Floats<N> others = load<N>(partner + row * partner_stride + col);
#pragma unroll
        for (int i = 0; i < N; ++i) dot += values[i] * others[i];
      }
      if (!dots) continue;
      dot = block_sum(dot);
      if (threadIdx.x == 0) dots[slot] = W(dot);
    }
  }
}

template <class T, class W, int N>
__global__ void routing_combine(const T* __restrict__ source, const int64* __restrict__ places,
                                const W* __restrict__ probs, T* __restrict__ out, int64 tokens, int64 topk,
                                int64 kept, int64 cols, int64 stride) {
  for (int64 token = blockIdx.x; token < tokens; token += gridDim.x) {
    for (int64 col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
      Floats<N> sum = {};
      for (int64 slot = token * topk; slot < (token + 1) * topk; ++slot) {
        if (int64 row = places[slot]; row >= 0)
          sum = sum + load<N>(source + row * stride + col) * (probs ? float(probs[slot]) : 1);
      }
      store(out + token * cols + col, sum);
    }
  }
}
