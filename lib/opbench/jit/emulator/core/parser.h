// Parse PTX text. The result refers to the text, which must outlive it.
#pragma once
#include <charconv>

#include "syntax.h"
#include "tokens.h"

namespace ptx {

class Parser {
 public:
  explicit Parser(string_view text) : in_(text) {}

  Syntax parse() {
    in_.expect(".version");
    if (!in_.at_number()) in_.expected("a version");
    in_.next();
    while (!in_.peek().empty()) top_level();
    return std::move(syntax_);
  }

 private:
  static constexpr u64 kMostBytes = 1 << 30;
  static constexpr int kMostNesting = 16, kMostScopes = 256;
  static constexpr int kShifts = 3, kSums = 4;  // precedences

  void top_level() {
    if (in_.take(".target")) {
      do in_.name();
      while (in_.take(","));
    } else if (in_.take(".address_size")) {
      if (integer() != 64) unsupported({"32-bit addresses"});
    } else if (in_.take(".file")) {
      const u64 number = integer();
      if (in_.peek().substr(0, 1) != "\"") in_.expected("a quoted name");
      const string_view quoted = in_.next();
      syntax_.files[number] = quoted.substr(1, quoted.size() - 2);
      while (in_.take(",")) integer();
    } else if (in_.take(".section")) {
      while (in_.next() != "}") {
      }
    } else if (in_.take(".pragma") || in_.take(".alias")) {
      while (in_.next() != ";") {
      }
    } else {
      const bool is_extern = in_.take(".extern");
      in_.take(".visible") || in_.take(".weak") || in_.take(".common");
      if (in_.peek() == ".entry" || in_.peek() == ".func") return function();
      for (Variable& each : declaration(is_extern)) syntax_.variables.push_back(std::move(each));
    }
  }

  void function() {
    Function made;
    made.is_kernel = in_.next() == ".entry";
    made.results = parameters();
    made.name = in_.name();
    made.parameters = parameters();
    while (in_.at_directive()) {
      const string_view directive = in_.next();
      u64 product = 1;
      for (bool more = in_.at_number(); more; more = in_.take(",")) product *= integer();
      if (directive == ".maxntid" || directive == ".reqntid") made.max_threads = product;
      if (directive == ".reqnctapercluster" && product > 1) unsupported({"clusters of blocks"});
      if (directive == ".pragma")
        while (in_.next() != ";") {
        }
    }
    if (!in_.take(";")) {
      in_.expect("{");
      made.has_body = true;
      location_ = 0;
      for (int depth = 1; depth; depth += statement(made.body))
        if (depth > kMostScopes) in_.expected("fewer nested braces");
      made.body.pop_back();
    }
    Function& known = syntax_.functions[made.name];
    if (known.has_body && made.has_body) malformed({made.name, " is defined twice"});
    if (!known.has_body) known = std::move(made);
  }

  vector<Variable> parameters() {
    vector<Variable> all;
    if (!in_.take("(") || in_.take(")")) return all;
    do all.push_back(declarator(attributes()));
    while (in_.take(","));
    in_.expect(")");
    return all;
  }

  // Returns the change in the depth of braces.
  int statement(vector<Statement>& body) {
    const auto add = [&](Statement::Kind kind) -> Statement& {
      Statement& added = body.emplace_back();
      added.kind = kind, added.line = in_.line(), added.location = location_;
      return added;
    };
    if (in_.take("{")) return add(Statement::kOpenScope), 1;
    if (in_.take("}")) return add(Statement::kCloseScope), -1;
    if (in_.take(";")) return 0;
    if (in_.take(".loc")) {
      source_location();
    } else if (in_.take(".pragma") || in_.take(".callprototype") || in_.take(".calltargets")) {
      while (in_.next() != ";") {
      }
    } else if (in_.at_directive()) {
      for (Variable& each : declaration(in_.take(".extern")))
        add(Statement::kDeclaration).variable = std::make_unique<Variable>(std::move(each));
    } else {
      instruction(add(Statement::kInstruction));
    }
    return 0;
  }

  void instruction(Statement& made) {
    if (in_.take("@")) {
      made.guard.negated = in_.take("!");
      made.guard.name = in_.name();
    }
    made.name = in_.name();
    if (in_.take(":")) {
      made.kind = Statement::kLabel;
      if (in_.take(".branchtargets")) made.operands = terms(";", 0);
      return;
    }
    while (in_.at_directive()) made.name += in_.next();
    made.operands = terms(";", 0);
  }

  void source_location() {
    const std::array<u64, 3> own{integer(), integer(), integer()};
    Location made{own[0], own[1]};
    while (in_.take(",")) {
      if (in_.take("inlined_at")) {
        const std::array<u64, 3> call{integer(), integer(), integer()};
        if (!positions_.count(call)) positions_[call] = add_location({call[0], call[1]});
        made.caller = positions_[call];
      } else {
        in_.expect("function_name");
        term(0);
      }
    }
    location_ = positions_[own] = add_location(made);
  }

  u32 add_location(Location location) {
    syntax_.locations.push_back(location);
    return syntax_.locations.size() - 1;
  }

  vector<Variable> declaration(bool is_extern) {
    Variable common = attributes();
    common.is_extern = is_extern;
    vector<Variable> all;
    do all.push_back(declarator(common));
    while (in_.take(","));
    in_.expect(";");
    return all;
  }

  Variable attributes() {
    Variable made;
    if (in_.take(".global") || in_.take(".const")) made.space = Space::kGlobal;
    else if (in_.take(".shared")) made.space = Space::kShared;
    else if (in_.take(".local")) made.space = Space::kLocal;
    else if (in_.take(".param")) made.space = Space::kParam;
    else if (!in_.take(".reg")) in_.expected("a declaration");
    u64 elements = 1;
    bool is_pointer = false;  // what follows `.ptr` describes the memory that is pointed to
    while (in_.at_directive()) {
      const string_view word = in_.next().substr(1);
      if (word == "align") {
        const u64 alignment = size();
        if (__builtin_popcountll(alignment) != 1)
          malformed({"line ", in_.line(), ": the alignment ", alignment, " is no power of two"});
        if (!is_pointer) made.alignment = alignment;
      } else if (word == "v2" || word == "v4") {
        elements = word[1] - '0';
      } else if (word == "attribute") {
        while (in_.next() != ")") {
        }
      } else if (word == "texref" || word == "surfref" || word == "samplerref") {
        unsupported({"textures and surfaces"});
      } else if (type_named(word).bits) {
        made.type = type_named(word);
      } else if (!(is_pointer |= word == "ptr")) {
        malformed({"line ", in_.line(), ": .", word, " is no type"});
      }
    }
    if (!made.type.bits) in_.expected("a type");
    made.bytes = elements * ((made.type.bits + 7) / 8);
    made.alignment = std::max(made.alignment, made.bytes);
    return made;
  }

  Variable declarator(Variable made) {
    made.name = in_.name();
    if (in_.take("<")) {
      made.count = size();
      in_.expect(">");
    }
    while (in_.take("[")) {
      made.bytes *= in_.peek() == "]" ? 0 : size();
      if (made.bytes > kMostBytes) unsupported({"a variable of over 1 GiB"});
      in_.expect("]");
    }
    if (in_.take("=")) flatten(term(0), made.initial);
    made.bytes = std::max<u64>(made.bytes, made.initial.size() * ((made.type.bits + 7) / 8));
    return made;
  }

  static void flatten(const Term& term, vector<Term>& all) {
    if (term.kind != Term::kList) return all.push_back(term);
    for (const Term& item : term.items) flatten(item, all);
  }

  vector<Term> terms(string_view end, int depth) {
    vector<Term> all;
    if (in_.take(end)) return all;
    do all.push_back(term(depth));
    while (in_.take(","));
    in_.expect(end);
    return all;
  }

  Term first_of(string_view end, int depth) {
    if (in_.peek() == end) in_.expected("an address");
    return terms(end, depth)[0];
  }

  Term term(int depth) {
    if (depth > kMostNesting) in_.expected("fewer nested brackets");
    Term made;
    if (in_.take("[")) {
      made = first_of("]", depth + 1);  // only textures and tensor maps have more
      made.kind = Term::kAddress;
    } else if (in_.peek() == "{" || in_.peek() == "(") {
      const bool is_round = in_.next() == "(";
      made.kind = Term::kList;
      made.items = terms(is_round ? ")" : "}", depth + 1);
      if (is_round && made.items.size() == 1 && made.items[0].kind == Term::kInteger)
        return Term{Term::kInteger, false, {}, expression(made.items[0].value, 0, depth)};
    } else if ((made.negated = in_.take("!")) || in_.at_name()) {
      made.name = in_.name();
      if (made.name == "generic" && in_.take("(")) made = first_of(")", depth + 1);
      made.value = expression(made.value, kSums, depth);
      if (in_.take("|")) return Term{Term::kList, false, {}, 0, {made, term(depth + 1)}};
    } else {
      made = in_.peek() == "~" ? Term{Term::kInteger, false, {}, factor(depth)} : number();
      if (made.kind == Term::kInteger) made.value = expression(made.value, 0, depth);
    }
    return made;
  }

  // The rest of a constant expression that starts with `a`, up to an operator whose precedence is below `least`.
  u64 expression(u64 a, int least, int depth) {
    constexpr string_view kOperators = "|^&<>+-*/";
    constexpr int kPrecedences[] = {0, 1, 2, kShifts, kShifts, kSums, kSums, 5, 5};
    for (;;) {
      const size_t which = in_.peek().size() == 1 ? kOperators.find(in_.peek()) : string_view::npos;
      if (which == string_view::npos || kPrecedences[which] < least) return a;
      const string_view sign = in_.next();
      if (kPrecedences[which] == kShifts) in_.expect(sign);
      const u64 b = expression(factor(depth), kPrecedences[which] + 1, depth);
      if (sign == "/" && s64(b) <= 0) malformed({"line ", in_.line(), ": a constant is divided by ", s64(b)});
      const u64 results[] = {a | b, a ^ b, a & b, a << b % 64, u64(s64(a) >> b % 64), a + b, a - b, a * b};
      a = sign == "/" ? s64(a) / s64(b) : results[which];
    }
  }

  u64 factor(int depth) {
    if (depth > kMostNesting) in_.expected("fewer nested brackets");
    if (in_.take("~")) return ~factor(depth + 1);
    if (!in_.take("(")) return integer();
    const u64 value = expression(factor(depth + 1), 0, depth + 1);
    in_.expect(")");
    return value;
  }

  u64 integer() {
    const Term read = number();
    if (read.kind != Term::kInteger) malformed({"line ", in_.line(), ": expected an integer, found a float"});
    return read.value;
  }

  u64 size() {
    const u64 value = integer();
    if (value > kMostBytes) malformed({"line ", in_.line(), ": the size ", value, " is out of range"});
    return value;
  }

  Term number() {
    const bool negative = in_.take("-");
    if (!in_.at_number()) in_.expected("a number");
    string_view digits = in_.peek();
    const char prefix = digits.size() > 1 && digits[0] == '0' ? digits[1] | 32 : 0;
    Term made{prefix == 'f' ? Term::kFloat32 : prefix == 'd' ? Term::kFloat64 : Term::kInteger};
    std::from_chars_result read;
    if (made.kind == Term::kInteger && prefix != 'x' && digits.find_first_of(".eE") != string_view::npos) {
      double value = 0;
      read = std::from_chars(digits.begin(), digits.end(), value);
      made = {Term::kFloat64, false, {}, bit_cast<u64>(value)};
    } else {
      if (digits.back() == 'U') digits.remove_suffix(1);
      const int base = prefix == 'x' || made.kind != Term::kInteger ? 16
                       : prefix == 'b'                              ? 2
                       : digits[0] == '0'                           ? 8
                                                                    : 10;
      read = std::from_chars(digits.begin() + (base == 16 || base == 2 ? 2 : 0), digits.end(), made.value, base);
    }
    if (read.ec != std::errc() || read.ptr != digits.end()) in_.expected("a number");
    in_.next();
    if (negative && made.kind == Term::kInteger) made.value = -made.value;
    else if (negative) made.value ^= u64(1) << (made.kind == Term::kFloat32 ? 31 : 63);
    return made;
  }

  Tokens in_;
  Syntax syntax_;
  u32 location_ = 0;
  std::map<std::array<u64, 3>, u32> positions_;  // the latest location at each file, line and column
};

}  // namespace ptx
