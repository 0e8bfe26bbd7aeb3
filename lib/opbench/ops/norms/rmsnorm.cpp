// RMSNorm on the CPU. A row is read twice, the second time from the cache.
#include <memory>

#include "opbench/parallel.h"
#include "opbench/simd.h"
#include "opbench/streaming.h"

using namespace opbench;

template <class T> OPBENCH_INLINE float inverse_rms(const T* x, int64_t cols, float eps) {
  float squares = sum_vectors(cols, [=](int64_t col, auto count) {
    Floats value = load(x + col, count);
    return value * value;
  });
  return 1 / __builtin_sqrtf(squares / cols + eps);
}

// `next` is the distance to the row that should arrive in the cache while this one is written.
template <class T, class W>
OPBENCH_INLINE void forward_row(const T* x, const W* weight, T* out, int64_t cols, int64_t next, float eps,
                                Writer writer) {
  float scale = inverse_rms(x, cols, eps);
  for_vectors(cols, [=](int64_t col, auto count) {
    prefetch(x + col, next * sizeof(T));
    writer.store(out + col, load(x + col, count) * scale * load(weight + col, count), count);
  });
}

template <class T, class W>
void rmsnorm_forward(const T* x, const W* weight, T* out, int64_t rows, int64_t cols, int64_t x_stride,
                     float eps, int threads) {
  Writer writer(out, rows * cols, cols, threads);
  parallel_for(rows, rows * cols, threads, [=](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      forward_row(x + row * x_stride, weight, out + row * cols, cols, x_stride, eps, writer);
    writer.finish();
  });
}

// The sum is normalised as it was stored, so the result is that of two separate ops.
template <class T, class W>
void add_rmsnorm_forward(const T* residual, const T* x, const W* weight, T* sum, T* out, int64_t rows,
                         int64_t cols, int64_t residual_stride, int64_t x_stride, float eps, int threads) {
  Writer writer(out, rows * cols, cols, threads);
  parallel_for(rows, rows * cols, threads, [=](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const T *residual_row = residual + row * residual_stride, *x_row = x + row * x_stride;
      T* sum_row = sum + row * cols;
      for_vectors(cols, [=](int64_t col, auto count) {
        store(sum_row + col, load(residual_row + col, count) + load(x_row + col, count), count);
      });
      forward_row<T>(sum_row, weight, out + row * cols, cols, cols, eps, writer);
    }
    writer.finish();
  });
}

// With n = x * scale and g = grad_out * weight:  grad_x = scale * (g - n * mean(g * n)).
template <class T, class W>
OPBENCH_INLINE void backward_row(const T* x, const W* weight, const T* grad_out, T* grad_x, float* grad_weight,
                                 int64_t cols, float eps, Writer writer) {
  float scale = inverse_rms(x, cols, eps);
  float projection = sum_vectors(cols, [=](int64_t col, auto count) {
    return load(grad_out + col, count) * load(weight + col, count) * (load(x + col, count) * scale);
  }) / cols;
  for_vectors(cols, [=](int64_t col, auto count) {
    Floats normed = load(x + col, count) * scale, upstream = load(grad_out + col, count);
    prefetch(x + col, cols * sizeof(T));
    prefetch(grad_out + col, cols * sizeof(T));
    writer.store(grad_x + col, (upstream * load(weight + col, count) - normed * projection) * scale, count);
    if (grad_weight) store(grad_weight + col, load(grad_weight + col, count) + upstream * normed, count);
  });
}

template <class T, class W>
void rmsnorm_backward(const T* x, const W* weight, const T* grad_out, T* grad_x, float* grad_weight_parts,
                      int64_t rows, int64_t cols, int64_t x_stride, int64_t grad_out_stride, float eps,
                      int threads) {
  // The weight's gradient is summed in two levels, so its error does not grow with the number of rows.
  constexpr int64_t kRowsPerSum = 256;
  bool two_levels = grad_weight_parts && rows > kRowsPerSum;
  std::unique_ptr<float[]> scratch(two_levels ? new float[threads * cols]() : nullptr);
  float* recent_parts = two_levels ? scratch.get() : grad_weight_parts;
  Writer writer(grad_x, rows * cols, cols, threads);
  parallel_for(rows, rows * cols, threads, [=](int64_t begin, int64_t end, int thread) {
    float* recent = recent_parts ? recent_parts + thread * cols : nullptr;
    for (int64_t row = begin; row < end; ++row) {
      backward_row(x + row * x_stride, weight, grad_out + row * grad_out_stride, grad_x + row * cols, recent,
                   cols, eps, writer);
      if (!two_levels || ((row + 1) % kRowsPerSum && row + 1 < end)) continue;
      float* total = grad_weight_parts + thread * cols;
      for_vectors(cols, [=](int64_t col, auto count) {
        store(total + col, load(total + col, count) + load(recent + col, count), count);
        store(recent + col, Floats{}, count);
      });
    }
    writer.finish();
  });
}
