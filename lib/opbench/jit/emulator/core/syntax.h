// PTX as it is written: types, variables, statements and functions.
#pragma once
#include "base.h"

namespace ptx {

enum class Space : u8 { kGeneric, kGlobal, kShared, kLocal, kParam, kRegister };

struct Type {
  string_view name;
  int bits = 0;   // of the register that holds it
  char kind = 0;  // b, u, s; f for float32 and float64; h for narrower floats; p for a predicate

  bool is_signed() const { return kind == 's'; }
  bool is_pair() const { return name.size() > 2 && name.substr(name.size() - 2) == "x2"; }
  bool operator==(string_view other) const { return name == other; }
};

constexpr Type kTypes[] = {
    {"b32", 32, 'b'},   {"s32", 32, 's'},    {"u32", 32, 'u'},  {"f32", 32, 'f'},    {"b64", 64, 'b'},
    {"s64", 64, 's'},   {"u64", 64, 'u'},    {"f64", 64, 'f'},  {"b16", 16, 'b'},    {"s16", 16, 's'},
    {"u16", 16, 'u'},   {"pred", 1, 'p'},    {"b8", 8, 'b'},    {"s8", 8, 's'},      {"u8", 8, 'u'},
    {"f16", 16, 'h'},   {"f16x2", 32, 'h'},  {"bf16", 16, 'h'}, {"bf16x2", 32, 'h'}, {"tf32", 32, 'h'},
    {"e4m3", 8, 'h'},   {"e4m3x2", 16, 'h'}, {"e5m2", 8, 'h'},  {"e5m2x2", 16, 'h'}, {"b128", 128, 'b'},
    {"u16x2", 32, 'u'}, {"s16x2", 32, 's'},
};
constexpr Type kB32 = kTypes[0], kF32 = kTypes[3], kB64 = kTypes[4], kPredicate = kTypes[11];

inline Type type_named(string_view name) {
  for (const Type& type : kTypes)
    if (type == name) return type;
  return {};
}

// An operand. An address is `[name + value]`; `{a, b}`, `(a, b)` and `a|b` are lists.
struct Term {
  enum Kind : u8 { kName, kInteger, kFloat32, kFloat64, kAddress, kList } kind = kName;
  bool negated = false;
  string_view name;
  u64 value = 0;  // of a float, its bits
  vector<Term> items;
};

struct Variable {
  Space space = Space::kRegister;
  string_view name;
  Type type;
  u64 alignment = 1, bytes = 0;
  u64 count = 0;  // `%r<count>` declares that many registers
  bool is_extern = false;
  vector<Term> initial;
};

struct Statement {
  enum Kind : u8 { kInstruction, kLabel, kDeclaration, kOpenScope, kCloseScope } kind = kInstruction;
  string name;  // the opcode with its modifiers, or the label
  Term guard;
  vector<Term> operands;
  std::unique_ptr<Variable> variable;
  int line = 0;      // in the PTX
  u32 location = 0;  // in the source
};

struct Function {
  string_view name;
  bool is_kernel = false, has_body = false;
  vector<Variable> results, parameters;
  vector<Statement> body;
  u64 max_threads = 1024;
};

// A source line, and the place that it was inlined at. Index 0 means unknown.
struct Location {
  u64 file = 0, line = 0;
  u32 caller = 0;
};

struct Syntax {
  std::unordered_map<string_view, Function> functions;
  vector<Variable> variables;
  std::map<u64, string_view> files;
  vector<Location> locations = vector<Location>(1);
};

}  // namespace ptx
