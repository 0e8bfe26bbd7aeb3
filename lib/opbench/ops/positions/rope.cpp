// RoPE and M-RoPE on the CPU, token by token, so that a token's angles stay in the cache for all its heads.
#include <utility>

#include "opbench/parallel.h"
#include "opbench/simd.h"
#include "opbench/streaming.h"

using namespace opbench;

template <int... Lane> struct Pairs {
  static OPBENCH_INLINE Floats swapped(Floats x) { return Floats{x[Lane ^ 1]...}; }
  static OPBENCH_INLINE Floats doubled(Floats x) { return Floats{x[Lane / 2]...}; }
  static OPBENCH_INLINE Floats signs() { return Floats{(Lane % 2 ? 1.0f : -1.0f)...}; }
};
template <int... Lane> Pairs<Lane...> pairs_of(std::integer_sequence<int, Lane...>);
using Neighbours = decltype(pairs_of(std::make_integer_sequence<int, kLanes>{}));

template <class T>
OPBENCH_INLINE void rotate_halves(const T* x, T* out, const float* cos, const float* sin, int64_t pairs,
                                  float direction, Writer writer) {
  for_vectors(pairs, [=](int64_t i, auto count) {
    Floats a = load_ahead(x + i, count), b = load_ahead(x + pairs + i, count);
    Floats c = load(cos + i, count), s = load(sin + i, count) * direction;
    writer.store(out + i, a * c - b * s, count);
    writer.store(out + pairs + i, b * c + a * s, count);
  });
}

template <class T>
OPBENCH_INLINE void rotate_neighbours(const T* x, T* out, const float* cos, const float* sin, int64_t pairs,
                                      float direction, Writer writer) {
  Floats signs = Neighbours::signs() * direction;
  for_vectors(2 * pairs, [=](int64_t i, auto count) {
    Floats values = load_ahead(x + i, count);
    Floats c = Neighbours::doubled(load(cos + i / 2, count / 2));
    Floats s = Neighbours::doubled(load(sin + i / 2, count / 2)) * signs;
    writer.store(out + i, values * c + Neighbours::swapped(values) * s, count);
  });
}

template <class T>
void rope(const T* q, const T* k, const float* cos, const float* sin, T* q_out, T* k_out, int64_t batch,
          int64_t seq, int64_t q_heads, int64_t k_heads, int64_t head_dim, int64_t pairs, int64_t second_axis,
          int64_t third_axis, int64_t q_batch_stride, int64_t q_seq_stride, int64_t q_head_stride,
          int64_t k_batch_stride, int64_t k_seq_stride, int64_t k_head_stride, int64_t angle_batch_stride,
          int64_t angle_seq_stride, int64_t angle_axis_stride, float direction, bool interleave, int threads) {
  int64_t tokens = batch * seq;
  int64_t step = 2 * pairs == head_dim ? pairs : 1;  // streaming and memcpy must not share a cache line
  Writer q_writer(q_out, tokens * q_heads * head_dim, step, threads);
  Writer k_writer(k_out, tokens * k_heads * head_dim, step, threads);
  auto rotate_heads = [=](const T* x, T* out, int64_t heads, int64_t head_stride, const float* c, const float* s,
                          Writer writer) {
    for (int64_t head = 0; head < heads; ++head, x += head_stride, out += head_dim) {
      if (interleave) rotate_neighbours(x, out, c, s, pairs, direction, writer);
      else rotate_halves(x, out, c, s, pairs, direction, writer);
      if (2 * pairs < head_dim) std::memcpy(out + 2 * pairs, x + 2 * pairs, (head_dim - 2 * pairs) * sizeof(T));
    }
  };
  // Sections need not end where vectors do, so a token's angles are brought together first.
  auto by_section = [=](const float* angles, float* joined) -> const float* {
    if (second_axis == pairs) return angles;
    int64_t ends[] = {0, second_axis, third_axis, pairs};
    for (int axis = 0; axis < 3; ++axis) {
      const float* from = angles + axis * angle_axis_stride + ends[axis];
      std::memcpy(joined + ends[axis], from, (ends[axis + 1] - ends[axis]) * sizeof(float));
      for (int64_t i = 0; i < ends[axis + 1] - ends[axis]; i += 16) prefetch(from + i, 2 * angle_seq_stride * sizeof(float));
    }
    return joined;
  };
  Scratch joined(second_axis == pairs ? 0 : threads, 2 * pairs);
  int64_t elements = tokens * (q_heads + k_heads) * head_dim;
  parallel_for(tokens, elements, threads, [=, &joined](int64_t begin, int64_t end, int thread) {
    for (int64_t token = begin; token < end; ++token) {
      int64_t b = token / seq, s = token % seq, angles = b * angle_batch_stride + s * angle_seq_stride;
      const float* token_cos = by_section(cos + angles, joined[thread]);
      const float* token_sin = by_section(sin + angles, joined[thread] + pairs);
      rotate_heads(q + b * q_batch_stride + s * q_seq_stride, q_out + token * q_heads * head_dim, q_heads,
                   q_head_stride, token_cos, token_sin, q_writer);
      rotate_heads(k + b * k_batch_stride + s * k_seq_stride, k_out + token * k_heads * head_dim, k_heads,
                   k_head_stride, token_cos, token_sin, k_writer);
    }
    q_writer.finish();
    k_writer.finish();
  });
}
