// Arithmetic in float16 and bfloat16, on one value or on a pair.
#pragma once
#include "bits.h"
#include "floating.h"

namespace ptx::half {

constexpr string_view kTypes = "f16 f16x2 bf16 bf16x2";

template <const Format& F> float widen_at(u32 bits, u32 shift) { return widen<F>(bits >> shift); }

template <const Format& F> u32 fused_pair(u32 a, u32 b, u32 c) {
  return fused_half<F>(a, b, c) | fused_half<F>(a >> 16, b >> 16, c >> 16) << 16;
}

inline u32 flush_pair(u32 a, u32 exponent) {
  return a & (0x80008000 | (a & exponent ? 0xffff : 0) | (a >> 16 & exponent ? 0xffff0000 : 0));
}

inline float rectify(float a) { return a > 0 || a != a ? a : 0; }

// A type of 16-bit floats, or of pairs of them.
struct Halves {
  Form& f;
  const Type type;
  const bool flushes = f.take("ftz"), is_brain = type.name[0] == 'b';
  const int count = type.is_pair() ? 2 : 1;

  u32 infinity() const { return (is_brain ? kBrain : kHalf).infinity(); }
  Operand both(u32 bits) { return f.constant(bits * 0x10001); }
  Operand flushed(Operand a) { return flushes ? f.compute(op<flush_pair>, {a, f.constant(infinity())}) : a; }
  Operand input(size_t index) { return flushed(f.input(index, type)); }
  Operand wide(Operand a, int index) {
    return f.compute(is_brain ? op<widen_at<kBrain>> : op<widen_at<kHalf>>, {a, f.constant(16 * index)});
  }

  // Each half of the result is `compute(index)`, rounded from float32.
  template <class Compute> Operand map(Compute compute) {
    Operand parts[2];
    for (int i = 0; i < count; ++i)
      parts[i] = f.compute(is_brain ? op<narrow<kBrain>> : op<narrow<kHalf>>,
                           {compute(i), f.constant(kNearest), f.constant(0)});
    return count == 1 ? parts[0] : f.combine(op<bits::join_fields>, {parts[0], parts[1], f.constant(16)});
  }

  Operand map(const Elementwise& function, Operand a) {
    return map([&](int i) { return f.compute(function, {wide(a, i)}); });
  }
};

inline void decode_arithmetic(Form& f) {  // add, sub, mul, fma
  Halves halves{f, f.type(kTypes)};
  const bool is_fused = f.opcode == "fma";
  if (!f.take("rn") && is_fused) f.refuse();
  Operand a = halves.input(1), b = halves.input(2), c = halves.both(0x8000);  // adding -0 changes nothing
  const u32 one = halves.is_brain ? 0x3f80 : 0x3c00;
  if (is_fused) c = halves.input(3);
  else if (f.opcode != "mul") c = a, a = halves.both(f.opcode == "add" ? one : one | 0x8000);
  const Elementwise functions[2][2] = {{op<fused_half<kHalf>>, op<fused_pair<kHalf>>},
                                       {op<fused_half<kBrain>>, op<fused_pair<kBrain>>}};
  Operand value = halves.flushed(f.compute(functions[halves.is_brain][halves.count - 1], {a, b, c}));
  if (f.take("sat")) value = halves.map(op<floating::saturate<float>>, value);
  else if (is_fused && f.take("relu")) value = halves.map(op<rectify>, value);
  f.result(value);
}

inline void decode_extreme(Form& f) {  // min, max
  Halves halves{f, f.type(kTypes)};
  const Operand a = halves.input(1), b = halves.input(2);
  const Operand is_maximum = f.constant(f.opcode == "max"), keeps_nan = f.constant(f.take("NaN"));
  const bool of_magnitudes = f.take("xorsign");
  if (of_magnitudes) f.required("abs");
  const auto compared = [&](Operand x) {
    return of_magnitudes ? f.compute(op<bits::bit_and<u32>>, {x, halves.both(0x7fff)}) : x;
  };
  const Operand x = compared(a), y = compared(b);
  Operand value = halves.map([&](int i) {
    return f.compute(op<floating::extreme<float>>, {halves.wide(x, i), halves.wide(y, i), is_maximum, keeps_nan});
  });
  for (int shift = 0; of_magnitudes && shift < 16 * halves.count; shift += 16)
    value = f.compute(op<floating::with_product_sign>,
                      {value, a, b, f.constant(0x8000u << shift), f.constant(((halves.infinity() + 1) << shift) - 1)});
  f.result(value);
}

inline void decode_sign(Form& f) {  // abs, neg
  Halves halves{f, f.type(kTypes)};
  const bool is_absolute = f.opcode == "abs";
  f.result(f.compute(is_absolute ? op<bits::bit_and<u32>> : op<bit_xor<u32>>,
                     {halves.input(1), halves.both(0x8000 - is_absolute)}));
}

inline void decode_function(Form& f) {  // ex2, tanh
  Halves halves{f, f.type(kTypes)};
  f.required("approx");
  f.result(halves.flushed(halves.map(
      f.opcode == "ex2" ? op<floating::approximate_exp2> : op<floating::approximate_tanh>, halves.input(1))));
}

}  // namespace ptx::half
