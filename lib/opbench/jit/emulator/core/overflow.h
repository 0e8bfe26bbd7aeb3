// In a sampled launch: follow 32-bit results that overflowed, and raise a fault when one reaches a global address.
//
// PTX's additions and low multiplications have no sign, so each lane keeps the exact result, and the instruction that
// widens it decides. Masking, shifting right or dividing a wrapped value shows that it wraps on purpose.
#pragma once
#include "addresses.h"

namespace ptx {

constexpr s64 kOnPurpose = INT64_MIN;  // as an excess; it passes to all that is computed from the value
constexpr s64 kWord = s64(1) << 32;

inline Wrap wrap_of(const Warp& warp, Operand operand, int lane) {
  return operand.is_constant ? Wrap{} : warp.wraps[operand.row * kLanes + lane];
}

inline s64 exact_value(const Warp& warp, Operand operand, int lane) {
  const s64 excess = wrap_of(warp, operand, lane).excess;
  return (operand.is_wide ? warp.get(operand, lane) : s32(warp.get(operand, lane))) +
         (excess == kOnPurpose ? 0 : excess);
}

inline s64 limited(__int128 excess) { return std::clamp<__int128>(excess, -(kWord << 28), kWord << 28); }
inline s64 excess_of(__int128 exact) { return limited(exact - s32(u32(exact))); }

template <class Value> __int128 evaluate(const Instruction& instruction, Value value_of) {
  const auto input = [&](size_t i) -> s64 { return i < instruction.inputs() ? value_of(instruction.input(i)) : 0; };
  const __int128 a = input(0), b = input(1);
  switch (instruction.arithmetic) {
    case Arithmetic::kAdd: return a + b;
    case Arithmetic::kSubtract: return a - b;
    case Arithmetic::kMultiply: return a * b + input(2);
    case Arithmetic::kShift: return a * (s64(1) << std::min<u32>(b, 32));
    case Arithmetic::kOr: return a | b;
    default: return a;
  }
}

inline __int128 exact_result(const Warp& warp, const Instruction& instruction, int lane) {
  return evaluate(instruction, [&](Operand input) { return exact_value(warp, input, lane); });
}

// What a 64-bit instruction makes of its inputs as they are.
inline __int128 wrapped_result(const Warp& warp, const Instruction& instruction, int lane) {
  return evaluate(instruction, [&](Operand input) -> s64 {
    const u64 value = warp.get(input, lane);
    return !input.is_wide && instruction.is_signed ? s64(s32(value)) : s64(value);
  });
}

inline Wrap wrap_of_result(const Warp& warp, const Instruction& instruction, int lane) {
  const Arithmetic kind = instruction.arithmetic;
  if (kind == Arithmetic::kNone || kind == Arithmetic::kCompare) return {};
  if (kind == Arithmetic::kSelect) return wrap_of(warp, instruction.input(!warp.get(instruction.input(2), lane)), lane);
  const bool is_wide = instruction.operands[0].is_wide;
  Wrap inherited;
  bool is_large_unsigned = false;
  for (size_t i = 0; i < instruction.inputs(); ++i) {
    const Operand input = instruction.input(i);
    const Wrap wrap = wrap_of(warp, input, lane);
    const s64 exact = exact_value(warp, input, lane);
    const bool is_hash_constant =
        kind == Arithmetic::kMultiply && input.is_constant && !is_wide && exact % 2 && std::abs(exact) >= 1 << 28;
    // An index that wrapped and was then divided, as for a vector load, is still far below zero.
    if (wrap.excess == kOnPurpose && wrap.pc && is_wide && !input.is_wide && instruction.is_signed &&
        exact < -(1 << 24))
      return {kWord, wrap.pc};
    if (wrap.excess == kOnPurpose || is_hash_constant) return {kOnPurpose, wrap.pc};
    const bool is_unsigned = !input.is_wide && !instruction.is_signed && (is_wide || kind == Arithmetic::kModular);
    if (is_unsigned && !input.is_constant && exact < kWord && (wrap.excess || exact < 0)) is_large_unsigned = true;
    else if (wrap.excess) inherited = wrap;
  }
  if (kind == Arithmetic::kModular) return {inherited.excess || is_large_unsigned ? kOnPurpose : 0, inherited.pc};
  if (is_wide && !inherited.excess) return {is_large_unsigned ? kOnPurpose : 0};
  if (is_wide)
    return {limited(exact_result(warp, instruction, lane) - wrapped_result(warp, instruction, lane)), inherited.pc};
  const s64 excess = excess_of(exact_result(warp, instruction, lane));
  return {excess, !excess ? 0 : inherited.excess ? inherited.pc : warp.pc};
}

inline void require_exact(const Warp& warp, Operand base, int lane) {
  const Wrap wrap = wrap_of(warp, base, lane);
  const u64 address = warp.get(base, lane);
  if (!wrap.excess || wrap.excess == kOnPurpose || address >> 56) return;
  const Span meant = nearest_span(*warp.launch, Space::kGlobal, address + wrap.excess);
  fault(warp, lane,
        {"32-bit overflow: an integer wraps", at_line(*warp.launch, wrap.pc), ", and becomes an offset into ",
         meant.label},
        Error::kOverflow);
}

// Call it before the instruction runs.
[[gnu::noinline]] inline void propagate_overflow(Warp& warp, const Instruction& instruction) {
  for (int lane : Lanes{warp.active}) {
    if (instruction.has_address() && instruction.space <= Space::kGlobal)
      require_exact(warp, instruction.input(0), lane);
    if (instruction.flow == Flow::kAsyncCopy && warp.get(instruction.input(2), lane))
      require_exact(warp, instruction.input(1), lane);
    const Wrap result = wrap_of_result(warp, instruction, lane);
    for (int i = 0; i < instruction.outputs; ++i) warp.wraps[instruction.operands[i].row * kLanes + lane] = result;
  }
}

}  // namespace ptx
