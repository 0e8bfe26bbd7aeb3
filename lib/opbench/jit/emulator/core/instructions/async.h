// cp.async and mbarrier.
//
// A copy lands at once, but counts as in flight until its thread waits for it. Touching it before then is a fault.
#pragma once
#include "memory.h"

namespace ptx::async {

// Inputs: the shared address, the global one, and the bytes to read. The rest is filled with zeros.
inline void run_copy(Warp& warp, const Instruction& instruction) {
  const u32 size = instruction.bytes;
  for (int lane : Lanes{warp.active}) {
    const u64 source = warp.get(instruction.input(1), lane);
    const u32 wanted = std::min<u64>(warp.get(instruction.input(2), lane), size);
    char value[memory::kMostBytes] = {};
    u32 origin = 0;
    if (wanted && source % size) bad_address(warp, lane, Space::kGlobal, source, size, false);
    for (u32 done = 0, part = size; done < wanted; done += part) {
      while (done + part > wanted) part /= 2;
      std::memcpy(value + done, memory::read(warp, lane, Space::kGlobal, source + done, part, origin), part);
    }
    const Place place = locate(warp, lane, Space::kShared, address_of(warp, instruction, lane), size, true);
    memory::write(warp, lane, place, value, size, false, &origin, 1);
    if (!place.shadow) continue;
    const Shadow::Cells cells = place.shadow->at(place.offset, size);
    for (Cell* cell = cells.first; cell != cells.last; ++cell)
      cell->write = {Access::kInFlight, warp.thread(lane), warp.pc, false, false};
    warp.copies[lane].push_back({u32(place.offset), size, warp.committed[lane]});
  }
}

// Complete a lane's copies of the groups before `group`.
inline void complete_copies(Warp& warp, int lane, s64 group) {
  vector<AsyncCopy>& copies = warp.copies[lane];
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < group; ++copy) {
    const Shadow::Cells cells = warp.block->shadow.at(copy->offset, copy->bytes);
    for (Cell* cell = cells.first; cell != cells.last; ++cell)
      if (cell->write.time == Access::kInFlight && cell->write.thread == warp.thread(lane))
        cell->write.time = warp.launch->now;
  }
  copies.erase(copies.begin(), copy);
}

constexpr s64 kAllGroups = INT64_MAX;

inline void run_commit(Warp& warp, const Instruction&) {
  for (int lane : Lanes{warp.active}) ++warp.committed[lane];
}

inline void run_wait(Warp& warp, const Instruction& instruction) {
  for (int lane : Lanes{warp.active})
    complete_copies(warp, lane, s64(warp.committed[lane]) - s64(warp.get(instruction.input(0), lane)));
}

struct MemoryBarrier {
  u64 pending : 24, expected : 24, phase : 16;
};

enum Action : u8 { kInitialise, kArrive, kArriveAndDrop, kTest, kTestParity, kTrackCopies, kArriveAfterCopies };

inline void run_barrier(Warp& warp, const Instruction& instruction) {
  const auto action = Action(instruction.mode[0]);
  for (int lane : Lanes{warp.active}) {
    char* data = locate(warp, lane, instruction.space, address_of(warp, instruction, lane), 8, true).data;
    auto& barrier = *reinterpret_cast<MemoryBarrier*>(data);
    const u64 argument = warp.get(instruction.input(1), lane);
    u64 result = barrier.phase;
    if (action == kInitialise) {
      barrier = {argument, argument, 0};
    } else if (action == kTest || action == kTestParity) {
      result = (barrier.phase ^ argument) & (action == kTest ? 0xffff : 1) ? 1 : 0;
      if (result) acquire(warp, data);
      warp.has_polled = true;
    } else {
      if (action >= kTrackCopies) complete_copies(warp, lane, kAllGroups);
      fence(warp, false), release(warp, data);
      if (action == kArriveAndDrop) barrier.expected -= argument;
      if (action != kTrackCopies && !(barrier.pending -= argument)) barrier.pending = barrier.expected, ++barrier.phase;
      warp.launch->idle_polls = 0;
    }
    if (instruction.outputs) warp.set(instruction.operands[0], lane, result);
  }
}

inline void emit_barrier(Form& f, Action action, size_t address, const vector<Operand>& outputs, Operand argument) {
  f.required("b64");
  const Form::Address at = f.address(address, memory::take_space(f));
  memory::emit_access(f, run_barrier, Flow::kOther, at, outputs, {argument}, 8).mode[0] = action;
}

inline void decode_mbarrier(Form& f) {
  const int which = f.required("init inval arrive arrive_drop test_wait try_wait");
  f.take("release acquire relaxed"), f.take("cta");
  if (which == 0) return emit_barrier(f, kInitialise, 0, {}, f.input(1, kB32));
  if (which == 1) return emit_barrier(f, kInitialise, 0, {}, f.constant(0));
  if (which < 4) {
    f.take("noComplete");
    const Operand count = f.count() > 2 ? f.input(2, kB32) : f.constant(1);
    return emit_barrier(f, which == 2 ? kArrive : kArriveAndDrop, 1, {f.output(f.term(0), kB64)}, count);
  }
  const bool by_parity = f.take("parity");
  if (f.count() > 3) f.term(3);  // how long it may sleep
  emit_barrier(f, by_parity ? kTestParity : kTest, 1, {f.output(f.term(0), kPredicate)},
               f.input(2, by_parity ? kB32 : kB64));
}

inline u32 unless(u32 is_ignored, u32 size) { return is_ignored ? 0 : size; }

inline void decode_copy(Form& f) {
  f.required("async");
  if (f.take("mbarrier"))
    return f.required("arrive"),
           emit_barrier(f, f.take("noinc") ? kArriveAfterCopies : kTrackCopies, 0, {}, f.constant(1));
  if (const int which = f.optional("commit_group wait_all wait_group"); which >= 0) {
    if (which < 2) f.emit(run_commit, Flow::kOther, {}, {});
    if (which > 0) f.emit(run_wait, Flow::kOther, {}, {which == 1 ? f.constant(0) : f.input(0, kB32)});
    return;
  }
  f.required("ca cg"), f.required("shared shared::cta"), f.required("global");
  const size_t operands = f.count() - f.has("L2::cache_hint");
  memory::take_cache_hints(f, 3);
  const u64 size = f.term(2).value;
  if (f.term(2).kind != Term::kInteger || (size != 4 && size != 8 && size != 16))
    malformed({"cp.async copies 4, 8 or 16 bytes"});
  Operand wanted = operands > 3 ? f.input(3, kB32) : f.constant(size);
  if (operands > 3 && f.term(3).kind == Term::kName && f.builder.find(f.term(3).name).is_predicate)
    wanted = f.compute(op<unless>, {wanted, f.constant(size)});
  const Form::Address from = f.address(1, Space::kGlobal);
  const Operand source = f.compute(op<integer::add<u64>>, {from.base, f.constant(from.offset, true)}, Arithmetic::kAdd);
  memory::emit_access(f, run_copy, Flow::kAsyncCopy, f.address(0, Space::kShared), {}, {source, wanted}, size);
}

}  // namespace ptx::async
