// Operations of a warp's lanes together. The scheduler has gathered the lanes of the mask, the last input.
#pragma once
#include "../form.h"
#include "../undefined.h"

namespace ptx::warp_wide {

// The active lanes that `lane` names in its mask.
inline Mask members(const Warp& warp, const Instruction& instruction, int lane) {
  return warp.row(instruction.operands.back())[lane] & warp.active;
}

// Outputs may be inputs too, so every result is computed before any is written.
template <class Compute> void set_each(Warp& warp, Operand output, Compute compute) {
  u32 results[kLanes];
  for (int lane : Lanes{warp.active}) results[lane] = compute(lane);
  for (int lane : Lanes{warp.active}) warp.row(output)[lane] = results[lane];
}

enum Shuffle : u8 { kUp, kDown, kButterfly, kIndex };

inline void run_shuffle(Warp& warp, const Instruction& instruction) {
  const auto kind = Shuffle(instruction.mode[0]);
  const u32 *values = warp.row(instruction.input(0)), *steps = warp.row(instruction.input(1)),
            *limits = warp.row(instruction.input(2));
  int sources[kLanes];
  u32 is_valid[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int step = steps[lane] & 31, segment = limits[lane] >> 8 & 31,
              limit = (lane & segment) | (limits[lane] & 31 & ~segment);
    const int source = kind == kUp          ? lane - step
                       : kind == kDown      ? lane + step
                       : kind == kButterfly ? lane ^ step
                                            : (lane & segment) | (step & ~segment);
    is_valid[lane] = kind == kUp ? source >= limit : source <= limit;
    sources[lane] = is_valid[lane] ? source : lane;
  }
  const Mark before = mark_of(warp, instruction.input(0));
  Mark after;
  for (int lane : Lanes{warp.active == ~0u && !before.lanes ? 0 : warp.active}) {
    if (has_lane(warp.active & ~before.lanes, sources[lane])) continue;
    after.lanes |= 1u << lane;
    after.origin = has_lane(warp.active, sources[lane]) ? before.origin : new_origin(warp, [&] {
      return join(
          {"divergent warp operation: lane ", lane, " shuffles from lane ", sources[lane], ", which takes no part,"});
    });
  }
  set_each(warp, instruction.operands[0], [&](int lane) { return values[sources[lane]]; });
  set_mark(warp, instruction.operands[0], warp.active, after);
  if (instruction.outputs == 1) return;
  set_each(warp, instruction.operands[1], [&](int lane) { return is_valid[lane]; });
  set_mark(warp, instruction.operands[1], warp.active, {});
}

inline vector<Operand> outputs_of(Form& f) {
  vector<Operand> outputs;
  for (const Term* item : f.items(0, f.term(0).kind == Term::kList ? 2 : 1)) outputs.push_back(f.output(*item, kB32));
  return outputs;
}

inline void decode_shuffle(Form& f) {
  f.required("sync"), f.required("b32");
  const u8 kind = f.required("up down bfly idx");
  Instruction& made = f.emit(run_shuffle, Flow::kCollective, outputs_of(f),
                             {f.input(1, kB32), f.input(2, kB32), f.input(3, kB32), f.input(4, kB32)});
  made.mode[0] = kind, made.undefined = Undefined::kByHandler;
}

inline void run_vote(Warp& warp, const Instruction& instruction) {
  Mask ayes = 0;
  for (int lane = 0; lane < kLanes; ++lane) ayes |= Mask(warp.row(instruction.input(0))[lane] != 0) << lane;
  set_each(warp, instruction.operands[0], [&](int lane) {
    const Mask all = members(warp, instruction, lane), ballot = ayes & all;
    const u32 results[] = {ballot == all, ballot != 0, ballot == all || !ballot, ballot};
    return results[instruction.mode[0]];
  });
}

inline void decode_vote(Form& f) {
  f.required("sync");
  const u8 kind = f.required("all any uni ballot");
  f.required(kind == 3 ? "b32" : "pred");
  f.emit(run_vote, Flow::kCollective, {f.output(f.term(0), kB32)}, {f.input(1, kPredicate), f.input(2, kB32)}).mode[0] =
      kind;
}

inline void run_match(Warp& warp, const Instruction& instruction) {
  Mask alike[kLanes] = {};
  for (int lane : Lanes{warp.active}) {
    const Mask all = members(warp, instruction, lane);
    for (int other : Lanes{all})
      alike[lane] |= Mask(warp.get(instruction.input(0), other) == warp.get(instruction.input(0), lane)) << other;
    if (instruction.mode[0] && alike[lane] != all) alike[lane] = 0;
  }
  set_each(warp, instruction.operands[0], [&](int lane) { return alike[lane]; });
  if (instruction.outputs > 1) set_each(warp, instruction.operands[1], [&](int lane) { return alike[lane] != 0; });
}

inline void decode_match(Form& f) {
  f.required("sync");
  const u8 needs_all = f.required("any all");
  const Type type = f.type("b32 b64");
  f.emit(run_match, Flow::kCollective, outputs_of(f), {f.input(1, type), f.input(2, kB32)}).mode[0] = needs_all;
}

inline void run_reduce(Warp& warp, const Instruction& instruction) {
  const u32 *values = warp.row(instruction.input(0)), sign = u32(instruction.mode[1]) << 31;
  Mask known = 0;
  u32 total = 0;
  set_each(warp, instruction.operands[0], [&](int lane) {
    const Mask all = members(warp, instruction, lane);
    if (all == known) return total;
    known = all, total = values[first_lane(all)];
    for (int other : Lanes{all & (all - 1)}) {
      const u32 b = values[other], is_less = (total ^ sign) < (b ^ sign);
      const u32 results[] = {total + b, is_less ? total : b, is_less ? b : total, total & b, total | b, total ^ b};
      total = results[instruction.mode[0]];
    }
    return total;
  });
}

inline void decode_reduce(Form& f) {
  f.required("sync");
  const u8 kind = f.required("add min max and or xor");
  const Type type = f.type(kind < 3 ? "u32 s32" : "b32");
  f.emit(run_reduce, Flow::kCollective, {f.output(f.term(0), type)}, {f.input(1, type), f.input(2, kB32)}).mode = {
      kind, type.is_signed()};
}

inline void run_elect(Warp& warp, const Instruction& instruction) {
  u32 leaders[kLanes];
  for (int lane : Lanes{warp.active}) leaders[lane] = first_lane(members(warp, instruction, lane));
  set_each(warp, instruction.operands[0], [&](int lane) { return leaders[lane]; });
  set_each(warp, instruction.operands[instruction.outputs - 1], [&](u32 lane) { return leaders[lane] == lane; });
}

inline void decode_elect(Form& f) {
  f.required("sync");
  f.emit(run_elect, Flow::kCollective, outputs_of(f), {f.input(1, kB32)});
}

inline void run_active_mask(Warp& warp, const Instruction& instruction) {
  set_each(warp, instruction.operands[0], [&](int) { return warp.active; });
}

inline void decode_active_mask(Form& f) {
  f.emit(run_active_mask, Flow::kOther, {f.output(f.term(0), f.type("b32"))}, {});
}

inline void run_synchronise(Warp&, const Instruction&) {}

enum BarrierKind : u8 { kWait, kArrive, kCount, kAll, kAny };

// A barrier's inputs are its number, its count of threads (0: all) and a vote.
inline void decode_barrier(Form& f) {  // bar, barrier
  if (f.take("warp"))
    return f.required("sync"), void(f.emit(run_synchronise, Flow::kCollective, {}, {f.input(0, kB32)}));
  f.take("cta");
  const bool is_aligned = f.take("aligned") || f.opcode == "bar", votes = f.take("red");
  const u8 kind = votes ? kCount + f.required("popc and or") : f.required("sync arrive");
  vector<Operand> outputs;
  if (votes) outputs.push_back(f.output(f.term(0), f.type(kind == kCount ? "u32" : "pred")));
  const Operand threads = f.count() > 1u + 2 * votes ? f.input(votes + 1, kB32) : f.constant(0);
  const Operand vote = votes ? f.input(std::min<size_t>(f.count() - 1, 3), kPredicate) : f.constant(0);
  f.emit(nullptr, Flow::kBarrier, outputs, {f.input(votes, kB32), threads, vote}).mode = {kind, is_aligned};
}

}  // namespace ptx::warp_wide
