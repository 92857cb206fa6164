#include "rankdiff/report/csv.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

std::string encode_csv_cell(std::string_view cell) {
  if (cell.empty()) return {};
  // Some spreadsheets strip whitespace before they test for a formula.
  const bool is_formula = trim(cell).find_first_of("=+-@") == 0;
  thread_local std::ostringstream stream;
  stream << std::quoted((is_formula ? "'" : "") + escape_control_characters(cell), '"', '"');
  return std::move(stream).str();
}

}  // namespace

void CsvWriter::add_text(std::string_view cell) { add_encoded(encode_csv_cell(cell)); }

void CsvWriter::add_text(Symbol cell) {
  add_encoded(get_or_compute(encoded_, cell, [&] { return encode_csv_cell(get_text(cell)); }));
}

void CsvWriter::add_real(auto cell) {
  if (std::isnan(cell)) return add_encoded("nan");
  if (cell == -INFINITY) return add_encoded("'-inf");
  std::array<char, 32> digits{};
  add_encoded({digits.data(), std::to_chars(digits.begin(), digits.end(), cell).ptr});
}

void CsvWriter::add_number(double cell) { add_real(cell); }

void CsvWriter::add_number(float cell) { add_real(cell); }

void CsvWriter::end_row() {
  rows_ += '\n';
  in_row_ = false;
}

}  // namespace rankdiff
