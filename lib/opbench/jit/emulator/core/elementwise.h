// Make a handler that applies a plain function to every lane.
#pragma once
#include "state.h"

namespace ptx {

// How a value of type T is held in a row.
template <class T> using Stored = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, u32, T>;

struct Elementwise {
  Handler run;
  bool is_wide;            // of the result
  u8 inputs, wide_inputs;  // a count, and a bit for each
};

template <auto F, class Result, class... Inputs, size_t... I>
void apply_to_lanes(Warp& warp, const Instruction& instruction, std::index_sequence<I...>) {
  auto* result = warp.row<Stored<Result>>(instruction.operands[0]);
  const void* const inputs[] = {warp.row(instruction.operands[1 + I])...};
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane)
    result[lane] = F(Inputs(static_cast<const Stored<Inputs>*>(inputs[I])[lane])...);
}

template <auto F, class Result, class... Inputs>
[[gnu::flatten]] void each_lane(Warp& warp, const Instruction& instruction) {
  apply_to_lanes<F, Result, Inputs...>(warp, instruction, std::index_sequence_for<Inputs...>{});
}

template <auto F, class Result, class... Inputs> constexpr Elementwise make_elementwise(Result (*)(Inputs...)) {
  u8 wide = 0, count = 0;
  ((wide |= (sizeof(Inputs) == 8) << count++), ...);
  return {&each_lane<F, Result, Inputs...>, sizeof(Result) == 8, count, wide};
}

template <auto F> constexpr Elementwise op = make_elementwise<F>(F);

// The instance of a function template for a PTX type. Sixteen bits use 32 where the upper ones do no harm.
#define BY_WIDTH(type, F) ((type).bits == 64 ? op<F<u64>> : op<F<u32>>)
#define BY_FLOAT(type, F) ((type).bits == 64 ? op<F<double>> : op<F<float>>)
#define BY_SIGN(type, F, bits) ((type).is_signed() ? op<F<s##bits>> : op<F<u##bits>>)
#define BY_INTEGER(type, F) \
  ((type).bits == 64 ? BY_SIGN(type, F, 64) : (type).bits == 32 ? BY_SIGN(type, F, 32) : BY_SIGN(type, F, 16))

template <class T> T copy(T a) { return a; }
template <class T> T bit_xor(T a, T b) { return a ^ b; }
inline u32 low_word(u64 a) { return a; }
inline u64 zero_extend(u32 a) { return a; }
inline s64 sign_extend(s32 a) { return a; }

}  // namespace ptx
