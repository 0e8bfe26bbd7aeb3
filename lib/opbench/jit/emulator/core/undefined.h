// Follow undefined values: reads of unwritten shared memory, and shuffles from lanes that take no part.
//
// Sound kernels make such values and drop them, so one is a fault only when it reaches global memory or an address.
#pragma once
#include "races.h"

namespace ptx {

inline Mark mark_of(const Warp& warp, Operand operand) {
  return operand.is_constant || !warp.block->has_undefined ? Mark{} : warp.marks[operand.row];
}

// Replace the marks of `lanes`.
inline void set_mark(Warp& warp, Operand operand, Mask lanes, Mark mark) {
  if (!warp.block->has_undefined) return;
  Mark& own = warp.marks[operand.row];
  own = {(own.lanes & ~lanes) | (mark.lanes & lanes), mark.lanes & lanes ? mark.origin : own.origin};
}

// The origin of what the current instruction leaves undefined. `describe_it` is called once for an instruction.
template <class Describe> u32 new_origin(Warp& warp, Describe describe_it) {
  Block& block = *warp.block;
  Launch& launch = *warp.launch;
  if (!block.has_undefined) {
    block.has_undefined = true;
    block.undefined_shared.assign(block.shared.size(), 0);
    for (Warp& each : block.warps) each.marks.assign(launch.kernel.is_wide.size(), {});
  }
  u32& origin = launch.origin_at[warp.pc];
  if (!origin) {
    origin = launch.origins.size();
    launch.origins.push_back(describe_it() + at_line(launch, warp.pc));
  }
  return origin;
}

// The origin of these bytes of watched shared memory if none of them is defined, or else 0.
inline u32 undefined_in_shared(Warp& warp, const Place& place, u32 size) {
  const Shadow::Cells cells = place.shadow->at(place.offset, size);
  const Block& block = *warp.block;
  for (const Cell* cell = cells.first; cell != cells.last; ++cell)
    if (is_written(warp, *cell))
      return block.has_undefined && block.undefined_shared[place.offset + size - 1]
                 ? block.undefined_shared[place.offset]
                 : 0;
  return new_origin(warp,
                    [&] { return "read of unwritten shared memory: " + describe(*warp.launch, place) + " is read"; });
}

[[noreturn]] inline void report_undefined(const Warp& warp, int lane, u32 origin, const string& use) {
  fault(warp, lane, {warp.launch->origins[origin], ", and the value ", use});
}

// Call it before the instruction runs.
inline void propagate_undefined(Warp& warp, const Instruction& instruction) {
  if (instruction.has_address()) {
    const Mark address = mark_of(warp, instruction.input(0));
    if (address.lanes & warp.active)
      report_undefined(warp, first_lane(address.lanes & warp.active), address.origin, "reaches an address");
  }
  if (instruction.undefined == Undefined::kByHandler) return;
  Mark result;
  Mask in_all = ~0u;
  for (size_t i = 0; instruction.undefined != Undefined::kNever && i < instruction.inputs(); ++i) {
    if (instruction.input(i).is_constant) continue;
    Mark mark = mark_of(warp, instruction.input(i));
    if (instruction.undefined == Undefined::kIfSelected && i < 2)
      for (int lane : Lanes{mark.lanes})
        if (warp.row(instruction.input(2))[lane] == i) mark.lanes &= ~(1u << lane);
    in_all &= mark.lanes;
    if (mark.lanes & warp.active) result = {result.lanes | mark.lanes, mark.origin};
  }
  if (instruction.undefined == Undefined::kIfAll) result.lanes &= in_all;
  for (int i = 0; i < instruction.outputs; ++i) set_mark(warp, instruction.operands[i], warp.active, result);
}

}  // namespace ptx
