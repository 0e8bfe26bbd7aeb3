// Logic, shifts, bit fields, and moves.
#pragma once
#include "../form.h"

namespace ptx::bits {

template <class T> constexpr u32 kWidth = 8 * sizeof(T);

template <class T> T bit_and(T a, T b) { return a & b; }
template <class T> T bit_or(T a, T b) { return a | b; }
template <class T> T is_zero(T a, T mask) { return !(a & mask); }
template <class T> T shift_left(T a, u32 count) { return count < kWidth<T> ? a << count : 0; }
template <class T> T shift_right(T a, u32 count) { return count < kWidth<T> ? a >> count : a >> (kWidth<T> - 1) >> 1; }
template <class T> u32 population(T a) { return __builtin_popcountll(a); }
template <class T> u32 leading_zeros(T a) { return a ? __builtin_clzll(a) - (64 - kWidth<T>) : kWidth<T>; }
inline u64 low_bits(u32 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }

template <class T> T reverse(T a) {
  T reversed = 0;
  for (u32 i = 0; i < kWidth<T>; ++i) reversed |= (a >> i & 1) << (kWidth<T> - 1 - i);
  return reversed;
}

template <class T> u32 find_highest(T a, u32 as_shift) {
  const u64 bits = a < 0 ? ~a : a;
  if (!bits) return ~0u;
  const u32 place = 63 - __builtin_clzll(bits);
  return as_shift ? kWidth<T> - 1 - place : place;
}

// The place of the `offset`th set bit from `base`, upwards or, if negative, downwards.
inline u32 find_nth(u32 mask, u32 base, s32 offset) {
  if (!offset) return base < 32 && mask >> base & 1 ? base : ~0u;
  for (s64 left = std::abs(s64(offset)); base < 32; base += offset < 0 ? -1 : 1)
    if (mask >> base & 1 && !--left) return base;
  return ~0u;
}

template <class T> T extract_field(T a, u32 start, u32 length) {
  start &= 255, length &= 255;
  if (!length) return 0;
  const T shifted = shift_right(a, start);
  const u32 spare = kWidth<T> - std::min(length, kWidth<T>);
  return T(u64(shifted) << spare) >> spare;
}

template <class T> T insert_field(T a, T b, u32 start, u32 length) {
  const T mask = shift_left<T>(low_bits(length & 255), start & 255);
  return (b & ~mask) | (shift_left(a, start & 255) & mask);
}

inline u32 limited(u32 count, u32 clamps) { return clamps ? std::min(count, 32u) : count & 31; }
inline u32 bit_mask(u32 start, u32 length, u32 clamps) {
  return low_bits(limited(length, clamps)) << limited(start, clamps);
}
template <class T> T extend_field(T a, u32 length, u32 clamps) {
  return extract_field<T>(a, 0, limited(length, clamps));
}
inline u64 join_words(u32 low, u32 high) { return low | u64(high) << 32; }
inline u32 join_fields(u32 low, u32 high, u32 width) { return (low & ((1u << width) - 1)) | high << width; }
inline u32 field_of_long(u64 a, u32 start) { return a >> start; }

inline u32 funnel_shift(u32 low, u32 high, u32 count, u32 is_right, u32 clamps) {
  return join_words(low, high) >> (is_right ? limited(count, clamps) : 32 - limited(count, clamps));
}

inline u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; ++i) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -(table >> i & 1);
  return result;
}

inline u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i, byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

// The selectors that a mode of prmt stands for. `table` has four sets of them.
inline u32 selectors_of_mode(u64 table, u32 c) { return table >> 16 * (c & 3); }

inline void decode_logic(Form& f) {  // and, or, xor, not, cnot
  const Type type = f.type("pred b16 b32 b64");
  const Operand a = f.input(1, type), ones = f.constant(low_bits(type.bits), a.is_wide);
  if (f.opcode == "not") return f.result(f.compute(BY_WIDTH(type, bit_xor), {a, ones}, Arithmetic::kModular));
  if (f.opcode == "cnot") return f.result(f.compute(BY_WIDTH(type, is_zero), {a, ones}));
  const Operand b = f.input(2, type);
  if (f.opcode == "xor") return f.result(f.compute(BY_WIDTH(type, bit_xor), {a, b}, Arithmetic::kModular));
  if (f.opcode == "and") return f.result(f.combine(BY_WIDTH(type, bit_and), {a, b}));
  f.result(f.combine(BY_WIDTH(type, bit_or), {a, b}, type.bits >= 32 ? Arithmetic::kOr : Arithmetic::kNone));
}

inline void decode_shift(Form& f) {  // shl, shr
  const bool is_left = f.opcode == "shl";
  const Type type = f.type(is_left ? "b16 b32 b64" : "b16 b32 b64 u16 u32 u64 s16 s32 s64");
  const Operand a = f.input(1, type), count = f.input(2, kB32);
  if (!is_left)
    return f.result(f.compute(BY_INTEGER(type, shift_right), {a, count}, Arithmetic::kModular, type.is_signed()));
  f.result(f.compute(BY_WIDTH(type, shift_left), {a, count}, type.bits == 16 ? Arithmetic::kNone : Arithmetic::kShift,
                     true));
}

inline void decode_funnel_shift(Form& f) {
  const Operand is_right = f.constant(f.required("l r")), clamps = f.constant(f.required("wrap clamp"));
  f.required("b32");
  f.result(f.combine(op<funnel_shift>, {f.input(1, kB32), f.input(2, kB32), f.input(3, kB32), is_right, clamps}));
}

inline void decode_count(Form& f) {  // popc, clz, brev
  const Type type = f.type("b32 b64");
  const Elementwise function = f.opcode == "popc"  ? BY_WIDTH(type, population)
                               : f.opcode == "clz" ? BY_WIDTH(type, leading_zeros)
                                                   : BY_WIDTH(type, reverse);
  f.result(f.compute(function, {f.input(1, type)}));
}

inline void decode_bfind(Form& f) {
  const Type type = f.type("u32 s32 u64 s64");
  const Elementwise function = type.bits == 64 ? BY_SIGN(type, find_highest, 64) : BY_SIGN(type, find_highest, 32);
  f.result(f.compute(function, {f.input(1, type), f.constant(f.take("shiftamt"))}));
}

inline void decode_bfe(Form& f) {
  const Type type = f.type("u32 s32 u64 s64");
  const Elementwise function = type.bits == 64 ? BY_SIGN(type, extract_field, 64) : BY_SIGN(type, extract_field, 32);
  f.result(f.compute(function, {f.input(1, type), f.input(2, kB32), f.input(3, kB32)}, Arithmetic::kModular));
}

inline void decode_bfi(Form& f) {
  const Type type = f.type("b32 b64");
  f.result(f.combine(BY_WIDTH(type, insert_field),
                     {f.input(1, type), f.input(2, type), f.input(3, kB32), f.input(4, kB32)}));
}

inline void decode_mask(Form& f) {  // bmsk, szext
  const Type type = f.type(f.opcode == "bmsk" ? "b32" : "u32 s32");
  const Elementwise function = f.opcode == "bmsk" ? op<bit_mask> : BY_SIGN(type, extend_field, 32);
  f.result(f.compute(function, {f.input(1, type), f.input(2, type), f.constant(f.required("wrap clamp"))}));
}

inline void decode_three_words(Form& f) {  // lop3, prmt, fns
  f.required("b32");
  constexpr u64 kModes[] = {0x6543'5432'4321'3210, 0x0123'7012'6701'5670, 0x3333'2222'1111'0000,
                            0x3333'3222'3211'3210, 0x3210'2210'1110'0000, 0x3232'1010'3232'1010};
  const int mode = f.opcode == "prmt" ? f.optional("f4e b4e rc8 ecl ecr rc16") : -1;
  const Operand a = f.input(1, kB32), b = f.input(2, kB32), given = f.input(3, kB32);
  const Operand c = mode < 0 ? given : f.compute(op<selectors_of_mode>, {f.constant(kModes[mode], true), given});
  if (f.opcode == "lop3") return f.result(f.combine(op<look_up>, {a, b, c, f.input(4, kB32)}));
  f.result(f.combine(f.opcode == "prmt" ? op<permute> : op<find_nth>, {a, b, c}));
}

inline Operand pack(Form& f, const Term* const* items, size_t count, int bits) {
  if (count == 1) return f.input(**items, Type{"", bits, 'b'});
  const Operand low = pack(f, items, count / 2, bits / 2), high = pack(f, items + count / 2, count / 2, bits / 2);
  return bits == 64 ? f.combine(op<join_words>, {low, high})
                    : f.combine(op<join_fields>, {low, high, f.constant(bits / 2)});
}

inline void read_clock(Warp& warp, const Instruction& instruction) {
  const u64 time = u64(++warp.launch->now) << 10;
  for (int lane : Lanes{warp.active}) warp.set(instruction.operands[0], lane, time);
}

inline void decode_mov(Form& f) {
  const Type type = f.type("pred b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64");
  const bool unpacks = f.term(0).kind == Term::kList;
  const vector<const Term*> items = f.items(unpacks ? 0 : 1, 0);
  if (items.size() == 3 || items.size() > 4 || (items.size() > 1 && type.bits < 8 * int(items.size()))) f.refuse();
  if (index_among(f.term(1).name, "%clock %clock64 %globaltimer") >= 0)
    return void(f.emit(read_clock, Flow::kOther, {f.output(f.term(0), type)}, {}));
  if (!unpacks && items.size() == 1) return f.result(f.input(*items[0], type));
  if (!unpacks) return f.result(pack(f, items.data(), items.size(), type.bits));
  const Operand whole = f.input(1, type);
  for (size_t i = 0; i < items.size(); ++i) {
    const Operand start = f.constant(i * type.bits / items.size());
    const Operand part =
        f.compute(whole.is_wide ? op<field_of_long> : op<shift_right<u32>>, {whole, start}, Arithmetic::kModular);
    f.assign(f.output(*items[i], kB32), part);
  }
}

}  // namespace ptx::bits
