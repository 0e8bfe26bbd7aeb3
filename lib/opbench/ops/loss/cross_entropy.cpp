// Cross entropy on the CPU. Threads share pieces of rows, as there may be only one row. A piece is read twice,
// the second time from the cache. cross_entropy_host.py describes the arguments.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "opbench/parallel.h"
#include "opbench/simd.h"
#include "opbench/streaming.h"

using namespace opbench;

enum Reduction { kNone, kSum, kMean };

constexpr int64_t kPiece = 4096;

// The rows that are not ignored.
std::vector<int64_t> counted_rows(const int64_t* target, int64_t rows, int64_t classes, int64_t ignore_index) {
  std::vector<int64_t> counted;
  for (int64_t row = 0; row < rows; ++row) {
    if (target[row] == ignore_index) continue;
    if (target[row] < 0 || target[row] >= classes)
      throw std::out_of_range("target " + std::to_string(target[row]) + " is outside 0 to " + std::to_string(classes - 1));
    counted.push_back(row);
  }
  return counted;
}

struct Partial { float largest, sum; };  // the sum of exp(logit - largest)

template <class T> OPBENCH_INLINE float largest_of(const T* x, int64_t size) {
  Floats a = splat(-INFINITY), b = a, c = a, d = a;
  int64_t at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    a = max(load(x + at), a), b = max(load(x + at + kLanes), b);
    c = max(load(x + at + 2 * kLanes), c), d = max(load(x + at + 3 * kLanes), d);
  }
  for_vectors(size - at, [&](int64_t col, auto count) { a = max(used_lanes(load(x + at + col, count), count, -INFINITY), a); });
  a = max(max(a, b), max(c, d));
  float largest = a[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = std::max(largest, a[lane]);
  return largest;
}

template <class T> OPBENCH_INLINE Partial summarize(const T* x, int64_t size) {
  float largest = largest_of(x, size), shift = largest == -INFINITY ? 0 : largest;
  return {largest, sum_vectors(size, [=](int64_t col, auto count) {
    prefetch(x + col, size * sizeof(T));  // the next piece arrives meanwhile
    return used_lanes(exp_of_negative(load(x + col, count) - shift), count);
  })};
}

template <class T>
void cross_entropy_forward(const T* logits, const int64_t* target, T* out, float* stats, int64_t rows, int64_t classes,
                           int64_t stride, int64_t ignore_index, int reduction, int threads) {
  std::vector<int64_t> counted = counted_rows(target, rows, classes, ignore_index);
  int64_t pieces = (classes + kPiece - 1) / kPiece, count = counted.size();
  std::vector<Partial> partials(count * pieces);
  parallel_for(count * pieces, count * classes, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t piece = begin; piece < end; ++piece) {
      int64_t first = piece % pieces * kPiece;
      partials[piece] = summarize(logits + counted[piece / pieces] * stride + first, std::min(kPiece, classes - first));
    }
  });
  if (reduction == kNone) std::fill_n(out, rows, T{});
  double total = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Partial *first = &partials[i * pieces], *last = first + pieces;
    float largest = -INFINITY;
    for (const Partial* part = first; part < last; ++part) largest = std::max(largest, part->largest);
    double sum = 0;
    for (const Partial* part = first; part < last; ++part) sum += part->sum * std::exp(part->largest - largest);
    int64_t row = counted[i];
    float log_sum = std::log(sum), loss = largest - load(logits + row * stride + target[row], 1)[0] + log_sum;
    if (stats) stats[2 * row] = largest, stats[2 * row + 1] = log_sum;
    if (reduction == kNone) store(out + row, splat(loss), 1);
    total += loss;
  }
  if (reduction != kNone) store(out, splat(reduction == kMean ? total / count : total), 1);
}

// Not inlined: writing to one lane would keep the caller's vector in memory.
__attribute__((noinline)) Floats one_hot(int lane) {
  Floats values = {};
  values[lane] = 1;
  return values;
}

template <class T>
void cross_entropy_backward(const T* logits, const int64_t* target, const float* stats, const T* grad_out,
                            T* grad_logits, int64_t rows, int64_t classes, int64_t stride, int64_t ignore_index,
                            int reduction, int threads) {
  float divisor = reduction == kMean ? rows - std::count(target, target + rows, ignore_index) : 1;
  int64_t pieces = (classes + kPiece - 1) / kPiece;
  Writer writer(grad_logits, rows * classes, rows > 1 ? classes : 0, threads);
  parallel_for(rows * pieces, rows * classes, threads, [=](int64_t begin, int64_t end, int) {
    for (int64_t piece = begin; piece < end; ++piece) {
      int64_t row = piece / pieces, first = piece % pieces * kPiece, size = std::min(kPiece, classes - first);
      const T* x = logits + row * stride + first;
      T* result = grad_logits + row * classes + first;
      if (target[row] == ignore_index) {
        for_vectors(size, [=](int64_t col, auto count) { writer.store(result + col, Floats{}, count); });
        continue;
      }
      float largest = stats[2 * row], log_sum = stats[2 * row + 1];
      float scale = load(grad_out + (reduction == kNone ? row : 0), 1)[0] / divisor;
      int64_t label = target[row] - first;
      for_vectors(size, [=](int64_t col, auto count) {
        Floats probs = exp_of_negative(load_ahead(x + col, count) - largest - log_sum);
        if (__builtin_expect(uint64_t(label - col) < kLanes, 0)) probs -= one_hot(label - col);
        writer.store(result + col, probs * scale, count);
      });
    }
    writer.finish();
  });
}
