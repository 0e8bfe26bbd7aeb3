// Float formats narrower than float32, and rounding to them.
#pragma once
#include <cmath>

#include "base.h"

namespace ptx {

enum Rounding : u32 { kNearest, kTowardZero, kDown, kUp, kNearestAway };

struct Format {
  int exponent_bits, mantissa_bits;
  bool has_infinity;

  constexpr u32 sign() const { return 1u << (exponent_bits + mantissa_bits); }
  constexpr u32 nan() const { return sign() - 1; }
  constexpr u32 infinity() const { return sign() - (1u << mantissa_bits); }
  constexpr u32 largest() const { return (has_infinity ? infinity() : nan()) - 1; }
  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

inline constexpr Format kHalf{5, 10, true}, kBrain{8, 7, true}, kTensorFloat{8, 10, true};
inline constexpr Format kE4M3{4, 3, false}, kE5M2{5, 2, true};

// A GPU's float32 arithmetic gives this one NaN, whatever its operands were.
inline float canonical(float x) { return x != x ? bit_cast<float>(0x7fffffffu) : x; }
inline double canonical(double x) { return x; }

inline float flush(float x) {
  const u32 bits = bit_cast<u32>(x);
  return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

// The value in the low bits of `bits`.
template <const Format& F> float widen(u32 bits) {
  if constexpr (F.exponent_bits == 8) {
    return bit_cast<float>(bits << (23 - F.mantissa_bits));
  } else {
    const u32 magnitude = bits & F.nan(), sign = bits & F.sign() ? 0x80000000 : 0;
    const u32 normal = (magnitude << (23 - F.mantissa_bits)) + (u32(127 - F.bias()) << 23);
    const float least = bit_cast<float>(u32(128 - F.bias() - F.mantissa_bits) << 23);
    u32 wide = magnitude >> F.mantissa_bits ? normal : bit_cast<u32>(s32(magnitude) * least);
    if (magnitude > F.largest()) wide = 0x7f800000;
    if (magnitude > F.largest() + F.has_infinity) return bit_cast<float>(0x7fffffffu);
    return bit_cast<float>(wide | sign);
  }
}

// `x` rounded to a format. With `saturates`, whatever is too large becomes its largest finite value.
template <const Format& F> u32 narrow(float x, u32 rounding, u32 saturates) {
  const u32 magnitude = bit_cast<u32>(x) & 0x7fffffff, negative = bit_cast<u32>(x) >> 31;
  const s32 exponent = std::max<s32>(magnitude >> 23, 1) - 127 + F.bias();
  const u32 significand = (magnitude & 0x7fffff) | (magnitude >> 23 ? 0x800000 : 0);
  const u32 dropped = std::min(23 - F.mantissa_bits + std::max(1 - exponent, 0), 26);
  const u32 all = (1u << dropped) - 1, tie_up = (significand >> dropped & 1) | (rounding == kNearestAway);
  const bool is_nearest = (rounding == kNearest) | (rounding == kNearestAway), is_outward = rounding == kUp - negative;
  const u32 increment = is_nearest ? all / 2 + tie_up : is_outward ? all : 0;
  const u32 rounded = (std::max(exponent - 1, 0) << F.mantissa_bits) + ((significand + increment) >> dropped);
  const bool may_be_infinite = !saturates & (is_nearest | is_outward | (magnitude == 0x7f800000));
  const u32 result = std::min(magnitude == 0x7f800000 ? ~0u : rounded, F.largest() + may_be_infinite);
  return magnitude > 0x7f800000 ? F.nan() : result | (negative ? F.sign() : 0);
}

// `x + error` as a float that is odd if it is inexact, so that rounding it again is as good as rounding once.
inline float round_to_odd(double x, double error) {
  const float nearest = float(x);
  const double rest = (x - nearest) + error;  // NaN where x is not finite
  const u32 bits = bit_cast<u32>(nearest), is_inexact = (rest < 0) | (rest > 0);
  return bit_cast<float>((bits - (is_inexact & ((rest < 0) != (bits >> 31)))) | is_inexact);
}

// a * b + c in a 16-bit format, rounded once.
template <const Format& F> u32 fused_half(u32 a, u32 b, u32 c) {
  const double product = double(widen<F>(a)) * widen<F>(b), addend = widen<F>(c);
  const double sum = product + addend, part = sum - product;
  return narrow<F>(round_to_odd(sum, (product - (sum - part)) + (addend - part)), kNearest, false);
}

}  // namespace ptx
