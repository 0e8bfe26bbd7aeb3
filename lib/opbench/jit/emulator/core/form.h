// One statement while it is decoded. A decoder takes the modifiers that it knows, and any that is left is refused.
#pragma once
#include "builder.h"
#include "elementwise.h"

namespace ptx {

// The place of `word` among the space-separated `words`, or -1.
inline int index_among(string_view word, string_view words) {
  for (int index = 0;; ++index) {
    const size_t end = words.find(' ');
    if (words.substr(0, end) == word) return index;
    if (end == string_view::npos) return -1;
    words.remove_prefix(end + 1);
  }
}

class Form {
 public:
  Form(Builder& builder, const Statement& statement)
      : builder(builder), statement(statement), start_(builder.kernel.code.size()) {
    string_view rest = statement.name;
    opcode = rest.substr(0, rest.find('.'));
    for (size_t dot; (dot = rest.find('.')) != string_view::npos;) {
      rest.remove_prefix(dot + 1);
      modifiers_.push_back(rest.substr(0, rest.find('.')));
    }
    if (!statement.guard.name.empty()) guard_ = output(statement.guard, kPredicate);
  }

  Builder& builder;
  const Statement& statement;
  string_view opcode;

  // Modifiers.

  // Take the first modifier that is one of `words`, and give its place among them, or -1.
  [[gnu::noinline]] int optional(string_view words) {
    for (auto each = modifiers_.begin(); each != modifiers_.end(); ++each) {
      if (const int index = index_among(*each, words); index >= 0) {
        taken_ = *each;
        modifiers_.erase(each);
        return index;
      }
    }
    return -1;
  }

  bool take(string_view words) { return optional(words) >= 0; }

  int required(string_view words) {
    const int index = optional(words);
    return index < 0 ? refuse(), 0 : index;
  }

  [[gnu::noinline]] Type type(string_view names) { return required(names), type_named(taken_); }

  bool has(string_view words) const {
    return std::any_of(modifiers_.begin(), modifiers_.end(),
                       [&](string_view each) { return index_among(each, words) >= 0; });
  }

  [[noreturn, gnu::noinline]] void refuse() const { unsupported({"the PTX instruction ", statement.name}); }

  // Call it once the decoder has returned.
  void require_all_used() const {
    if (!modifiers_.empty() || used_ < statement.operands.size()) refuse();
  }

  // Operands.

  size_t count() const { return statement.operands.size(); }

  [[gnu::noinline]] const Term& term(size_t index) {
    if (index >= count()) wrong_operands({statement.name, " has too few operands"});
    used_ = std::max(used_, index + 1);
    return statement.operands[index];
  }

  // The items of a list, or the one operand that stands in its place. 0: any number of them.
  [[gnu::noinline]] vector<const Term*> items(size_t index, size_t wanted) {
    const Term& whole = term(index);
    vector<const Term*> all;
    for (const Term& item : whole.items) all.push_back(&item);
    if (whole.kind != Term::kList) all.push_back(&whole);
    if (all.empty() || (wanted && all.size() != wanted))
      wrong_operands({"operand ", index + 1, " of ", statement.name, " has ", all.size(), " elements"});
    return all;
  }

  Operand constant(u64 value, bool is_wide = false) { return builder.constant(value, is_wide); }
  Operand input(size_t index, Type type) { return input(term(index), type); }

  // A 64-bit register that stands for a narrower type is cut down.
  [[gnu::noinline]] Operand input(const Term& term, Type type) {
    const bool is_wide = type.bits == 64;
    if (term.kind == Term::kAddress || term.kind == Term::kList)
      wrong_operands({statement.name, " takes a value here"});
    if (term.kind != Term::kName) return constant(type == "pred" ? term.value != 0 : literal(term, type), is_wide);
    const Symbol& symbol = builder.find(term.name);
    if (symbol.space != Space::kRegister) return constant(symbol.address + term.value, is_wide);
    if (term.value) refuse();
    if (is_wide && !symbol.operand.is_wide) wrong_size();
    if (term.negated) return compute(op<bit_xor<u32>>, {symbol.operand, constant(1)});
    if (!is_wide && symbol.operand.is_wide) return compute(op<low_word>, {symbol.operand}, Arithmetic::kCopy);
    return symbol.operand;
  }

  // The register may be wider than the type, as in a load.
  [[gnu::noinline]] Operand any_output(const Term& term, Type type) {
    if (term.kind == Term::kName && term.name == "_") return builder.new_register(type.bits == 64);
    if (term.kind != Term::kName || builder.find(term.name).space != Space::kRegister)
      wrong_operands({statement.name, " needs a register here"});
    const Operand operand = builder.find(term.name).operand;
    if (type.bits == 64 && !operand.is_wide) wrong_size();
    return operand;
  }

  Operand output(const Term& term, Type type) {
    const Operand operand = any_output(term, type);
    if (operand.is_wide != (type.bits == 64)) wrong_size();
    return operand;
  }

  struct Address {
    Space space;
    Operand base;
    s64 offset;
  };

  [[gnu::noinline]] Address address(size_t index, Space space) {
    const Term& given = term(index);
    if (given.kind != Term::kAddress) wrong_operands({statement.name, " needs an address as operand ", index + 1});
    if (given.name.empty()) return {space, constant(0, true), s64(given.value)};
    const Symbol& symbol = builder.find(given.name);
    return {symbol.space == Space::kRegister ? space : symbol.space, symbol.operand, s64(given.value)};
  }

  // Instructions.

  [[gnu::noinline]] Instruction& emit(Handler run, Flow flow, const vector<Operand>& outputs,
                                      const vector<Operand>& inputs) {
    if (builder.kernel.code.size() + 1 >= kMostInstructions) unsupported({"a kernel of over a million instructions"});
    Instruction& made = builder.kernel.code.emplace_back();
    made.run = run, made.flow = flow, made.outputs = outputs.size();
    made.operands.reserve(outputs.size() + inputs.size());
    made.operands.assign(outputs.begin(), outputs.end());
    made.operands.insert(made.operands.end(), inputs.begin(), inputs.end());
    made.guard = guard_, made.is_guarded = !guard_.is_constant, made.is_guard_negated = statement.guard.negated;
    made.location = statement.location, made.statement = &statement;
    if (flow != Flow::kCompute) made.undefined = Undefined::kNever;
    return made;
  }

  // Emit a function of the inputs, into a new register.
  [[gnu::noinline]] Operand compute(const Elementwise& function, std::initializer_list<Operand> inputs,
                                    Arithmetic arithmetic = Arithmetic::kNone, bool is_signed = false) {
    u8 wide = 0, count = 0;
    for (const Operand& input : inputs) wide |= input.is_wide << count++;
    if (wide != function.wide_inputs || count != function.inputs) wrong_size();
    const Operand result = builder.new_register(function.is_wide);
    Instruction& made = emit(function.run, Flow::kCompute, {result}, inputs);
    made.arithmetic = arithmetic, made.is_signed = is_signed;
    return result;
  }

  // Likewise, for a function that joins or picks from its inputs: one defined input may define the result.
  Operand combine(const Elementwise& function, std::initializer_list<Operand> inputs,
                  Arithmetic arithmetic = Arithmetic::kModular) {
    const Operand result = compute(function, inputs, arithmetic);
    last().undefined = Undefined::kIfAll;
    return result;
  }

  Instruction& last() { return builder.kernel.code.back(); }

  // Put a value into a register. The instruction that has just computed it writes there itself.
  [[gnu::noinline]] void assign(Operand target, Operand value) {
    if (target.is_wide != value.is_wide) wrong_size();
    const bool is_fresh = builder.kernel.code.size() > start_ && last().outputs && !value.is_constant &&
                          last().operands[0].row == value.row && builder.registers[value.row].is_temporary;
    if (!is_fresh) compute(value.is_wide ? op<copy<u64>> : op<copy<u32>>, {value}, Arithmetic::kCopy);
    last().operands[0] = target;
  }

  // Put a value into the first operand.
  void result(Operand value) { assign(any_output(term(0), kB32), value); }

 private:
  // A modifier that is left may call for other operands, as .sp does in mma.
  [[noreturn, gnu::noinline]] void wrong_operands(std::initializer_list<Piece> why) const {
    if (!modifiers_.empty()) refuse();
    malformed(why);
  }

  [[noreturn, gnu::noinline]] void wrong_size() const {
    wrong_operands({"a register of ", statement.name, " has the wrong size"});
  }

  vector<string_view> modifiers_;
  string_view taken_;
  Operand guard_;
  size_t start_, used_ = 0;
};

}  // namespace ptx
