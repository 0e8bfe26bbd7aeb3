// A loaded module: its syntax, its variables in global memory, and its source lines.
#pragma once
#include <deque>

#include "kernel.h"
#include "parser.h"

namespace ptx {

// A number as the bits of a value of `type`.
inline u64 literal(const Term& term, Type type) {
  if (term.kind == Term::kFloat64 && type.bits == 32) return bit_cast<u32>(float(bit_cast<double>(term.value)));
  if (term.kind == Term::kFloat32 && type == "f64") return bit_cast<u64>(double(bit_cast<float>(u32(term.value))));
  return term.value;
}

// "tile" from the mangled name of a variable, such as _ZZ7reversePKfPfiE4tile.
inline string plain_name(string_view name) {
  if (name.substr(0, 2) != "_Z") return string(name);
  for (size_t start = name.size() - 1; start > 2; --start) {
    size_t length = 0;
    const char* word = std::from_chars(name.begin() + start, name.end(), length).ptr;
    if (!length || length > size_t(name.end() - word) || name[start - 1] != 'E') continue;
    const string_view rest(word + length, name.end() - word - length);
    if (rest.empty() || rest[0] == '_') return string(word, length);
  }
  return string(name);
}

class Module {
 public:
  struct Global {
    vector<char> memory;
    u64 address, bytes;
  };

  // Source lines in the `libraries` folders are left out of messages.
  Module(string text, vector<string> libraries)
      : text_(std::move(text)), libraries_(std::move(libraries)), syntax(Parser(text_).parse()) {
    for (const Variable& variable : syntax.variables)
      if (variable.space == Space::kGlobal) allocate(variable);
    for (const Variable& variable : syntax.variables)
      if (variable.space == Space::kGlobal) initialise(variable);
  }

  // ", inner.cu:3, outer.cu:24": a line, and those that it was inlined at.
  string source_lines(u32 location) const {
    string lines, last;
    for (; location; location = syntax.locations[location].caller) {
      const Location& at = syntax.locations[location];
      const auto file = syntax.files.find(at.file);
      if (!at.line || file == syntax.files.end() || is_library(file->second)) continue;
      const string line = join({", ", file->second.substr(file->second.rfind('/') + 1), ":", at.line});
      if (line != last) lines += last = line;
    }
    return lines;
  }

 private:
  void allocate(const Variable& variable) {
    const u64 alignment = std::max<u64>(variable.alignment, 16);
    Global& global = globals[variable.name];
    if (variable.bytes < global.memory.size()) malformed({variable.name, " is declared twice"});
    global.memory.resize(variable.bytes + alignment);
    global.address = round_up(u64(global.memory.data()), alignment);
    global.bytes = variable.bytes;
  }

  void initialise(const Variable& variable) {
    const int bytes = std::min((variable.type.bits + 7) / 8, 8);
    char* next = reinterpret_cast<char*>(globals[variable.name].address);
    for (const Term& term : variable.initial) {
      const auto named = globals.find(term.name);
      const u64 value = literal(term, variable.type) + (named == globals.end() ? 0 : named->second.address);
      std::memcpy(next, &value, bytes);
      next += bytes;
    }
  }

  bool is_library(string_view file) const {
    for (const string& folder : libraries_)
      if (file.substr(0, folder.size()) == folder) return true;
    return false;
  }

  const string text_;
  const vector<string> libraries_;

 public:
  Syntax syntax;
  std::map<string_view, Global> globals;
  std::deque<Kernel> kernels;  // those that have been decoded
};

}  // namespace ptx
