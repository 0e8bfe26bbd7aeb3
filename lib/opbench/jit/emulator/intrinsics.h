// CUDA's arithmetic and load intrinsics. The fast approximations are computed exactly here.
#pragma once

// glibc declares some of these names without defining them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __powf powf
#define __sincosf sincosf
#define rsqrtf emulated_rsqrtf
#define rsqrt emulated_rsqrt

INTRINSIC float rsqrtf(float x) { return float(1 / sqrt(double(x))); }
INTRINSIC double rsqrt(double x) { return 1 / sqrt(x); }
INTRINSIC float __fdividef(float x, float y) { return x / y; }
INTRINSIC float __fadd_rn(float x, float y) { return x + y; }
INTRINSIC float __fsub_rn(float x, float y) { return x - y; }
INTRINSIC float __fmul_rn(float x, float y) { return x * y; }
INTRINSIC float __fdiv_rn(float x, float y) { return x / y; }
INTRINSIC float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
INTRINSIC float __frcp_rn(float x) { return 1 / x; }
INTRINSIC float __fsqrt_rn(float x) { return sqrtf(x); }
INTRINSIC float __frsqrt_rn(float x) { return rsqrtf(x); }
INTRINSIC float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
INTRINSIC int __float2int_rn(float x) { return x != x ? 0 : int(fmin(fmax(rint(x), -0x1p31), 0x1p31 - 1)); }

INTRINSIC int __float_as_int(float x) { return emulator::bits_as<int>(x); }
INTRINSIC unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
INTRINSIC float __int_as_float(int x) { return emulator::bits_as<float>(x); }
INTRINSIC float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
INTRINSIC int __popc(unsigned x) { return __builtin_popcount(x); }
INTRINSIC int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
INTRINSIC int __ffs(int x) { return __builtin_ffs(x); }
INTRINSIC int __clz(int x) { return x ? __builtin_clz(x) : 32; }
INTRINSIC unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }

// As in CUDA, these take mixed types, and return the number when the other operand is NaN.
template <class A, class B> INTRINSIC std::common_type_t<A, B> min(A a, B b) {
  std::common_type_t<A, B> x = a, y = b;
  return y < x || x != x ? y : x;
}
template <class A, class B> INTRINSIC std::common_type_t<A, B> max(A a, B b) {
  std::common_type_t<A, B> x = a, y = b;
  return y > x || x != x ? y : x;
}

template <class T> INTRINSIC T __ldg(const T* address) { return *address; }
template <class T> INTRINSIC T __ldcs(const T* address) { return *address; }
template <class T> INTRINSIC T __ldcg(const T* address) { return *address; }
template <class T> INTRINSIC void __stwb(T* address, T value) { *address = value; }
template <class T> INTRINSIC void __stcs(T* address, T value) { *address = value; }
template <class T> INTRINSIC void __stcg(T* address, T value) { *address = value; }
