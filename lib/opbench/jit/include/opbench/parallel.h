// Threads for CPU kernels. With torch imported first, OpenMP's threads are torch's own.
#pragma once
#include <omp.h>

#include <cstdint>
#include <new>

namespace opbench {

// Waking a thread costs about as much as streaming this many elements.
constexpr int64_t kElementsPerThread = 16384;

// For a job of `count` items and `elements` in all. A small one stays on the calling thread.
inline int useful_threads(int64_t count, int64_t elements, int threads) {
  int64_t useful = elements / kElementsPerThread < count ? elements / kElementsPerThread : count;
  return useful < 1 || threads < 1 ? 1 : useful < threads ? useful : threads;
}

// Splits [0, count) into at most `threads` ranges and calls `body(begin, end, thread)` on each.
template <class Body> void parallel_for(int64_t count, int64_t elements, int threads, Body body) {
  threads = useful_threads(count, elements, threads);
  if (threads == 1) return body(0, count, 0);
#pragma omp parallel num_threads(threads)
  {
    int64_t team = omp_get_num_threads(), thread = omp_get_thread_num();
    body(count * thread / team, count * (thread + 1) / team, thread);
  }
}

// A row of floats for each thread, on cache lines of its own. Make it outside `parallel_for`, where it may throw.
class Scratch {
 public:
  Scratch(int threads, int64_t size) : stride_((size + 15) / 16 * 16) {
    if (threads && size) data_ = static_cast<float*>(operator new(threads * stride_ * sizeof(float), kLine));
  }
  Scratch(int threads, int64_t size, float value) : Scratch(threads, size) {
    for (int64_t i = 0; i < threads * stride_; ++i) data_[i] = value;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kLine); }
  float* operator[](int thread) { return data_ + thread * stride_; }

 private:
  static constexpr std::align_val_t kLine{64};
  int64_t stride_;
  float* data_ = nullptr;
};

}  // namespace opbench
