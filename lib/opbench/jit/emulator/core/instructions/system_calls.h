// printf, assert, trap and sleep.
#pragma once
#include "memory.h"

namespace ptx::system_calls {

template <class T> T read(Warp& warp, int lane, Space space, u64 address) {
  return *reinterpret_cast<const T*>(locate(warp, lane, space, address, sizeof(T), false).data);
}

// A call's inputs are the addresses of its parameters, in local memory.
template <class T> T argument(Warp& warp, const Instruction& instruction, size_t index, int lane) {
  return read<T>(warp, lane, Space::kLocal, warp.get(instruction.input(index), lane));
}

inline string text_at(Warp& warp, int lane, u64 address) {
  string text;
  while (address && read<char>(warp, lane, Space::kGeneric, address))
    text += read<char>(warp, lane, Space::kGeneric, address++);
  return text;
}

template <class T> string formatted(const string& format, T value) {
  string text(std::clamp(std::snprintf(nullptr, 0, format.c_str(), value), 0, 1 << 16), ' ');
  std::snprintf(text.data(), text.size() + 1, format.c_str(), value);
  return text;
}

inline string format(Warp& warp, int lane, const string& pattern, u64 arguments) {
  const auto next = [&](auto kind) {
    arguments = round_up(arguments, sizeof kind) + sizeof kind;
    return read<decltype(kind)>(warp, lane, Space::kGeneric, arguments - sizeof kind);
  };
  string text;
  for (size_t at = 0; at < pattern.size(); ++at) {
    const size_t length = pattern.find_first_not_of("#0- +.123456789*", at + 1),
                 end = pattern.find_first_not_of("hlzjt", length);
    if (pattern[at] != '%' || end == string::npos) {
      text += pattern[at];
      continue;
    }
    string prefix = pattern.substr(at, length - at);
    for (size_t star; (star = prefix.find('*')) != string::npos;) prefix.replace(star, 1, std::to_string(next(s32())));
    const string kind(1, pattern[end]), size = pattern.substr(length, end - length);
    if (index_among(kind, "f F e E g G a A") >= 0) text += formatted(prefix + kind, next(double()));
    else if (kind == "s") text += formatted(prefix + kind, text_at(warp, lane, next(u64())).c_str());
    else if (kind == "p") text += hexadecimal(next(u64()));
    else if (index_among(kind, "d i u x X o c") < 0) text += kind;
    else if (size.empty() || size[0] == 'h' || kind == "c")
      text += formatted(prefix + (size == "h" || size == "hh" ? size : "") + kind, next(s32()));
    else text += formatted(prefix + "ll" + kind, next(0ll));
    at = end;
  }
  return text;
}

inline void run_printf(Warp& warp, const Instruction& instruction) {
  constexpr size_t kMostOutput = 1 << 20;  // a card's buffer is as large, and drops the rest too
  for (int lane : Lanes{warp.launch->output.size() < kMostOutput ? warp.active : 0}) {
    const string pattern = text_at(warp, lane, argument<u64>(warp, instruction, 0, lane));
    warp.launch->output += format(warp, lane, pattern, argument<u64>(warp, instruction, 1, lane));
  }
}

inline void run_failed_assert(Warp& warp, const Instruction& instruction) {
  const int lane = first_lane(warp.active);
  fault(warp, lane, {"device-side assert: ", text_at(warp, lane, argument<u64>(warp, instruction, 0, lane))});
}

inline void run_trap(Warp& warp, const Instruction&) { fault(warp, first_lane(warp.active), {"the kernel traps"}); }
inline void run_sleep(Warp& warp, const Instruction&) { warp.has_polled = true; }

inline void decode_trap(Form& f) { f.emit(run_trap, Flow::kOther, {}, {}); }
inline void decode_sleep(Form& f) { f.emit(run_sleep, Flow::kOther, {}, {f.input(0, f.type("u32"))}); }

// Kernels run one after another, so there is none to wait for or to start early.
inline void decode_grid_dependency(Form& f) { f.required("wait launch_dependents"); }

inline void emit_call(Form& f, string_view name, const vector<Term>& arguments) {
  const Handler run = name == "vprintf" ? run_printf : name == "__assertfail" ? run_failed_assert : nullptr;
  if (!run || arguments.size() < 2) unsupported({"a kernel's call to ", name});
  f.emit(run, Flow::kOther, {}, {f.input(arguments[0], kB64), f.input(arguments[1], kB64)});
}

}  // namespace ptx::system_calls
