// Threads for CPU kernels. With torch imported first, OpenMP's threads are torch's own.
#pragma once
#include <omp.h>

#include <cstdint>

namespace opbench {

// Waking a thread costs about as much as streaming this many elements.
constexpr int64_t kElementsPerThread = 16384;

// Splits [0, count) into at most `threads` ranges and calls `body(begin, end, thread)` on each.
// `elements` is the size of the whole job; a small one stays on the calling thread.
template <class Body> void parallel_for(int64_t count, int64_t elements, int threads, Body body) {
  int64_t useful = elements / kElementsPerThread < count ? elements / kElementsPerThread : count;
  if (useful < threads) threads = useful;
  if (threads <= 1) return body(0, count, 0);
#pragma omp parallel num_threads(threads)
  {
    int64_t team = omp_get_num_threads(), thread = omp_get_thread_num();
    body(count * thread / team, count * (thread + 1) / team, thread);
  }
}

}  // namespace opbench
