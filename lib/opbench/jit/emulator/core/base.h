// Integer types, lane masks, and the errors that end a load or a launch.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace ptx {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using std::string;
using std::string_view;
using std::vector;

constexpr int kLanes = 32;
using Mask = u32;  // a bit for each lane of a warp

inline int first_lane(Mask mask) { return __builtin_ctz(mask); }
inline bool has_lane(Mask mask, int lane) { return mask >> lane & 1; }

// `for (int lane : Lanes{mask})` visits the lanes of a mask, lowest first.
struct Lanes {
  Mask mask;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return first_lane(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator!=(Lanes other) const { return mask != other.mask; }
};

template <class To, class From> To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// One piece of a message: text or an integer.
struct Piece {
  string_view text;
  s64 number = 0;
  bool is_number = false;
  Piece(const char* text) : text(text) {}
  Piece(const string& text) : text(text) {}
  Piece(string_view text) : text(text) {}
  template <class T, class = std::enable_if_t<std::is_integral_v<T>>> Piece(T n) : number(n), is_number(true) {}
};

[[gnu::noinline]] inline string join(std::initializer_list<Piece> pieces) {
  string joined;
  for (const Piece& piece : pieces) joined += piece.is_number ? std::to_string(piece.number) : string(piece.text);
  return joined;
}

struct Error {
  enum Kind { kMalformed = 1, kUnsupported, kFault, kOverflow } kind;  // as in ptx.py
  string message;
};

[[noreturn, gnu::noinline]] inline void malformed(std::initializer_list<Piece> why) {
  throw Error{Error::kMalformed, join(why)};
}

[[noreturn, gnu::noinline]] inline void unsupported(std::initializer_list<Piece> what) {
  throw Error{Error::kUnsupported, join(what)};
}

}  // namespace ptx
