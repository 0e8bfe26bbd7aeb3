// Integer arithmetic.
#pragma once
#include <limits>

#include "../form.h"

namespace ptx::integer {

constexpr string_view kTypes = "s16 u16 s32 u32 s64 u64";

template <class T> using Wider =
    std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                       std::conditional_t<std::is_signed_v<T>, s64, u64>>;

template <class T> T add(T a, T b) { return a + b; }
template <class T> T subtract(T a, T b) { return a - b; }
template <class T> T multiply_add(T a, T b, T c) { return a * b + c; }
template <class T> T multiply_high(T a, T b) { return Wider<T>(a) * b >> 8 * sizeof(T); }
template <class T> u32 multiply_add_short(T a, T b, u32 c) { return u32(a) * u32(b) + c; }
template <class T> u64 multiply_add_long(T a, T b, u64 c) { return Wider<T>(a) * b + c; }
template <class T> T minimum(T a, T b) { return std::min(a, b); }
template <class T> T maximum(T a, T b) { return std::max(a, b); }
template <class T> T absolute(T a) { return a < 0 ? -u64(a) : a; }
template <class T> T distance_add(T a, T b, T c) { return (a < b ? u64(b) - a : u64(a) - b) + c; }
template <class T> u32 is_below(T a, T b) { return a < b; }
inline s32 add_saturating(s32 a, s32 b, s32 sign) { return std::clamp<s64>(a + s64(b) * sign, INT32_MIN, INT32_MAX); }

template <class T, T (*F)(T, T)> u32 each_half(u32 a, u32 b) { return u16(F(a, b)) | u32(F(a >> 16, b >> 16)) << 16; }

// What a division by zero gives is the machine's choice. Here it is all ones.
template <class T> T divide(T a, T b) { return !b ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-u64(a)) : a / b; }
template <class T> T remainder(T a, T b) { return !b ? T(-1) : std::is_signed_v<T> && b == T(-1) ? 0 : a % b; }

template <class T> u32 multiply_24(T a, T b, u32 shift) {
  return Wider<T>(T(u32(a) << 8) >> 8) * (T(u32(b) << 8) >> 8) >> shift;
}

inline s32 field(u32 word, u32 index, u32 bits, bool is_signed) {
  const u32 top = word << (32 - bits * (index + 1));
  return is_signed ? s32(top) >> (32 - bits) : top >> (32 - bits);
}

// The dot product of `count` fields of `a` with as many bytes of `b`, from byte `first`. Bits 0 and 1 of `signs` are
// theirs.
inline u32 dot_product(u32 a, u32 b, u32 c, u32 count, u32 first, u32 signs) {
  for (u32 i = 0; i < count; ++i) c += field(a, i, 32 / count, signs & 1) * field(b, first + i, 8, signs & 2);
  return c;
}

// The distance of each pair of `bits`-bit fields: side by side, or with `adds` summed onto `c`.
inline u32 distances(u32 a, u32 b, u32 c, u32 bits, u32 is_signed, u32 adds) {
  u32 packed = 0;
  for (u32 i = 0; i < 32 / bits; ++i) {
    const u32 distance = std::abs(field(a, i, bits, is_signed) - field(b, i, bits, is_signed));
    packed |= distance << i * bits, c += distance;
  }
  return adds ? c : packed;
}

// a + b or a - b, with the carry flag going in and coming out as asked.
// ptxas subtracts by adding ~b + 1, so a borrow clears the flag. That shows where one chain mixes sums and differences.
inline Operand add_with_carry(Form& f, Type type, Operand a, Operand b, bool subtracts, bool carry_in, bool carry_out) {
  Operand carry = f.constant(0);
  const auto take_step = [&](Operand operand) {
    a = f.compute(BY_WIDTH(type, add), {a, operand});
    carry = f.compute(op<add<u32>>, {carry, f.compute(BY_WIDTH(type, is_below), {a, operand})});
  };
  take_step(subtracts ? f.compute(BY_WIDTH(type, bit_xor), {b, f.constant(~u64(0), b.is_wide)}) : b);
  if (carry_in) take_step(type.bits == 64 ? f.compute(op<zero_extend>, {f.builder.carry()}) : f.builder.carry());
  else if (subtracts) take_step(f.constant(1, b.is_wide));
  if (carry_out) f.assign(f.builder.carry(), carry);
  return a;
}

inline void decode_add(Form& f) {  // add, sub, addc, subc
  if (f.opcode == "add" && f.take("u16x2 s16x2"))
    return f.result(f.compute(op<each_half<u16, add>>, {f.input(1, kB32), f.input(2, kB32)}));
  const bool subtracts = f.opcode[0] == 's', carry_in = f.opcode.size() == 4, carry_out = f.take("cc");
  const Type type = f.type(carry_in || carry_out ? "s32 u32 s64 u64" : kTypes);
  const Operand a = f.input(1, type), b = f.input(2, type);
  if (carry_in || carry_out) return f.result(add_with_carry(f, type, a, b, subtracts, carry_in, carry_out));
  if (type == "s32" && f.take("sat"))
    return f.result(f.compute(op<add_saturating>, {a, b, f.constant(subtracts ? -1 : 1)}));
  const Arithmetic kind = type.bits == 16 ? Arithmetic::kNone : subtracts ? Arithmetic::kSubtract : Arithmetic::kAdd;
  f.result(f.compute(subtracts ? BY_WIDTH(type, subtract) : BY_WIDTH(type, add), {a, b}, kind));
}

inline void decode_multiply(Form& f) {  // mul, mad, madc
  enum { kLow, kHigh, kWide };
  const int part = f.required("lo hi wide");
  const bool adds = f.opcode != "mul", carry_in = f.opcode == "madc", carry_out = adds && part != kWide && f.take("cc");
  const Type type = f.type(part == kWide ? "s16 u16 s32 u32" : carry_in || carry_out ? "s32 u32 s64 u64" : kTypes);
  const Type sum = part != kWide ? type : type.bits == 32 ? kB64 : kB32;
  const Operand a = f.input(1, type), b = f.input(2, type), zero = f.constant(0, sum.bits == 64);
  const Operand c = adds ? f.input(3, sum) : zero;
  const Arithmetic kind = type.bits == 16 ? Arithmetic::kNone : Arithmetic::kMultiply;
  if (part == kWide) {
    if (carry_in) f.refuse();
    const Elementwise wide =
        type.bits == 32 ? BY_SIGN(type, multiply_add_long, 32) : BY_SIGN(type, multiply_add_short, 16);
    return f.result(f.compute(wide, {a, b, c}, kind, type.is_signed()));
  }
  if (part == kLow && !carry_in && !carry_out)
    return f.result(f.compute(BY_WIDTH(type, multiply_add), {a, b, c}, kind));
  const Operand product =
      part == kLow ? f.compute(BY_WIDTH(type, multiply_add), {a, b, zero})
                   : f.compute(BY_INTEGER(type, multiply_high), {a, b}, Arithmetic::kModular, type.is_signed());
  if (carry_in || carry_out) return f.result(add_with_carry(f, type, product, c, false, carry_in, carry_out));
  if (adds && type == "s32" && f.take("sat"))
    return f.result(f.compute(op<add_saturating>, {product, c, f.constant(1)}));
  f.result(adds ? f.compute(BY_WIDTH(type, add), {product, c}, Arithmetic::kModular) : product);
}

inline void decode_multiply_24(Form& f) {  // mul24, mad24
  const Operand shift = f.constant(16 * f.required("lo hi"));
  const Type type = f.type("s32 u32");
  const Operand product = f.compute(BY_SIGN(type, multiply_24, 32), {f.input(1, type), f.input(2, type), shift});
  if (f.opcode == "mul24") return f.result(product);
  const Operand c = f.input(3, type);
  f.result(type == "s32" && f.take("sat") ? f.compute(op<add_saturating>, {product, c, f.constant(1)})
                                          : f.compute(op<add<u32>>, {product, c}));
}

inline void decode_divide(Form& f) {  // div, rem
  const Type type = f.type(kTypes);
  const Elementwise function = f.opcode == "div" ? BY_INTEGER(type, divide) : BY_INTEGER(type, remainder);
  f.result(f.compute(function, {f.input(1, type), f.input(2, type)}, Arithmetic::kModular, type.is_signed()));
}

inline Elementwise extreme(Type type, bool is_maximum) {
  if (type == "s16x2") return is_maximum ? op<each_half<s16, maximum>> : op<each_half<s16, minimum>>;
  if (type == "u16x2") return is_maximum ? op<each_half<u16, maximum>> : op<each_half<u16, minimum>>;
  return is_maximum ? BY_INTEGER(type, maximum) : BY_INTEGER(type, minimum);
}

inline void decode_extreme(Form& f) {  // min, max
  const bool rectifies = f.take("relu");
  const Type type = f.type(rectifies ? "s32 s16x2" : "s16 u16 s32 u32 s64 u64 s16x2 u16x2");
  const Operand value = f.compute(extreme(type, f.opcode == "max"), {f.input(1, type), f.input(2, type)},
                                  Arithmetic::kModular, type.is_signed());
  f.result(rectifies ? f.compute(extreme(type, true), {value, f.constant(0)}, Arithmetic::kModular, true) : value);
}

inline void decode_sign(Form& f) {  // abs, neg
  const Type type = f.type("s16 s32 s64");
  const Operand a = f.input(1, type);
  if (f.opcode == "neg")
    return f.result(f.compute(BY_WIDTH(type, subtract), {f.constant(0, a.is_wide), a}, Arithmetic::kSubtract));
  const Elementwise function = type.bits == 64   ? op<absolute<s64>>
                               : type.bits == 32 ? op<absolute<s32>>
                                                 : op<absolute<s16>>;
  f.result(f.compute(function, {a}, Arithmetic::kModular, true));
}

inline void decode_sad(Form& f) {
  const Type type = f.type(kTypes);
  f.result(f.compute(BY_INTEGER(type, distance_add), {f.input(1, type), f.input(2, type), f.input(3, type)}));
}

inline void decode_distances(Form& f) {  // vabsdiff2, vabsdiff4
  const Type type = f.type("u32 s32");
  f.required(type.name), f.required(type.name);
  for (const Term& operand : f.statement.operands)
    if (operand.name.find('.') != string_view::npos) f.refuse();  // a choice of fields
  f.result(f.compute(op<distances>, {f.input(1, type), f.input(2, type), f.input(3, type),
                                     f.constant(f.opcode == "vabsdiff2" ? 16 : 8), f.constant(type.is_signed()),
                                     f.constant(f.take("add"))}));
}

inline void decode_dot_product(Form& f) {  // dp4a, dp2a
  const u32 count = f.opcode == "dp4a" ? 4 : 2, first = count == 2 ? 2 * f.required("lo hi") : 0;
  const u32 a_is_signed = f.required("u32 s32"), signs = a_is_signed | f.required("u32 s32") << 1;
  f.result(f.compute(op<dot_product>, {f.input(1, kB32), f.input(2, kB32), f.input(3, kB32), f.constant(count),
                                       f.constant(first), f.constant(signs)}));
}

}  // namespace ptx::integer
