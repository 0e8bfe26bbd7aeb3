// Arithmetic in float32 and float64.
//
// An approximate instruction is given an error within the bound that the PTX manual states, so that code which needs
// more than that bound fails here too. The error is unbiased, and is not a card's own.
#pragma once
#include <cfenv>

#include "../form.h"
#include "../numbers.h"

namespace ptx::floating {

template <class T> T add(T a, T b) { return canonical(a + b); }
template <class T> T subtract(T a, T b) { return canonical(a - b); }
template <class T> T multiply(T a, T b) { return canonical(a * b); }
template <class T> T divide(T a, T b) { return canonical(a / b); }
template <class T> T fused(T a, T b, T c) { return canonical(std::fma(a, b, c)); }
template <class T> T root(T a) { return canonical(std::sqrt(a)); }
template <class T> T absolute(T a) { return canonical(std::fabs(a)); }
template <class T> T negate(T a) { return canonical(-a); }
template <class T> T copy_sign(T a, T b) { return std::copysign(b, a); }
template <class T> T saturate(T a) { return a > 0 ? std::min<T>(a, 1) : 0; }

// -0 is less than +0. A NaN gives way to the other operand, unless `keeps_nan`.
template <class T> T extreme(T a, T b, u32 is_maximum, u32 keeps_nan) {
  using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
  const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
  const T ordered = a == b ? bit_cast<T>(is_maximum ? x & y : x | y) : (a > b) == bool(is_maximum) ? a : b;
  return canonical(a != a ? (keeps_nan ? a : b) : b != b ? (keeps_nan ? b : a) : ordered);
}

// For .xorsign: `value` gains the bit `sign` of a ^ b, unless its bits below that exceed `infinity`, as a NaN's do.
inline u32 with_product_sign(u32 value, u32 a, u32 b, u32 sign, u32 infinity) {
  return value | ((value & (sign - 1)) > infinity ? 0 : (a ^ b) & sign);
}

// `kinds` has bits for zero, subnormal, normal, infinite and NaN.
template <class T> u32 is_kind(T a, u32 kinds) {
  return kinds >> (a != a ? 4 : std::isinf(a) ? 3 : std::isnormal(a) ? 2 : a != 0) & 1;
}

// `x` to the nearest float whose last `dropped` bits are zero. Subnormal and infinite values stay.
inline float coarsen(double x, int dropped) {
  const float nearest = float(x);
  const int low = 29 + dropped;  // of the double's bits
  const float coarse = float(bit_cast<double>((bit_cast<u64>(x) + (u64(1) << low >> 1)) >> low << low));
  return (bit_cast<u32>(nearest) >> 23 & 255) - 1 < 253 ? coarse : canonical(nearest);
}

inline float to_multiple(double x, double step) { return canonical(float(std::rint(x / step) * step)); }

inline float approximate_exp2(float a) {
  const double x = a > 129 ? 129 : a < -160 ? -160 : a, whole = std::rint(x), t = (x - whole) * M_LN2;
  double power = 1;
  for (int n = 10; n; --n) power = 1 + power * t * (1.0 / n);
  return coarsen(power * bit_cast<double>(bit_cast<u64>(whole + (0x1p52 + 1023)) << 52), 1);
}

inline float approximate_log2(float a) {
  const double exact = std::log2(double(a));
  return std::fabs(exact) < 1 ? to_multiple(exact, 0x1p-22) : coarsen(exact, 1);
}

// The angle becomes a float32 count of turns first, so the error grows with it.
inline double reduced(float a) { return double(float(a * (0.5 / M_PI))) * (2 * M_PI); }
inline float approximate_sin(float a) { return to_multiple(std::sin(reduced(a)), 0x1p-21); }
inline float approximate_cos(float a) { return to_multiple(std::cos(reduced(a)), 0x1p-21); }
inline float approximate_tanh(float a) { return coarsen(std::tanh(double(a)), 12); }
inline float approximate_root(float a) { return coarsen(std::sqrt(double(a)), 1); }
inline float approximate_inverse_root(float a) { return coarsen(1 / std::sqrt(double(a)), 1); }
inline float approximate_inverse(float a) { return coarsen(1 / double(a), 1); }

inline float approximate_divide(float a, float b) {
  const float scale = std::fabs(b) < 0x1p-126f ? 0x1p24f : 1;
  return canonical(a * scale * flush(1 / (b * scale)));
}

inline float divide_full_range(float a, float b) {
  const double scale = std::fabs(b) > 0x1p126f ? 0x1p-32 : std::fabs(b) < 0x1p-126f ? 0x1p32 : 1;
  return canonical(float(a * scale * float(1 / (b * scale))));
}

inline double inverse_root(double a) { return 1 / std::sqrt(a); }

// rcp and rsqrt with .approx.ftz.f64 use and give the upper 32 bits alone.
inline double upper_word(double a) {
  const u64 bits = bit_cast<u64>(a);
  return bit_cast<double>(a != a ? u64(0x7fffffff) << 32
                                 : bits & u64(bits >> 52 & 2047 ? 0xffffffff : 0x80000000) << 32);
}

template <auto F, class... Floats> float flushed(Floats... operands) { return flush(F(flush(operands)...)); }

inline void run_rounded(Warp& warp, const Instruction& instruction) {
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(kModes[instruction.mode[0]]);
  instruction.inner(warp, instruction);
  std::fesetround(FE_TONEAREST);
}

constexpr string_view kRoundings = "rn rz rm rp";

// Make the last instruction round in this way.
inline void round_last(Form& f, int rounding) {
  if (rounding <= int(kNearest)) return;
  Instruction& last = f.last();
  last.inner = last.run, last.run = run_rounded, last.mode[0] = rounding;
}

// The modifiers and operands that most float instructions share.
struct FloatForm {
  Form& f;
  const Type type = f.type("f32 f64");
  const bool is_single = type.bits == 32, flushes = is_single && f.take("ftz");

  Operand flushed(Operand value) { return flushes ? f.compute(op<flush>, {value}) : value; }
  Operand input(size_t index) { return flushed(f.input(index, type)); }
  Operand one() { return f.constant(is_single ? bit_cast<u32>(1.0f) : bit_cast<u64>(1.0), !is_single); }
};

inline void decode_arithmetic(Form& f) {  // add, sub, mul, fma, mad
  FloatForm form{f};
  const int which = index_among(f.opcode, "add sub mul"),
            rounding = which < 0 ? f.required(kRoundings) : f.optional(kRoundings);
  const Type type = form.type;
  const Operand a = f.input(1, type), b = f.input(2, type);
  Operand value;
  if (which < 0) {
    const Elementwise flushing = op<flushed<fused<float>, float, float, float>>;
    value = f.compute(form.flushes ? flushing : BY_FLOAT(type, fused), {a, b, f.input(3, type)});
  } else {
    const Elementwise plain[] = {BY_FLOAT(type, add), BY_FLOAT(type, subtract), BY_FLOAT(type, multiply)};
    const Elementwise flushing[] = {op<flushed<add<float>, float, float>>, op<flushed<subtract<float>, float, float>>,
                                    op<flushed<multiply<float>, float, float>>};
    value = f.compute((form.flushes ? flushing : plain)[which], {a, b});
  }
  round_last(f, rounding);
  f.result(form.is_single && f.take("sat") ? f.compute(op<saturate<float>>, {value}) : value);
}

inline void decode_divide(Form& f) {  // div, rcp
  FloatForm form{f};
  const bool is_inverse = f.opcode == "rcp";
  const Operand a = is_inverse ? form.one() : form.input(1), b = form.input(is_inverse ? 1 : 2);
  if (!form.is_single && is_inverse && f.take("approx")) {
    f.required("ftz");
    return f.result(f.compute(op<upper_word>, {f.compute(op<divide<double>>, {a, f.compute(op<upper_word>, {b})})}));
  }
  if (is_inverse && f.take("approx")) return f.result(form.flushed(f.compute(op<approximate_inverse>, {b})));
  if (const int kind = form.is_single && !is_inverse ? f.optional("approx full") : -1; kind >= 0)
    return f.result(form.flushed(f.compute(kind ? op<divide_full_range> : op<approximate_divide>, {a, b})));
  const Operand value = f.compute(BY_FLOAT(form.type, divide), {a, b});
  round_last(f, f.required(kRoundings));
  f.result(form.flushed(value));
}

inline void decode_function(Form& f) {  // sqrt, rsqrt, ex2, lg2, sin, cos, tanh
  FloatForm form{f};
  const Operand a = form.input(1);
  if (f.opcode == "sqrt" && !f.has("approx")) {
    const Operand value = f.compute(BY_FLOAT(form.type, root), {a});
    round_last(f, f.required(kRoundings));
    return f.result(value);
  }
  f.required("approx");
  if (!form.is_single) {
    if (f.opcode != "rsqrt") f.refuse();
    if (!f.take("ftz")) return f.result(f.compute(op<inverse_root>, {a}));
    return f.result(f.compute(op<upper_word>, {f.compute(op<inverse_root>, {f.compute(op<upper_word>, {a})})}));
  }
  const Elementwise functions[] = {op<approximate_root>, op<approximate_inverse_root>, op<approximate_exp2>,
                                   op<approximate_log2>, op<approximate_sin>,          op<approximate_cos>,
                                   op<approximate_tanh>};
  f.result(form.flushed(f.compute(functions[index_among(f.opcode, "sqrt rsqrt ex2 lg2 sin cos tanh")], {a})));
}

inline void decode_extreme(Form& f) {  // min, max
  FloatForm form{f};
  const Operand is_maximum = f.constant(f.opcode == "max"), keeps_nan = f.constant(form.is_single && f.take("NaN"));
  const Operand a = form.input(1), b = form.input(2);
  if (!form.is_single || !f.take("xorsign"))
    return f.result(f.compute(BY_FLOAT(form.type, extreme), {a, b, is_maximum, keeps_nan}));
  f.required("abs");
  const Operand value = f.compute(op<extreme<float>>, {f.compute(op<absolute<float>>, {a}),
                                                       f.compute(op<absolute<float>>, {b}), is_maximum, keeps_nan});
  f.result(f.compute(op<with_product_sign>, {value, a, b, f.constant(0x80000000), f.constant(0x7f800000)}));
}

inline void decode_sign(Form& f) {  // abs, neg
  FloatForm form{f};
  f.result(f.compute(f.opcode == "abs" ? BY_FLOAT(form.type, absolute) : BY_FLOAT(form.type, negate), {form.input(1)}));
}

inline void decode_copysign(Form& f) {
  const Type type = f.type("f32 f64");
  f.result(f.compute(BY_FLOAT(type, copy_sign), {f.input(1, type), f.input(2, type)}));
}

inline void decode_testp(Form& f) {
  constexpr u32 kKinds[] = {0b00111, 0b01000, 0b01111, 0b10000, 0b00101, 0b00010};  // zero counts as normal
  const u32 kinds = kKinds[f.required("finite infinite number notanumber normal subnormal")];
  const Type type = f.type("f32 f64");
  f.result(f.compute(BY_FLOAT(type, is_kind), {f.input(1, type), f.constant(kinds)}));
}

}  // namespace ptx::floating
