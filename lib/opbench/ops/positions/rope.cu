// RoPE and M-RoPE: a block takes one token. A thread rotates N pairs of one head at a time.
#include "opbench/blocks.cuh"

using namespace opbench;

template <int N, bool Interleave, class T>
__device__ __forceinline__ void rotate(const T* x, T* out, const float* cos, const float* sin, int64 pair,
                                       int64 pairs, float direction) {
  int64 first = Interleave ? 2 * pair : pair, second = first + (Interleave ? N : pairs);
  Floats<N> values[2] = {load<N>(x + first), load<N>(x + second)};
  Floats<N> c = load<N>(cos + pair), s = load<N>(sin + pair);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    int left = Interleave ? 2 * i : i, right = left + (Interleave ? 1 : N);
    float a = values[left / N][left % N], b = values[right / N][right % N], sine = s[i] * direction;
    values[left / N][left % N] = a * c[i] - b * sine;
    values[right / N][right % N] = b * c[i] + a * sine;
  }
  store(out + first, values[0]);
  store(out + second, values[1]);
}

template <class T, int N, bool Interleave>
__global__ void rope(const T* __restrict__ q, const T* __restrict__ k, const float* __restrict__ cos,
                     const float* __restrict__ sin, T* __restrict__ q_out, T* __restrict__ k_out, int64 batch,
                     int64 seq, int64 q_heads, int64 k_heads, int64 head_dim, int64 pairs, int64 second_axis,
                     int64 third_axis, int64 q_batch_stride, int64 q_seq_stride, int64 q_head_stride,
                     int64 k_batch_stride, int64 k_seq_stride, int64 k_head_stride, int64 angle_batch_stride,
                     int64 angle_seq_stride, int64 angle_axis_stride, float direction) {
  int64 heads = q_heads + k_heads, rotary_packs = pairs / N, other_packs = (head_dim - 2 * pairs) / N;
  for (int64 token = blockIdx.x; token < batch * seq; token += gridDim.x) {
    int64 b = token / seq, s = token - b * seq, angles = b * angle_batch_stride + s * angle_seq_stride;
    // The heads of q and then of k, numbered through.
    auto input = [=](int64 head) {
      return head < q_heads ? q + b * q_batch_stride + s * q_seq_stride + head * q_head_stride
                            : k + b * k_batch_stride + s * k_seq_stride + (head - q_heads) * k_head_stride;
    };
    auto output = [=](int64 head) {
      return head < q_heads ? q_out + (token * q_heads + head) * head_dim
                            : k_out + (token * k_heads + head - q_heads) * head_dim;
    };
    for (int64 item = threadIdx.x; item < heads * rotary_packs; item += blockDim.x) {
      int64 head = item / rotary_packs, pair = (item - head * rotary_packs) * N;
      int64 at = angles + ((pair >= second_axis) + (pair >= third_axis)) * angle_axis_stride;
      rotate<N, Interleave>(input(head), output(head), cos + at, sin + at, pair, pairs, direction);
    }
    for (int64 item = threadIdx.x; item < heads * other_packs; item += blockDim.x) {
      int64 head = item / other_packs, col = 2 * pairs + (item - head * other_packs) * N;
      store(output(head) + col, load<N>(input(head) + col));
    }
  }
}
