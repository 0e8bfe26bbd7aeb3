// RoPE: a block takes one token. A thread rotates N pairs of one head, or copies N features past the rotary part.
#include "opbench/blocks.cuh"

using namespace opbench;

template <int N, class T>
__device__ __forceinline__ void rotate(const T* x, T* out, const float* cos, const float* sin, int64 pair,
                                       int64 pairs, bool interleave, float direction) {
  int64 first = interleave ? 2 * pair : pair, second = first + (interleave ? N : pairs);
  Floats<N> in[2] = {load<N>(x + first), load<N>(x + second)}, result[2];
  Floats<N> c = load<N>(cos + pair), s = load<N>(sin + pair);
  // Two loops, so that every index is a constant and the arrays stay in registers.
  if (interleave) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      int even = 2 * i, odd = 2 * i + 1;
      float a = in[even / N][even % N], b = in[odd / N][odd % N], sine = s[i] * direction;
      result[even / N][even % N] = a * c[i] - b * sine;
      result[odd / N][odd % N] = b * c[i] + a * sine;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float a = in[0][i], b = in[1][i], sine = s[i] * direction;
      result[0][i] = a * c[i] - b * sine;
      result[1][i] = b * c[i] + a * sine;
    }
  }
  store(out + first, result[0]);
  store(out + second, result[1]);
}

template <class T, int N>
__global__ void rope(const T* __restrict__ q, const T* __restrict__ k, const float* __restrict__ cos,
                     const float* __restrict__ sin, T* __restrict__ q_out, T* __restrict__ k_out, int64 batch,
                     int64 seq, int64 q_heads, int64 k_heads, int64 head_dim, int64 pairs, int64 q_batch_stride,
                     int64 q_seq_stride, int64 q_head_stride, int64 k_batch_stride, int64 k_seq_stride,
                     int64 k_head_stride, int64 angle_batch_stride, int64 angle_seq_stride, bool interleave,
                     float direction) {
  int64 items_per_head = (head_dim - pairs) / N;
  for (int64 token = blockIdx.x; token < batch * seq; token += gridDim.x) {
    int64 b = token / seq, s = token - b * seq, angles = b * angle_batch_stride + s * angle_seq_stride;
    for (int64 item = threadIdx.x; item < (q_heads + k_heads) * items_per_head; item += blockDim.x) {
      int64 head = item / items_per_head, pair = (item - head * items_per_head) * N;
      bool in_q = head < q_heads;
      const T* x = in_q ? q + b * q_batch_stride + s * q_seq_stride + head * q_head_stride
                        : k + b * k_batch_stride + s * k_seq_stride + (head - q_heads) * k_head_stride;
      T* out = in_q ? q_out + (token * q_heads + head) * head_dim
                    : k_out + (token * k_heads + head - q_heads) * head_dim;
      if (pair < pairs) {
        rotate<N>(x, out, cos + angles, sin + angles, pair, pairs, interleave, direction);
      } else {
        store(out + pairs + pair, load<N>(x + pairs + pair));
      }
    }
  }
}
