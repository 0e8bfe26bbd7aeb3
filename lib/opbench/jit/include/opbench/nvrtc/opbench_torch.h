// Stands in for torch's 16-bit floats, whose own headers need the host's. Two of a kind give one of that kind,
// rounded; with any other type they compute as floats.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace c10 {

template <class Native> struct Narrow {
  Native value;

  Narrow() = default;
  __device__ Narrow(float wide) : value(wide) {}
  __device__ Narrow(Native native) : value(native) {}
  __device__ operator float() const { return float(value); }
  __device__ explicit operator Native() const { return value; }
  __device__ Narrow operator-() const { return -float(value); }
};

#define OPBENCH_OPERATOR(op)                                                                                     \
  template <class N> __device__ Narrow<N> operator op(Narrow<N> a, Narrow<N> b) { return float(a) op float(b); } \
  template <class N, class T> __device__ Narrow<N>& operator op## = (Narrow<N> & a, T b) {                       \
    return a = a op Narrow<N>(b);                                                                                \
  }
OPBENCH_OPERATOR(+)
OPBENCH_OPERATOR(-)
OPBENCH_OPERATOR(*)
OPBENCH_OPERATOR(/)
#undef OPBENCH_OPERATOR

using Half = Narrow<__half>;
using BFloat16 = Narrow<__nv_bfloat16>;

template <class N> __device__ Narrow<N> __ldg(const Narrow<N>* address) { return *address; }

}  // namespace c10

namespace at {
using c10::BFloat16;
using c10::Half;
}  // namespace at
