// Passes over a decoded kernel, while its operands still hold registers' numbers.
#pragma once
#include "builder.h"
#include "instructions/atomic.h"

namespace ptx {

template <class Visit> void for_each_read(Instruction& instruction, Visit visit) {
  if (instruction.is_guarded) visit(instruction.guard);
  for (size_t i = instruction.outputs; i < instruction.operands.size(); ++i)
    if (!instruction.operands[i].is_constant) visit(instruction.operands[i]);
}

// An atomic whose result goes unused waits for nobody, and where nobody waits, releases need no record.
inline void find_synchronisation(Builder& builder) {
  vector<Instruction>& code = builder.kernel.code;
  vector<bool> is_read(builder.registers.size());
  for (Instruction& each : code) for_each_read(each, [&](Operand operand) { is_read[operand.row] = true; });
  bool any_acquires = false;
  for (Instruction& each : code) any_acquires |= each.acquires = each.acquires && is_read[each.operands[0].row];
  for (Instruction& each : code) each.releases &= any_acquires;
}

// In a kernel that polls, a plain store straight after a fence sets a flag.
inline void find_flags(Kernel& kernel) {
  if (std::none_of(kernel.code.begin(), kernel.code.end(), [](const Instruction& each) { return each.is_poll(); }))
    return;
  bool follows_fence = false;
  for (Instruction& each : kernel.code) {
    if (follows_fence && each.flow == Flow::kStore && each.space <= Space::kGlobal)
      each.is_strong = each.releases = true;
    if (each.run == memory::run_fence || (each.has_address() && each.space != Space::kParam))
      follows_fence = each.run == memory::run_fence;
  }
}

// A plain load shortly before a compare-and-swap, minimum or maximum is a first guess, which may be stale.
inline void find_guesses(Kernel& kernel) {
  constexpr size_t kNear = 64;
  for (size_t pc = 0; pc < kernel.code.size(); ++pc) {
    if (kernel.code[pc].flow != Flow::kAtomic || atomic::operation_of(kernel.code[pc]) < atomic::kSwapIfEqual) continue;
    for (size_t before = pc - std::min(pc, kNear); before < pc; ++before)
      kernel.code[before].is_strong |=
          kernel.code[before].flow == Flow::kLoad && kernel.code[before].space <= Space::kShared;
  }
}

// Find the parameters that a store's address may come from. A wrong "no" loses only the reads before the first write.
inline void find_written_parameters(Builder& builder) {
  Kernel& kernel = builder.kernel;
  vector<u64> sources(builder.registers.size());  // for each register, a bit for each parameter, modulo 64
  u64 written = 0;
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (Instruction& each : kernel.code) {
      u64 found = 0;
      if (each.flow == Flow::kCompute) for_each_read(each, [&](Operand operand) { found |= sources[operand.row]; });
      if (each.flow == Flow::kLoad && each.bytes == 8 && each.space != Space::kGlobal) found = ~u64(0);
      for (size_t i = 0; each.flow == Flow::kLoad && each.space == Space::kParam && each.input(0).is_constant &&
                         i < kernel.parameters.size();
           ++i)
        if (kernel.constants[each.input(0).row * kLanes] == kernel.parameters[i].offset)
          found = u64(each.bytes == 8) << i % 64;
      for (int i = 0; i < each.outputs; ++i) {
        u64& own = sources[each.operands[i].row];
        if (each.operands[i].is_wide && found & ~own) own |= found, has_grown = true;
      }
      if ((each.flow == Flow::kStore || each.flow == Flow::kAtomic) && !each.input(0).is_constant)
        written |= sources[each.input(0).row];
    }
  }
  for (size_t i = 0; i < kernel.parameters.size(); ++i) kernel.parameters[i].is_written_through = written >> i % 64 & 1;
}

// Give each register a row. Those that live within one basic block, which is nearly all, share a few that stay in
// cache.
inline void allocate_rows(Builder& builder) {
  struct Life {
    u32 block = 0, last = 0, row = ~0u;
    bool is_lasting = false;
  };
  Kernel& kernel = builder.kernel;
  vector<Life> lives(builder.registers.size());
  vector<bool> starts_block(kernel.code.size() + 1);
  for (size_t pc = 0; pc < kernel.code.size(); ++pc)
    if (kernel.code[pc].flow == Flow::kBranch) starts_block[pc + 1] = starts_block[kernel.code[pc].target] = true;
  for (u32 pc = 0, block = 1; pc < kernel.code.size(); ++pc) {
    Instruction& each = kernel.code[pc];
    block += starts_block[pc];
    const auto touch = [&](Operand operand, bool defines) {
      Life& life = lives[operand.row];
      life.is_lasting |= life.block ? life.block != block : !defines;
      life.block = block, life.last = pc;
    };
    for_each_read(each, [&](Operand operand) { touch(operand, false); });
    for (int i = 0; i < each.outputs; ++i)
      touch(each.operands[i], !each.is_guarded || builder.registers[each.operands[i].row].is_temporary);
  }

  const auto new_row = [&](bool is_wide) {
    if (is_wide && kernel.is_wide.size() % 2) kernel.is_wide.push_back(false);
    kernel.is_wide.insert(kernel.is_wide.end(), 1 + is_wide, is_wide);
    return u32(kernel.is_wide.size() - 1 - is_wide);
  };
  for (const SpecialRegister& each : kernel.special_registers) lives[each.operand.row].is_lasting = true;
  for (size_t i = 0; i < lives.size(); ++i)
    if (lives[i].is_lasting) lives[i].row = new_row(builder.registers[i].is_wide);
  kernel.lasting_rows = kernel.is_wide.size();
  for (SpecialRegister& each : kernel.special_registers) each.operand.row = lives[each.operand.row].row;

  vector<u32> free_rows[2];
  vector<Operand> ended;
  for (u32 pc = 0; pc < kernel.code.size(); ++pc) {
    Instruction& each = kernel.code[pc];
    const auto place = [&](Operand& operand) {
      Life& life = lives[operand.row];
      vector<u32>& pool = free_rows[operand.is_wide];
      if (life.row == ~0u && pool.empty()) life.row = new_row(operand.is_wide);
      else if (life.row == ~0u) life.row = pool.back(), pool.pop_back();
      operand.row = life.row;
      if (!life.is_lasting && std::exchange(life.last, life.last == pc ? ~0u : life.last) == pc)
        ended.push_back(operand);
    };
    for_each_read(each, place);
    for (int i = 0; i < each.outputs; ++i) place(each.operands[i]);
    for (Operand operand : ended) free_rows[operand.is_wide].push_back(operand.row);
    ended.clear();
  }
}

}  // namespace ptx
