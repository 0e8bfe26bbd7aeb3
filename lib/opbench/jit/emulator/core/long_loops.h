// In a sampled launch: skip to the last rounds of a long loop, which is where its counter overflows.
//
// Three rounds show which registers advance by a constant step. They are advanced by as many rounds as leave every
// integer comparison in the loop as it is. Sums over the skipped rounds are lost, and nobody looks at them.
#pragma once
#include "overflow.h"

namespace ptx {

constexpr u32 kRoundsBeforeSkipping = 16;

// Which of the three observed rounds the warp is in. 3 or more: none.
inline u32 observed_round(const Warp& warp) { return warp.loop.rounds - kRoundsBeforeSkipping; }

inline void note_comparison(Warp& warp, const Instruction& instruction) {
  if (observed_round(warp) >= 3) return;
  for (int lane : Lanes{warp.active}) {
    const auto value = [&](Operand operand) {
      const s64 exact = exact_value(warp, operand, lane);
      return u64(exact < 0 && !instruction.is_signed && !operand.is_wide ? u32(exact) : exact);
    };
    warp.loop.distances[observed_round(warp)].push_back(value(instruction.input(0)) - value(instruction.input(1)));
  }
}

inline u64 rounds_to_skip(const LoopHistory& loop) {
  const auto& [first, second, third] = loop.distances;
  if (first.size() != second.size() || first.size() != third.size()) return 0;
  u64 rounds = ~u64(0);
  for (size_t i = 0; i < first.size(); ++i) {
    const s64 step = u64(third[i]) - second[i];
    if (step != s64(u64(second[i]) - first[i]) || (step && !third[i])) return 0;
    if (step && (step < 0) != (third[i] < 0)) rounds = std::min<u64>(rounds, -(third[i] / step));
  }
  return rounds == ~u64(0) || rounds < 4 ? 0 : rounds - 3;
}

template <class T> void advance_row(Warp& warp, u32 row, u64 rounds) {
  const Operand operand{row, false, sizeof(T) == 8};
  const T* first = reinterpret_cast<const T*>(&warp.loop.registers[0][row * kLanes]);
  const T* second = reinterpret_cast<const T*>(&warp.loop.registers[1][row * kLanes]);
  for (int lane : Lanes{warp.active}) {
    const T step = warp.row<T>(operand)[lane] - second[lane];
    if (!step || step != T(second[lane] - first[lane])) continue;
    const __int128 exact = exact_value(warp, operand, lane) + __int128(T(step)) * rounds;
    Wrap& wrap = warp.wraps[row * kLanes + lane];
    if (!operand.is_wide && wrap.excess != kOnPurpose) wrap = {excess_of(exact), warp.pc};
    warp.set(operand, lane, exact);
  }
}

// Call it when the active lanes branch backwards.
[[gnu::noinline]] inline void skip_through_loop(Warp& warp) {
  LoopHistory& loop = warp.loop;
  if (loop.pc != warp.pc) loop = {warp.pc};
  const u32 round = observed_round(warp);
  ++loop.rounds;
  if (round < 2) loop.registers[round] = warp.registers;
  if (round != 2) return;
  const Kernel& kernel = warp.launch->kernel;
  if (const u64 rounds = rounds_to_skip(loop)) {
    for (u32 row = 0; row < kernel.lasting_rows; row += 1 + kernel.is_wide[row])
      kernel.is_wide[row] ? advance_row<s64>(warp, row, rounds) : advance_row<s32>(warp, row, rounds);
  }
  loop = {};
}

}  // namespace ptx
