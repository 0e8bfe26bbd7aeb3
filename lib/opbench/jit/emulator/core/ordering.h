// Which accesses are ordered before which: by barriers, warp operations, fences and atomics.
//
// The relation errs towards order, so that sound code is never accused. An acquire synchronises with every
// release up to the one that it read, at any address, and one thread's fence counts for its whole block.
#pragma once
#include "state.h"

namespace ptx {

inline u64 block_at(const Launch& launch, u32 time) {
  const auto is_before = [](u32 time, const auto& turn) { return time < turn.first; };
  return std::prev(std::upper_bound(launch.turns.begin(), launch.turns.end(), time, is_before))->second;
}

// Whether `block` released `earlier` before this warp's last acquire. A plain write also needs a fence.
[[gnu::noinline]] inline bool was_released(const Warp& warp, u64 block, Access earlier) {
  const auto found = warp.launch->releases.find(block);
  if (found == warp.launch->releases.end()) return false;
  const auto is_before = [](u32 time, const Release& release) { return time < release.time; };
  const auto after = std::upper_bound(found->second.begin(), found->second.end(), warp.acquired, is_before);
  if (after == found->second.begin()) return false;
  const Release& last = after[-1];
  if (earlier.is_silent || earlier.is_strong) return earlier.time < last.time;
  return earlier.time < (block == warp.block->index ? last.fenced_in_block : last.fenced_in_device);
}

inline bool is_ordered(const Warp& warp, int lane, Access earlier) {
  const Block& block = *warp.block;
  if (earlier.time < block.resumed) {
    if (earlier.time < block.started && !warp.acquired) return false;
    const u64 other = block_at(*warp.launch, earlier.time);
    if (other != block.index) return was_released(warp, other, earlier);
  }
  if (earlier.time < block.synced) return true;
  if (earlier.thread / kLanes != warp.index) {
    if (earlier.time < warp.synced_with_warp[earlier.thread / kLanes]) return true;
  } else if (earlier.time != Access::kInFlight) {
    const int other = earlier.thread % kLanes;
    if (other == lane || earlier.time < warp.synced || earlier.time < warp.synced_with_lane[lane][other]) return true;
  }
  return warp.acquired && was_released(warp, block.index, earlier);
}

inline void synchronise_lanes(Warp& warp, Mask lanes) {
  const u32 time = ++warp.launch->now;
  if (lanes == warp.live) {
    warp.synced = time;
    return;
  }
  for (int lane : Lanes{lanes})
    for (int other : Lanes{lanes}) warp.synced_with_lane[lane][other] = time;
}

// A barrier that the warps of `arrived` have reached, and at which those of `waiting` wait.
inline void synchronise_warps(Block& block, Mask arrived, Mask waiting, bool is_whole_block) {
  const u32 time = ++block.warps[0].launch->now;
  u32 acquired = 0, known[kLanes] = {};
  for (int index : Lanes{arrived}) {
    const Warp& warp = block.warps[index];
    acquired = std::max(acquired, warp.acquired);
    for (int other = 0; other < kLanes; ++other) known[other] = std::max(known[other], warp.synced_with_warp[other]);
    known[index] = time;
  }
  for (int index : Lanes{waiting}) {
    Warp& warp = block.warps[index];
    warp.acquired = acquired, warp.synced = time;
    std::copy_n(known, kLanes, warp.synced_with_warp);
  }
  if (is_whole_block) block.synced = time;
}

inline void fence(Warp& warp, bool is_device_wide) {
  warp.block->fenced_in_block = ++warp.launch->now;
  if (is_device_wide) warp.block->fenced_in_device = warp.launch->now;
}

inline void acquire(Warp& warp, const char* address) {
  const auto found = warp.launch->released_at.find(address);
  if (found != warp.launch->released_at.end()) warp.acquired = std::max(warp.acquired, found->second);
}

inline void release(Warp& warp, const char* address) {
  Launch& launch = *warp.launch;
  const Block& block = *warp.block;
  launch.released_at[address] = ++launch.now;
  launch.releases[block.index].push_back({launch.now, block.fenced_in_block, block.fenced_in_device});
}

}  // namespace ptx
