// Split PTX text into tokens.
#pragma once
#include "base.h"

namespace ptx {

class Tokens {
 public:
  explicit Tokens(string_view text) : text_(text) { advance(); }

  // A name with its dots, a directive, a number, a quoted string, or one other character. Empty at the end.
  string_view peek() const { return token_; }
  int line() const { return line_; }
  bool at_directive() const { return token_.size() > 1 && token_[0] == '.'; }
  bool at_number() const { return !token_.empty() && is_digit(token_[0]); }
  bool at_name() const { return !token_.empty() && (is_word(token_[0]) || token_[0] == '%') && !at_number(); }

  string_view next() {
    if (token_.empty()) expected("more");
    const string_view taken = token_;
    advance();
    return taken;
  }

  bool take(string_view wanted) { return token_ == wanted && (advance(), true); }

  void expect(string_view wanted) {
    if (!take(wanted)) expected(join({"'", wanted, "'"}));
  }

  string_view name() {
    if (!at_name()) expected("a name");
    return next();
  }

  [[noreturn]] void expected(string_view what) const {
    const string found = token_.empty() ? "the end" : join({"'", token_.substr(0, 40), "'"});
    malformed({"line ", line_, ": expected ", what, ", found ", found});
  }

  static bool is_digit(char c) { return c >= '0' && c <= '9'; }

 private:
  static bool is_word(char c) { return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$'; }
  char at(size_t index) const { return index < text_.size() ? text_[index] : '\0'; }

  void skip_past(string_view end) {
    const size_t stop = text_.find(end, position_);
    if (stop == string_view::npos) malformed({"line ", line_, ": there is no closing ", end});
    line_ += std::count(text_.begin() + position_, text_.begin() + stop, '\n');
    position_ = stop + end.size();
  }

  void skip_blanks() {
    while (position_ < text_.size()) {
      const char c = text_[position_];
      if (u8(c) <= ' ') {
        line_ += c == '\n';
        ++position_;
      } else if (c == '/' && at(position_ + 1) == '/') {
        position_ = std::min(text_.find('\n', position_), text_.size());
      } else if (c == '/' && at(position_ + 1) == '*') {
        position_ += 2;
        skip_past("*/");
      } else {
        return;
      }
    }
  }

  void advance() {
    skip_blanks();
    const size_t start = position_;
    const char first = at(start);
    position_ += start < text_.size();
    if (first == '"') {
      skip_past("\"");
    } else if (is_word(first) || first == '%' || first == '.') {
      for (bool is_decimal = is_digit(first);; ++position_) {
        const char c = at(position_);
        const bool is_exponent_sign = is_decimal && (c == '-' || c == '+') && (at(position_ - 1) | 32) == 'e';
        is_decimal &= is_digit(c) || c == '.' || (c | 32) == 'e';
        if (c == ':' && at(position_ + 1) == ':') {
          ++position_;
        } else if (!is_word(c) && !(c == '.' && first != '.') && !is_exponent_sign) {
          break;
        }
      }
    }
    token_ = text_.substr(start, position_ - start);
  }

  string_view text_, token_;
  size_t position_ = 0;
  int line_ = 1;
};

}  // namespace ptx
