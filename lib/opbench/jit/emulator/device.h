// Put before CUDA source, this lets the host compiler build it. Types come from the real CUDA headers.
#pragma once
#include <math.h>

#include <cstdio>
#include <cstring>
#include <type_traits>

#include "runtime.h"

#define __global__
#define __device__
#define __host__
#include <vector_functions.h>
#include <vector_types.h>

#undef __shared__
#undef __constant__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ thread_local
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

// Inlined, so that a fault is reported at the caller's line.
#define INTRINSIC inline __attribute__((always_inline))

static const emulator::Index& threadIdx = emulator::place.thread;
static const emulator::Index& blockIdx = emulator::place.block;
static const emulator::Index& blockDim = emulator::place.block_size;
static const emulator::Index& gridDim = emulator::place.grid_size;
constexpr int warpSize = emulator::kWarpSize;

namespace emulator {

template <class To, class From> INTRINSIC To bits_as(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}

// A lane that is not there gives an undefined value on a GPU. Here it gives all ones: NaN, or -1.
template <class T> INTRINSIC T shuffle(unsigned mask, T value, int source) {
  Meeting meeting = meet(mask, bits_as<uint64_t>(value));
  return bits_as<T>(meeting.lanes >> source & 1 ? meeting.values[source] : ~uint64_t(0));
}

template <class T> __attribute__((no_sanitize("thread"), noinline)) T peek(T* address) { return *address; }
template <class T> __attribute__((no_sanitize("thread"), noinline)) void poke(T* address, T value) { *address = value; }

// Only one thread runs at a time, so this is atomic as it stands.
template <class T, class Update> INTRINSIC T atomic(T* address, Update update) {
  check_access(address, sizeof(T), true, true);
  T old = peek(address);
  poke<T>(address, update(old));
  return old;
}

template <class T> struct Same { using type = T; };

}  // namespace emulator

INTRINSIC void __syncthreads() { emulator::sync_block(false, nullptr); }
INTRINSIC int __syncthreads_count(int predicate) { return emulator::sync_block(predicate, nullptr); }
INTRINSIC int __syncthreads_or(int predicate) { return emulator::sync_block(predicate, nullptr) > 0; }
INTRINSIC int __syncthreads_and(int predicate) {
  int threads;
  int votes = emulator::sync_block(predicate, &threads);
  return votes == threads;
}
INTRINSIC void __syncwarp(unsigned mask = ~0u) { emulator::meet(mask, 0); }
INTRINSIC void __threadfence() {}
INTRINSIC void __threadfence_block() {}
INTRINSIC void __trap() { emulator::fail("the kernel called __trap()"); }

template <class T> INTRINSIC T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T> INTRINSIC T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  unsigned lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T> INTRINSIC T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  unsigned lane = emulator::lane();
  return emulator::shuffle(mask, value, lane % width + delta < unsigned(width) ? lane + delta : lane);
}
template <class T> INTRINSIC T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  int lane = emulator::lane(), source = lane ^ (lane_mask & (warpSize - 1));
  return emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}

INTRINSIC unsigned __ballot_sync(unsigned mask, int predicate) {
  emulator::Meeting meeting = emulator::meet(mask, predicate != 0);
  unsigned votes = 0;
  for (int lane = 0; lane < warpSize; ++lane) votes |= unsigned(meeting.values[lane] & 1) << lane;
  return votes & meeting.lanes;
}
INTRINSIC int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
INTRINSIC int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

#define ATOMIC(name, result)                                                           \
  template <class T> INTRINSIC T name(T* address, typename emulator::Same<T>::type value) { \
    return emulator::atomic(address, [value](T old) { return T(result); });            \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicExch, value)
ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicMax, value > old ? value : old)
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC
template <class T>
INTRINSIC T atomicCAS(T* address, typename emulator::Same<T>::type expected, typename emulator::Same<T>::type value) {
  return emulator::atomic(address, [=](T old) { return old == expected ? value : old; });
}

#include "intrinsics.h"

// Before the macros below, which would only slow their conversions down.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// The compiler calls no hook for memcpy and memset.
INTRINSIC void* checked_copy(void* to, const void* from, size_t size) {
  emulator::check_access(from, size, false, false);
  emulator::check_access(to, size, true, false);
  return __builtin_memcpy(to, from, size);
}

INTRINSIC void* checked_fill(void* to, int value, size_t size) {
  emulator::check_access(to, size, true, false);
  return __builtin_memset(to, value, size);
}

namespace std {
using ::checked_copy;
using ::checked_fill;
}  // namespace std
#define memcpy checked_copy
#define memset checked_fill

// A promise of alignment is to be checked, not believed.
#define __builtin_assume_aligned(address, ...) ((void*)(address))

#undef INTRINSIC
#undef assert
#define assert(condition) ((condition) ? void() : emulator::fail("assertion failed: " #condition))
