// cvt: between integers, between floats, and from one to the other.
#pragma once
#include "half.h"

namespace ptx::conversion {

constexpr string_view kTypes = "u8 s8 u16 s16 u32 s32 u64 s64 f32 f64 f16 f16x2 bf16 bf16x2 tf32 e4m3x2 e5m2x2";

template <class To, class From> To convert(From a) { return To(a); }
template <class T> T shorten(T a, u32 spare) { return T(u32(a) << spare) >> spare; }
template <class T> T clamp(T a, T low, T high) { return std::min(std::max(a, low), high); }
inline float to_single(double a) { return canonical(float(a)); }
inline float to_odd_single(double a) { return round_to_odd(a, 0); }

// A 64-bit integer as a double that is odd if it is inexact.
template <class T> double to_odd_double(T a) {
  const u64 magnitude = a < 0 ? -u64(a) : a;
  const u64 kept = magnitude >> 53 ? (magnitude & ~u64(2047)) | (magnitude & 2047 ? 2048 : 0) : magnitude;
  return a < 0 ? -double(kept) : double(kept);
}

template <class T> T round_to_integer(T a, u32 rounding) {
  return canonical(rounding == kNearest      ? std::rint(a)
                   : rounding == kTowardZero ? std::trunc(a)
                   : rounding == kDown       ? std::floor(a)
                                             : std::ceil(a));
}

// A whole number in a double, saturated to an integer type.
inline u64 to_long(double a, u32 is_signed, u64 for_nan) {
  if (a != a) return for_nan;
  if (is_signed) return a >= 0x1p63 ? INT64_MAX : a <= -0x1p63 ? INT64_MIN : s64(a);
  return a >= 0x1p64 ? ~u64(0) : a <= 0 ? 0 : u64(a);
}

inline u32 to_word(double a, double low, double high, u32 for_nan) {
  const double limited = clamp(a == a ? a : 0, low, high);
  return a != a ? for_nan : u32(s32(limited >= 0x1p31 ? limited - 0x1p32 : limited));
}

inline bool is_float(Type type) { return type.kind == 'f' || type.kind == 'h'; }
inline s64 lowest(Type type) { return type.is_signed() ? ~bits::low_bits(type.bits - 1) : 0; }
inline u64 highest(Type type) { return bits::low_bits(type.bits - type.is_signed()); }

// An integer of `type`, extended to fill 32 or 64 bits.
inline Operand extend(Form& f, Operand a, Type type, bool to_wide) {
  if (type.bits < 32) a = f.compute(BY_SIGN(type, shorten, 32), {a, f.constant(32 - type.bits)}, Arithmetic::kModular);
  if (a.is_wide || !to_wide) return a;
  return f.compute(type.is_signed() ? op<sign_extend> : op<zero_extend>, {a}, Arithmetic::kCopy, type.is_signed());
}

inline void integer_result(Form& f, Operand a, Type type) {
  f.result(extend(f, a, type, f.any_output(f.term(0), type).is_wide));
}

inline void between_integers(Form& f, Type to, Type from) {
  const bool saturates = f.take("sat");
  Operand a = extend(f, f.input(1, from), from, to.bits == 64 || saturates);
  if (saturates) {
    const Operand low = f.constant(from.is_signed() ? lowest(to) : 0, true),
                  high = f.constant(std::min(highest(to), highest(from)), true);
    a = f.compute(BY_SIGN(from, clamp, 64), {a, low, high});
  }
  integer_result(f, a.is_wide && to.bits < 64 ? f.compute(op<low_word>, {a}, Arithmetic::kCopy) : a, to);
}

// The value or values of a float operand, in float32 or float64, the upper one first.
inline vector<Operand> read_floats(Form& f, Type from, bool flushes) {
  const Operand a = f.input(1, from);
  if (from.kind == 'f') return {from == "f32" && flushes ? f.compute(op<flush>, {a}) : a};
  if (from == "tf32") f.refuse();
  const Elementwise functions[] = {op<half::widen_at<kHalf>>, op<half::widen_at<kBrain>>, op<half::widen_at<kE4M3>>,
                                   op<half::widen_at<kE5M2>>};
  const Elementwise widen = functions[index_among(from.name.substr(0, from.name.find('x')), "f16 bf16 e4m3 e5m2")];
  vector<Operand> values;
  for (int i = from.is_pair(); i >= 0; --i) values.push_back(f.compute(widen, {a, f.constant(i * from.bits / 2)}));
  return values;
}

inline Operand as_double(Form& f, Operand a) { return a.is_wide ? a : f.compute(op<convert<double, float>>, {a}); }

inline Operand whole_number(Form& f, Operand a, int rounding) {
  return f.compute(a.is_wide ? op<round_to_integer<double>> : op<round_to_integer<float>>, {a, f.constant(rounding)});
}

constexpr string_view kIntegerRoundings = "rni rzi rmi rpi";

inline void float_to_integer(Form& f, Type to, Type from) {
  if (from.is_pair()) f.refuse();
  f.take("sat");  // it always saturates
  const Operand read = read_floats(f, from, f.take("ftz"))[0],
                a = as_double(f, whole_number(f, read, f.required(kIntegerRoundings)));
  const u64 for_nan = from == "f64" || to.bits == 64 ? u64(1) << (to.bits - 1) : 0;
  if (to.bits == 64)
    return f.result(f.compute(op<to_long>, {a, f.constant(to.is_signed()), f.constant(for_nan, true)}));
  const Operand low = f.constant(bit_cast<u64>(double(lowest(to))), true),
                high = f.constant(bit_cast<u64>(double(highest(to))), true);
  integer_result(f, f.compute(op<to_word>, {a, low, high, f.constant(for_nan)}), to);
}

// A float32 or float64 value rounded to a narrower format.
inline Operand narrowed(Form& f, Operand a, Type to, int rounding, bool is_finite) {
  if (a.is_wide) a = f.compute(op<to_odd_single>, {a});
  const Elementwise functions[] = {op<narrow<kHalf>>, op<narrow<kBrain>>, op<narrow<kE4M3>>, op<narrow<kE5M2>>,
                                   op<narrow<kTensorFloat>>};
  const int format = index_among(to.name.substr(0, to.name.find('x')), "f16 bf16 e4m3 e5m2 tf32");
  a = f.compute(functions[format], {a, f.constant(rounding), f.constant(is_finite)});
  return to == "tf32" ? f.compute(op<bits::shift_left<u32>>, {a, f.constant(13)}) : a;
}

inline void integer_to_float(Form& f, Type to, Type from) {
  if (to.is_pair() || to == "tf32") f.refuse();
  const int rounding = f.required(floating::kRoundings);
  const bool saturates = f.take("sat");
  f.take("ftz");  // no integer is subnormal
  Operand a = extend(f, f.input(1, from), from, to.kind == 'h' || from == "u32");
  const bool is_unsigned_long = from == "u64";
  if (to.kind == 'h') {
    a = f.compute(is_unsigned_long ? op<to_odd_double<u64>> : op<to_odd_double<s64>>, {a});
    return f.result(narrowed(f, saturates ? f.compute(op<floating::saturate<double>>, {a}) : a, to, rounding, false));
  }
  const Elementwise functions[2][3] = {{op<convert<float, s32>>, op<convert<float, s64>>, op<convert<float, u64>>},
                                       {op<convert<double, s32>>, op<convert<double, s64>>, op<convert<double, u64>>}};
  a = f.compute(functions[to.bits == 64][a.is_wide + is_unsigned_long], {a});
  floating::round_last(f, rounding);
  f.result(saturates ? f.compute(BY_FLOAT(to, floating::saturate), {a}) : a);
}

inline void between_floats(Form& f, Type to, Type from) {
  const bool flushes = f.take("ftz"), saturates = f.take("sat"), rectifies = f.take("relu"),
             is_finite = f.take("satfinite");
  const int whole = to.name == from.name ? f.optional(kIntegerRoundings) : -1;
  const int rounding = std::max(f.optional(to == "tf32" ? "rn rz - - rna" : floating::kRoundings), 0);
  vector<Operand> values = read_floats(f, from, flushes);
  if (to.is_pair() && from == "f32") values.push_back(f.input(2, from));
  if (values.size() != 1u + to.is_pair() || (to.name[0] == 'e' && !is_finite) || (to.kind == 'f' && is_finite))
    f.refuse();
  for (Operand& a : values) {
    if (whole >= 0) a = whole_number(f, a, whole);
    if (saturates) a = f.compute(a.is_wide ? op<floating::saturate<double>> : op<floating::saturate<float>>, {a});
    if (rectifies) a = f.compute(op<half::rectify>, {a});
    if (to.kind == 'h') {
      a = narrowed(f, a, to, rounding, is_finite);
    } else if (to == "f64") {
      a = as_double(f, a);
    } else {
      if (a.is_wide) a = f.compute(op<to_single>, {a}), floating::round_last(f, rounding);
      if (flushes) a = f.compute(op<flush>, {a});
    }
  }
  f.result(to.is_pair() ? f.combine(op<bits::join_fields>, {values[1], values[0], f.constant(to.bits / 2)})
                        : values[0]);
}

// cvt.pack: two integers, each saturated, below the shifted third.
inline void pack_integers(Form& f) {
  f.required("sat");
  const int kind = f.required("u16 s16 u8 s8 u4 s4 u2 s2"), width = 16 >> kind / 2;
  const Type type{"", width, kind % 2 ? 's' : 'u'};
  f.required("s32");
  Operand value = width < 16 ? (f.required("b32"), f.input(3, kB32)) : f.constant(0);
  for (int i : {1, 2}) {
    const Operand limited =
        f.compute(op<clamp<s32>>, {f.input(i, kB32), f.constant(lowest(type)), f.constant(highest(type))});
    value = f.combine(op<bits::join_fields>, {limited, value, f.constant(width)});
  }
  f.result(value);
}

inline void decode_cvt(Form& f) {
  if (f.take("pack")) return pack_integers(f);
  const Type to = f.type(kTypes), from = f.type(kTypes);
  if (is_float(to)) return is_float(from) ? between_floats(f, to, from) : integer_to_float(f, to, from);
  is_float(from) ? float_to_integer(f, to, from) : between_integers(f, to, from);
}

}  // namespace ptx::conversion
