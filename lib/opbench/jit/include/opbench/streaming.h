// For kernels that are bound by memory: stores that bypass the cache, and prefetching.
#pragma once
#include "simd.h"

namespace opbench {

// An ordinary store first reads the line that it overwrites. A streaming store does not, which saves up to a
// third of the traffic, but leaves nothing in the cache for the next op: so a result is streamed only when
// the kernel moves more than the cache could hold.
class Writer {
 public:
  static constexpr int64_t kCacheBytesPerThread = 12 << 20;

  // Every `for_vectors` run must start at a multiple of `step` elements from `out`.
  // `others` is the size of all else that the kernel moves, as a multiple of this result's.
  template <class T> Writer(const T* out, int64_t elements, int64_t step, int threads, float others = 1) {
    bool aligned = reinterpret_cast<uintptr_t>(out) % (kLanes * sizeof(T)) == 0 && step % kLanes == 0;
    streaming_ = aligned && elements * sizeof(T) * (1 + others) > kCacheBytesPerThread * threads;
  }

  template <class T> OPBENCH_INLINE void store(T* to, Floats values, int count) const {
    opbench::store(to, values, count);
  }

#if defined(OPBENCH_AVX512) || defined(OPBENCH_AVX2)
  template <class T> OPBENCH_INLINE void store(T* to, Floats values, AllLanes) const {
    if (!streaming_) return opbench::store(to, values);
    auto raw = Format<T>::narrow(values);
    if constexpr (sizeof raw == 16) _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(raw));
    else if constexpr (sizeof raw == 32) _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(raw));
#if defined(OPBENCH_AVX512)
    else _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(raw));
#endif
  }

  // The bits of a run, unconverted.
  template <class T> OPBENCH_INLINE void copy(T* to, const T* from, int64_t size) const {
    constexpr int64_t kStep = 16 / sizeof(T);  // `kLanes` elements are a multiple of 16 bytes
    int64_t at = 0;
    if (streaming_) {
#pragma GCC unroll 4
      for (; at + kStep <= size; at += kStep) {
        __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), bits);
      }
    }
    std::memcpy(to + at, from + at, (size - at) * sizeof(T));
  }

  // Each thread calls this after its last store: streaming stores are not ordered with other ones.
  void finish() const { _mm_sfence(); }
#else
  template <class T> OPBENCH_INLINE void store(T* to, Floats values, AllLanes) const { opbench::store(to, values); }
  template <class T> void copy(T* to, const T* from, int64_t size) const { std::memcpy(to, from, size * sizeof(T)); }
  void finish() const {}
#endif

 private:
  bool streaming_;
};

// Asks for the line `bytes` ahead, which need not exist. The hardware's prefetcher stops at each 4 KiB page.
OPBENCH_INLINE void prefetch(const void* address, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes), 0, 2);
}

// `load`, for memory that is read once from start to end.
template <class T, class Count> OPBENCH_INLINE Floats load_ahead(const T* from, Count count) {
  prefetch(from, 4096);
  return load(from, count);
}

}  // namespace opbench
