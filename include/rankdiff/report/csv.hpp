#pragma once

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>
#include <utility>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/symbol.hpp"

namespace rankdiff {

// Builds CSV text, and escapes cells so that spreadsheets do not evaluate them as formulas.
class CsvWriter {
 public:
  // Quotes `cell`, escapes control characters, and prepends an apostrophe if it starts like a formula.
  void add_text(std::string_view cell);
  // As above, but caches the encoding of each Symbol.
  void add_text(Symbol cell);
  // Writes the shortest round-trip representation, `nan`, `inf` or `'-inf` (a bare `-inf` would be a formula).
  void add_number(double cell);
  void add_number(float cell);
  void add_number(std::integral auto cell) { add_encoded(fmt::format_int(cell).c_str()); }
  void add_blank() { add_encoded(""); }
  void end_row();

  // Returns the rows written so far and clears the buffer.
  std::string take_rows() { return std::exchange(rows_, {}); }

 private:
  void add_encoded(std::string_view encoded) {
    if (std::exchange(in_row_, true)) rows_ += ',';
    rows_ += encoded;
  }
  void add_real(auto cell);

  std::string rows_;
  bool in_row_ = false;
  FlatMap<Symbol, std::string> encoded_;
};

}  // namespace rankdiff
