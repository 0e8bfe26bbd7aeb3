// Record each access to shared and global memory, and raise a fault when it races with an earlier one.
#pragma once
#include "addresses.h"
#include "ordering.h"

namespace ptx {

[[noreturn, gnu::noinline]] inline void report_race(const Warp& warp, int lane, const Place& place, Access access,
                                                    Access earlier, bool was_write) {
  const Launch& launch = *warp.launch;
  const string verb = access.is_silent ? "reads " : "writes ", what = verb + describe(launch, place);
  const string line = at_line(launch, earlier.pc), did = was_write ? " wrote" : " read";
  if (earlier.time == Access::kInFlight)
    fault(warp, lane, {"missing wait: this thread ", what, ", which a cp.async", line, " may still be writing"});
  const u64 block = block_at(launch, earlier.time);
  if (block != warp.block->index)
    fault(warp, lane,
          {"race in global memory: this ", launch.options.is_triton ? "program " : "block ", what, ", which ",
           block_name(launch, block), did, line, ", and nothing orders the two"});
  if (launch.options.is_triton)
    fault(warp, lane,
          {"race in global memory: one thread of this program ", what, ", which another", did, line,
           ", with no tl.debug_barrier() between them"});
  const bool is_shared = place.space == Space::kShared;
  fault(warp, lane,
        {is_shared ? "missing barrier: thread " : "race in global memory: thread ", warp.thread(lane), " ", what,
         is_shared ? " in shared memory" : "", ", which thread ", u32(earlier.thread), did, line,
         is_shared ? "" : ", with no barrier between them"});
}

// Triton gives every warp a copy of a small tensor. One warp stores it, and the others' copies go unused.
inline bool is_copy_in_triton(const Warp& warp, const Cell& cell, Access earlier, Access writer) {
  return warp.launch->options.is_triton && std::min(earlier.time, cell.first.time) >= warp.block->resumed &&
         cell.first.thread / kLanes == writer.thread / kLanes;
}

// Triton has no volatile store, so a flag that is polled by volatile loads is set by a plain one.
inline bool is_poll_in_triton(const Warp& warp, Access read) {
  return warp.launch->options.is_triton && read.is_strong && read.is_silent &&
         warp.launch->kernel.code[read.pc].is_poll();
}

// Shared memory keeps the records of the blocks that had it before.
inline u32 first_time(const Warp& warp, const Place& place) {
  return place.space == Space::kShared ? warp.block->started : 1;
}

// A read, or a strong write.
inline void record_other(const Warp& warp, int lane, const Place& place, Cell& cell, Access access) {
  const u32 start = first_time(warp, place);
  const Access write = cell.write;
  if (write.time >= start && !write.is_silent && !is_ordered(warp, lane, write) && !is_poll_in_triton(warp, access) &&
      !(access.is_silent && is_copy_in_triton(warp, cell, write, write)))
    report_race(warp, lane, place, access, write, true);
  for (const Access earlier : {cell.first, cell.other}) {
    const bool conflicts = !(earlier.is_silent && access.is_silent) && !(earlier.is_strong && access.is_strong);
    if (earlier.time >= start && conflicts && !is_ordered(warp, lane, earlier) &&
        !(earlier.is_silent && is_copy_in_triton(warp, cell, earlier, access)))
      report_race(warp, lane, place, access, earlier, !earlier.is_silent);
  }
  (cell.first.time < start || is_ordered(warp, lane, cell.first) ? cell.first : cell.other) = access;
}

inline void record_plain_write(const Warp& warp, int lane, const Place& place, Cell& cell, Access access) {
  const u32 start = first_time(warp, place);
  const bool has_write = cell.write.time >= start, follows_write = !has_write || is_ordered(warp, lane, cell.write);
  if (access.is_silent) {
    // After two unordered writes of one value, either writer may read it.
    if (!follows_write && cell.write.time != Access::kInFlight) cell.write.is_silent = true;
    if (!has_write || (follows_write && cell.write.is_silent)) cell.write = access;
    return;
  }
  if (!follows_write) report_race(warp, lane, place, access, cell.write, true);
  for (const Access earlier : {cell.first, cell.other})
    if (earlier.time >= start && !is_ordered(warp, lane, earlier) && !is_poll_in_triton(warp, earlier) &&
        !(earlier.is_silent && is_copy_in_triton(warp, cell, earlier, access)))
      report_race(warp, lane, place, access, earlier, !earlier.is_silent);
  cell = {access, {}, {}};
}

inline bool is_written(const Warp& warp, const Cell& cell) { return cell.write.time >= warp.block->started; }

inline Access access_by(const Warp& warp, int lane, bool is_strong, bool is_silent) {
  return {warp.launch->now, warp.thread(lane), warp.pc, is_strong, is_silent};
}

inline void record_read(const Warp& warp, int lane, const Place& place, u32 size, bool is_strong) {
  const Shadow::Cells cells = place.shadow->at(place.offset, size);
  for (Cell* cell = cells.first; cell != cells.last; ++cell)
    record_other(warp, lane, place, *cell, access_by(warp, lane, is_strong, true));
}

// Call it before `value` is written.
inline void record_write(const Warp& warp, int lane, const Place& place, const char* value, u32 size, bool is_strong) {
  const Shadow::Cells cells = place.shadow->at(place.offset, size);
  u32 at = 0;
  for (Cell* cell = cells.first; cell != cells.last; ++cell, at += cells.bytes) {
    const bool is_first = place.space == Space::kShared && !is_written(warp, *cell);
    bool is_silent = !is_first;
    for (u32 i = at; is_silent && i < at + cells.bytes; ++i) is_silent = place.data[i] == value[i];
    const Access access = access_by(warp, lane, is_strong, is_silent);
    if (is_strong) record_other(warp, lane, place, *cell, access);
    else record_plain_write(warp, lane, place, *cell, access);
    if (is_strong && is_first)
      cell->write = access_by(warp, lane, true, true);  // races with nothing, and says "written"
  }
}

}  // namespace ptx
