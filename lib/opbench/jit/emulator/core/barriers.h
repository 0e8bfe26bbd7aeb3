// Where threads wait for each other, and the faults of those that never come.
#pragma once
#include "instructions/warp.h"

namespace ptx {

// Set lanes aside at an instruction, with any that are there already.
inline void park(Warp& warp, u32 pc, Mask lanes, Group::State state) {
  if (!lanes) return;
  for (Group& group : warp.groups)
    if (group.pc == pc && group.state == state) return void(group.lanes |= lanes);
  warp.groups.push_back({pc, lanes, state});
}

// Remove the groups that `is_wanted` picks, and give each to `use`.
template <class Pick, class Use> void take_groups(Warp& warp, Pick is_wanted, Use use) {
  for (size_t i = 0; i < warp.groups.size();) {
    if (!is_wanted(warp.groups[i])) {
      ++i;
      continue;
    }
    const Group group = warp.groups[i];
    warp.groups.erase(warp.groups.begin() + i);
    use(group);
  }
}

inline bool reaches(Launch& launch, u32 from, u32 to) {
  vector<bool>& seen = launch.reachable_from[from];
  if (!seen.empty()) return seen[to];
  const vector<Instruction>& code = launch.kernel.code;
  seen.resize(code.size());
  for (vector<u32> starts{from}; !starts.empty();) {
    u32 pc = starts.back();
    for (starts.pop_back(); !seen[pc]; ++pc) {
      seen[pc] = true;
      if (code[pc].flow == Flow::kBranch) starts.push_back(code[pc].target);
      if ((code[pc].flow == Flow::kBranch || code[pc].flow == Flow::kExit) && !code[pc].is_guarded) break;
    }
  }
  return seen[to];
}

// A thread that has exited is waited for no longer. But one whose next store came after `pc` went around it.
inline void require_none_went_around(Warp& warp, Mask exited, u32 pc, const char* what) {
  u32 cleared = 0;
  for (int lane : Lanes{exited & warp.has_stored}) {
    const u32 store = warp.first_store[lane];
    if (std::exchange(cleared, store) == store || !reaches(*warp.launch, pc, store) || reaches(*warp.launch, store, pc))
      continue;
    warp.pc = pc;
    fault(
        warp, lane,
        {what, ": this thread goes around it, to a store", at_line(*warp.launch, store), ", while others wait there"});
  }
}

inline void give_votes(Warp& warp, const Instruction& instruction, Mask lanes, const Barrier& barrier) {
  const u32 results[] = {barrier.votes, barrier.votes == barrier.voters, barrier.votes != 0};
  for (int lane : Lanes{lanes})
    warp.row(instruction.operands[0])[lane] = results[instruction.mode[0] - warp_wide::kCount];
  set_mark(warp, instruction.operands[0], lanes, {});
}

inline void open_if_complete(Block& block, Barrier& barrier) {
  Mask arrived = 0, missing = 0, waiting = 0;  // of warps
  for (const Warp& warp : block.warps) {
    if (warp.live & ~barrier.arrived[warp.index]) missing |= 1u << warp.index;
    else if (barrier.arrived[warp.index]) arrived |= 1u << warp.index;
  }
  if (barrier.threads ? u32(__builtin_popcount(arrived)) * kLanes < barrier.threads : missing) return;
  const vector<Instruction>& code = block.warps[0].launch->kernel.code;
  for (Warp& warp : block.warps) {
    if (!barrier.threads) require_none_went_around(warp, ~warp.live, barrier.pc, "divergent barrier");
    const auto waits_here = [&](const Group& group) {
      return group.state == Group::kAtBarrier && group.lanes & barrier.waiting[warp.index];
    };
    take_groups(warp, waits_here, [&](const Group& group) {
      if (code[group.pc].outputs) give_votes(warp, code[group.pc], group.lanes, barrier);
      park(warp, group.pc + 1, group.lanes, Group::kReady);
      waiting |= 1u << warp.index;
    });
  }
  synchronise_warps(block, arrived, waiting, !missing && waiting == arrived);
  barrier = {};
}

// The active lanes arrive. Returns whether they wait.
inline bool arrive_at_barrier(Warp& warp, const Instruction& instruction) {
  const int first = first_lane(warp.active);
  const u32 number = warp.get(instruction.input(0), first), threads = warp.get(instruction.input(1), first);
  if (number >= std::size(warp.block->barriers)) fault(warp, first, {"there is no barrier ", number});
  Barrier& barrier = warp.block->barriers[number];
  const Launch& launch = *warp.launch;
  // Unrolling copies a barrier, so its source lines tell whether it is the same one.
  if (barrier.is_in_use && barrier.pc != warp.pc && !threads && instruction.mode[1] && !launch.options.is_triton &&
      source_lines(launch, barrier.pc) != source_lines(launch, warp.pc))
    fault(warp, first,
          {"divergent barrier: this thread reaches one barrier while others wait at another",
           at_line(launch, barrier.pc)});
  barrier.is_in_use = true, barrier.pc = warp.pc, barrier.threads = threads;
  barrier.arrived[warp.index] |= warp.active;
  for (int lane : Lanes{instruction.outputs ? warp.active : 0})
    ++barrier.voters, barrier.votes += warp.get(instruction.input(2), lane) != 0;
  const bool waits = instruction.mode[0] != warp_wide::kArrive;
  if (waits) barrier.waiting[warp.index] |= warp.active, park(warp, warp.pc, warp.active, Group::kAtBarrier);
  open_if_complete(*warp.block, barrier);
  return waits;
}

// Of the lanes at a collective instruction, those whose masks are complete. The others are parked.
inline Mask gather_for_collective(Warp& warp, const Instruction& instruction, Mask lanes) {
  const vector<Instruction>& code = warp.launch->kernel.code;
  const u32* masks = warp.row(instruction.operands.back());
  if (lanes == ~0u && instruction.operands.back().is_constant && masks[0] == ~0u) return lanes;
  const auto is_here = [&](const Group& group) { return group.state == Group::kAtCollective && group.pc == warp.pc; };
  take_groups(warp, is_here, [&](const Group& group) { lanes |= group.lanes; });
  // Lanes may meet at different copies of __syncwarp.
  const auto is_twin = [&](const Group& group) {
    return group.state == Group::kAtCollective && instruction.run == warp_wide::run_synchronise &&
           code[group.pc].run == instruction.run;
  };
  Mask present = lanes, ready = 0, named = 0;
  for (const Group& group : warp.groups) present |= is_twin(group) ? group.lanes : 0;
  for (int lane : Lanes{lanes}) {
    if (!has_lane(masks[lane], lane))
      fault(warp, lane,
            {"divergent warp operation: lane ", lane, " is not in its own mask, ", hexadecimal(masks[lane])});
    if (!(masks[lane] & warp.live & ~present)) ready |= 1u << lane, named |= masks[lane];
  }
  require_none_went_around(warp, named & ~warp.live, warp.pc, "divergent warp operation");
  if (named & present & ~lanes) {
    synchronise_lanes(warp, named & present);
    const auto is_named = [&](const Group& group) { return is_twin(group) && group.lanes & named; };
    take_groups(warp, is_named, [&](const Group& group) {
      park(warp, group.pc + 1, group.lanes & named, Group::kReady);
      park(warp, group.pc, group.lanes & ~named, Group::kAtCollective);
    });
  }
  park(warp, warp.pc, lanes & ~ready, Group::kAtCollective);
  return ready;
}

inline void exit_lanes(Warp& warp, Mask lanes) {
  warp.live &= ~lanes;
  for (Group& group : warp.groups)
    if (group.state == Group::kAtCollective) group.state = Group::kReady;
  for (Barrier& barrier : warp.block->barriers)
    if (barrier.is_in_use) open_if_complete(*warp.block, barrier);
}

// No thread of the block can go on.
[[noreturn]] inline void report_deadlock(Block& block) {
  for (const Group::State state : {Group::kAtCollective, Group::kAtBarrier}) {
    for (Warp& warp : block.warps) {
      const vector<Instruction>& code = warp.launch->kernel.code;
      for (const Group& group : warp.groups) {
        if (group.state != state) continue;
        warp.pc = group.pc;
        const int lane = first_lane(group.lanes);
        if (state == Group::kAtBarrier)
          fault(warp, lane, {"divergent barrier: some of the threads that it waits for never reach it"});
        const Mask absent = warp.row(code[group.pc].operands.back())[lane] & warp.live & ~group.lanes;
        for (const Group& other : warp.groups)
          if (other.state == state && other.lanes & absent &&
              code[other.pc].statement->name == code[group.pc].statement->name)
            unsupported({"lanes that meet at different copies of ", code[group.pc].statement->name,
                         at_line(*warp.launch, group.pc)});
        fault(warp, lane, {"divergent warp operation: lanes ", hexadecimal(absent), " of its mask never reach it"});
      }
    }
  }
  unsupported({"a block in which no thread can go on"});
}

}  // namespace ptx
