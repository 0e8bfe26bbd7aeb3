// Turn a kernel's statements into instructions: scopes, labels, branches, and calls, which are inlined.
#pragma once
#include "analysis.h"
#include "opcodes.h"

namespace ptx {

// What cannot be run is refused when a thread reaches it, so that the kernel's other paths still run.
inline void run_unsupported(Warp& warp, const Instruction& instruction) {
  unsupported({warp.launch->kernel.refusals[instruction.target], at_line(*warp.launch, warp.pc)});
}

class Decoder {
 public:
  explicit Decoder(const Module& module) : builder_(module) {}

  Kernel decode(const Function& function) {
    Kernel& kernel = builder_.kernel;
    builder_.scope = builder_.new_function_scope();
    for (const Variable& parameter : function.parameters) builder_.declare_kernel_parameter(parameter);
    body(function);
    kernel.code.emplace_back().flow = Flow::kExit;
    for (const Jump& jump : jumps_) kernel.code[jump.pc].target = find_label(jump);
    kernel.max_threads = function.max_threads;
    kernel.shared[Kernel::kDynamicShared].offset = kernel.shared_bytes;
    find_synchronisation(builder_);
    find_flags(kernel);
    find_guesses(kernel);
    find_written_parameters(builder_);
    allocate_rows(builder_);
    return std::move(kernel);
  }

 private:
  static constexpr string_view kEnd = "the end of the function";  // as a label

  struct Jump {
    u32 pc;
    const Scope* scope;
    string_view label;
  };

  void body(const Function& function) {
    Scope* const own = builder_.scope;
    callers_.push_back(&function);
    for (const Statement& each : function.body) {
      try {
        statement(each);
      } catch (Error& error) {
        if (error.kind == Error::kMalformed && error.message.substr(0, 5) != "line ")
          error.message = join({"line ", each.line, ": ", error.message});
        throw;
      }
    }
    callers_.pop_back();
    own->labels[kEnd] = builder_.kernel.code.size();
  }

  void statement(const Statement& each) {
    if (++statements_ > 4 * kMostInstructions)
      throw Error{Error::kMalformed, "too many statements, once calls are inlined"};
    Scope*& scope = builder_.scope;
    switch (each.kind) {
      case Statement::kOpenScope: scope = builder_.new_scope(scope); return;
      case Statement::kCloseScope: scope = scope->outer; return;
      case Statement::kDeclaration: return builder_.declare(*each.variable);
      case Statement::kLabel:
        if (!scope->labels.emplace(each.name, builder_.kernel.code.size()).second)
          malformed({"the label ", each.name, " is defined twice"});
        if (!each.operands.empty()) scope->label_lists[each.name] = &each;
        return;
      case Statement::kInstruction: return instruction(each);
    }
  }

  void instruction(const Statement& each) {
    Form f(builder_, each);
    Kernel& kernel = builder_.kernel;
    const size_t start = kernel.code.size(), jumps = jumps_.size(), depth = callers_.size();
    try {
      if (index_among(f.opcode, "bra brx ret exit call") >= 0) control(f);
      else decode_opcode(f);
      f.require_all_used();
    } catch (const Error& error) {
      if (error.kind != Error::kUnsupported || callers_.size() != depth) throw;
      kernel.code.resize(start), jumps_.resize(jumps);
      f.emit(run_unsupported, Flow::kOther, {}, {}).target = kernel.refusals.size();
      kernel.refusals.push_back(error.message);
    }
  }

  void control(Form& f) {
    f.take("uni");
    if (f.opcode == "call") return call(f);
    if (f.opcode == "brx") return indexed_branch(f);
    if (f.opcode == "bra") return void(branch(f, f.term(0).name));
    if (f.opcode == "ret" && callers_.size() > 1) return void(branch(f, kEnd));
    f.emit(nullptr, Flow::kExit, {}, {});
  }

  Instruction& branch(Form& f, string_view label) {
    jumps_.push_back({u32(builder_.kernel.code.size()), builder_.scope, label});
    return f.emit(nullptr, Flow::kBranch, {}, {});
  }

  void indexed_branch(Form& f) {
    f.required("idx");
    const Statement* list = nullptr;
    for (const Scope* scope = builder_.scope; scope && !list; scope = scope->outer)
      if (const auto found = scope->label_lists.find(f.term(1).name); found != scope->label_lists.end())
        list = found->second;
    if (!list || !f.statement.guard.name.empty()) f.refuse();
    for (size_t i = 0; i < list->operands.size(); ++i) {
      const Operand is_taken =
          f.compute(op<comparison::compare<u32>>, {f.input(0, kB32), f.constant(i), f.constant(2)});
      Instruction& made = branch(f, list->operands[i].name);
      made.guard = is_taken, made.is_guarded = true;
    }
    f.emit(system_calls::run_trap, Flow::kOther, {}, {});
  }

  void call(Form& f) {
    const size_t at = f.term(0).kind == Term::kList;
    const vector<Term> none, &results = at ? f.term(0).items : none,
                             &arguments = f.count() > at + 1 ? f.term(at + 1).items : none;
    const auto found = builder_.module.syntax.functions.find(f.term(at).name);
    if (found == builder_.module.syntax.functions.end()) unsupported({"a call through a function pointer"});
    const Function& callee = found->second;
    if (!callee.has_body) return system_calls::emit_call(f, callee.name, arguments);
    if (std::count(callers_.begin(), callers_.end(), &callee) || callers_.size() > 64) unsupported({"recursion"});
    Scope *const outer = builder_.scope, *const inner = builder_.new_function_scope();
    bind(*inner, callee.results, results), bind(*inner, callee.parameters, arguments);
    builder_.scope = inner;
    if (!f.statement.guard.name.empty()) branch(f, kEnd).is_guard_negated ^= true;
    body(callee);
    builder_.scope = outer;
  }

  // The callee's parameters are the caller's variables.
  void bind(Scope& scope, const vector<Variable>& parameters, const vector<Term>& arguments) {
    if (parameters.size() != arguments.size())
      malformed({"a call has ", arguments.size(), " values for ", parameters.size(), " parameters"});
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].space != Space::kParam || arguments[i].name.empty() ||
          builder_.find(arguments[i].name).space != Space::kLocal)
        unsupported({"a call that passes registers"});
      scope.symbols[parameters[i].name] = builder_.find(arguments[i].name);
    }
  }

  static u32 find_label(const Jump& jump) {
    for (const Scope* scope = jump.scope; scope; scope = scope->outer)
      if (const auto found = scope->labels.find(jump.label); found != scope->labels.end()) return found->second;
    malformed({"there is no label ", jump.label});
  }

  Builder builder_;
  vector<Jump> jumps_;
  vector<const Function*> callers_;
  u64 statements_ = 0;
};

}  // namespace ptx
