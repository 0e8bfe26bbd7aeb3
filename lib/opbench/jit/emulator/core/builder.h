// The kernel under construction: its registers, constants and arrays, and the names that are in scope.
#pragma once
#include <deque>

#include "special_registers.h"

namespace ptx {

struct Symbol {
  Space space;
  Operand operand;  // a register, or the address as a constant
  u64 address = 0;
  bool is_predicate = false;
};

struct Scope {
  Scope* outer = nullptr;
  std::unordered_map<string_view, Symbol> symbols;
  std::unordered_map<string_view, const Variable*> register_ranges;
  std::unordered_map<string_view, u32> labels;
  std::unordered_map<string_view, const Statement*> label_lists;
};

class Builder {
 public:
  struct Register {
    bool is_wide, is_temporary;
  };

  explicit Builder(const Module& module) : module(module), scope(new_scope(nullptr)), outermost_(scope) {}

  const Module& module;
  Kernel kernel;
  vector<Register> registers;

 private:
  std::deque<Scope> scopes_;

 public:
  Scope* scope;

  Scope* new_scope(Scope* outer) { return &scopes_.emplace_back(Scope{outer}); }
  Scope* new_function_scope() { return new_scope(outermost_); }

  Operand new_register(bool is_wide, bool is_temporary = true) {
    registers.push_back({is_wide, is_temporary});
    return {u32(registers.size() - 1), false, is_wide};
  }

  Operand constant(u64 value, bool is_wide = false) {
    if (!is_wide) value = u32(value);
    const auto [found, is_new] = constants_[is_wide].try_emplace(value, kernel.constants.size() / kLanes);
    for (int lane = 0; is_new && lane < kLanes; ++lane) {
      kernel.constants.push_back(value);
      if (is_wide) kernel.constants.push_back(value >> 32);
    }
    return {found->second, true, is_wide};
  }

  // The flag of add.cc and addc.
  Operand carry() { return carry_.is_constant ? carry_ = new_register(false, false) : carry_; }

  void declare(const Variable& variable) {
    if (variable.space == Space::kRegister && variable.bytes > u64(variable.type.bits + 7) / 8)
      unsupported({"vector registers"});
    if (variable.space == Space::kRegister && variable.count) scope->register_ranges[variable.name] = &variable;
    else scope->symbols[variable.name] = allocate(variable);
  }

  void declare_kernel_parameter(const Variable& variable) {
    const u64 offset = round_up(kernel.parameter_bytes, variable.alignment);
    kernel.parameters.push_back({offset, variable.bytes});
    kernel.parameter_bytes = offset + variable.bytes;
    if (kernel.parameter_bytes > 1 << 15) malformed({"the kernel's parameters take more than 32 KiB"});
    scope->symbols[variable.name] = at(Space::kParam, offset);
  }

  const Symbol& find(string_view name) {
    if (name.empty()) malformed({"expected a name"});
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    for (Scope* each = scope; each; each = each->outer) {
      if (const auto found = each->symbols.find(name); found != each->symbols.end()) return found->second;
      const auto range = each->register_ranges.find(name.substr(0, digits));
      u64 number = ~u64(0);
      std::from_chars(name.begin() + digits, name.end(), number);
      if (range != each->register_ranges.end() && number < range->second->count)
        return each->symbols[name] = allocate(*range->second);
    }
    const Symbol found = find_outside_functions(name);
    return outermost_->symbols[name] = found;
  }

 private:
  Symbol at(Space space, u64 address) { return {space, constant(address, true), address}; }

  Symbol allocate(const Variable& variable) {
    if (variable.space == Space::kRegister)
      return {Space::kRegister, new_register(variable.bytes > 4, false), 0, variable.type == "pred"};
    if (variable.space == Space::kGlobal) unsupported({"a .global variable inside a function"});
    if (variable.space != Space::kShared) return add_array(Space::kLocal, "a local array", variable.bytes);
    if (variable.is_extern) return at(Space::kShared, Array::address(Kernel::kDynamicShared));
    if (!shared_.count(&variable))  // every call of a function sees the same one
      shared_[&variable] = add_array(Space::kShared, "the shared array " + plain_name(variable.name), variable.bytes);
    return shared_[&variable];
  }

  Symbol add_array(Space space, string label, u64 bytes) {
    vector<Array>& arrays = space == Space::kShared ? kernel.shared : kernel.local;
    u64& total = space == Space::kShared ? kernel.shared_bytes : kernel.local_bytes;
    arrays.push_back({std::move(label), total, bytes});
    total += round_up(bytes, 16);
    if (total > Array::kSpacing / 2)
      unsupported({"more than 512 KiB of ", space == Space::kShared ? "shared" : "local", " arrays"});
    return at(space, Array::address(arrays.size() - 1));
  }

  Symbol find_outside_functions(string_view name) {
    if (const auto found = module.globals.find(name); found != module.globals.end())
      return at(Space::kGlobal, found->second.address);
    for (const Variable& variable : module.syntax.variables)
      if (variable.name == name) return allocate(variable);
    if (name == "WARP_SZ") return at(Space::kGeneric, kLanes);
    if (name == "%reserved_smem_offset_1") return add_array(Space::kShared, "cooperative groups' shared memory", 1024);
    if (const int index = find_special_register(name); index >= 0) {
      kernel.special_registers.push_back({u32(index), new_register(false, false)});
      return {Space::kRegister, kernel.special_registers.back().operand};
    }
    if (module.syntax.functions.count(name)) unsupported({"a pointer to the function ", name});
    const bool is_numbered =
        Tokens::is_digit(name.back()) && name.substr(0, 3) != "%pm" && name.substr(0, 7) != "%envreg";
    if (name.size() > 2 && name[0] == '%' && !is_numbered) unsupported({"the register ", name});
    malformed({name, " is not declared"});
  }

  Scope* const outermost_;
  std::unordered_map<u64, u32> constants_[2];
  std::unordered_map<const Variable*, Symbol> shared_;
  Operand carry_;
};

}  // namespace ptx
