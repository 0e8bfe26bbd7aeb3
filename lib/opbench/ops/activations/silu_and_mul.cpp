// silu(gate) * up on the CPU.
#include "opbench/parallel.h"
#include "opbench/simd.h"
#include "opbench/streaming.h"

using namespace opbench;

// Calls `body(row, col, count, gate, exp(-gate))` for every vector. Threads share pieces of rows, as there may
// be only one row.
template <class T, class Body>
void for_each_vector(const T* gate, int64_t gate_stride, int64_t rows, int64_t cols, int threads, Writer writer,
                     Body body) {
  constexpr int64_t kPiece = 2048;
  int64_t pieces = (cols + kPiece - 1) / kPiece;
  parallel_for(rows * pieces, rows * cols, threads, [=](int64_t begin, int64_t end, int) {
    for (int64_t piece = begin; piece < end; ++piece) {
      int64_t row = piece / pieces, first = piece % pieces * kPiece;
      int64_t size = cols - first < kPiece ? cols - first : kPiece;
      const T* gates = gate + row * gate_stride + first;
#if defined(OPBENCH_AVX2)
      // Such cores overlap too few instructions for one long chain, so the exponentials get a loop of their own.
      Floats decays[kPiece / kLanes];
      for_vectors(size, [&](int64_t col, auto count) {
        decays[uint64_t(col) / kLanes] = exp(-load_ahead(gates + col, count));
      });
      for_vectors(size, [=, &decays](int64_t col, auto count) {
        body(row, first + col, count, load(gates + col, count), decays[uint64_t(col) / kLanes]);
      });
#else
      for_vectors(size, [=](int64_t col, auto count) {
        Floats g = load_ahead(gates + col, count);
        body(row, first + col, count, g, exp(-g));
      });
#endif
    }
    writer.finish();
  });
}

template <class T>
void silu_and_mul_forward(const T* gate, const T* up, T* out, int64_t rows, int64_t cols, int64_t gate_stride,
                          int64_t up_stride, int64_t up_offset, int threads) {
  up += up_offset;
  Writer writer(out, rows * cols, rows > 1 ? cols : 0, threads, 2);
  for_each_vector(gate, gate_stride, rows, cols, threads, writer,
                  [=](int64_t row, int64_t col, auto count, Floats g, Floats decay) {
    Floats u = load_ahead(up + row * up_stride + col, count);
    writer.store(out + row * cols + col, g / (1.0f + decay) * u, count);
  });
}

template <class T>
void silu_and_mul_backward(const T* gate, const T* up, const T* grad_out, T* grad_gate, T* grad_up, int64_t rows,
                           int64_t cols, int64_t gate_stride, int64_t up_stride, int64_t up_offset,
                           int64_t grad_out_stride, int threads) {
  up += up_offset;
  grad_up += up_offset;
  int64_t step = rows > 1 ? cols : 0;
  Writer writer(grad_gate, rows * cols, step, threads, 4), up_writer(grad_up, rows * cols, step, threads, 4);
  for_each_vector(gate, gate_stride, rows, cols, threads, writer,
                  [=](int64_t row, int64_t col, auto count, Floats g, Floats decay) {
    Floats u = load_ahead(up + row * up_stride + col, count);
    Floats upstream = load_ahead(grad_out + row * grad_out_stride + col, count);
    Floats sigmoid = 1.0f / (1.0f + decay);
    int64_t at = row * (cols + up_offset) + col;
    writer.store(grad_gate + at, upstream * u * sigmoid * (1.0f + g * (1.0f - sigmoid)), count);
    up_writer.store(grad_up + at, upstream * (g * sigmoid), count);
  });
}
