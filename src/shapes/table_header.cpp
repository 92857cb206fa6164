#include "shapes/table_header.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "shapes/csv_record.hpp"

namespace rankdiff {
namespace {

constexpr int max_title_rows = 100;
constexpr size_t max_header_bytes = 1 << 16;

// Returns the column that a header cell names (`Input Shapes` matches `input_shape`), or table_column_count if it is
// unknown.
size_t find_column(std::string_view cell) {
  const auto normalize_name = [](std::string_view name) {
    std::string normalized = to_lower_case(name);
    std::erase_if(normalized, [](char character) { return character == ' ' || character == '_' || character == '-'; });
    if (normalized.ends_with("shapes")) normalized.pop_back();
    return normalized;
  };
  const std::string name = normalize_name(strip_cell(cell));
  if (name == "opname" || name == "operator") return op_column;
  if (name == "seqlen" || name == "sequencelength") return length_axis;
  size_t column = 0;
  while (column < table_column_count && normalize_name(get_column_name(column)) != name) ++column;
  return column;
}

bool has_column(const TableHeader& header, size_t column) { return header.cell_indices[column] != TableHeader::absent; }

int count_columns(const TableHeader& header) {
  return static_cast<int>(
      std::ranges::count_if(header.cell_indices, [](size_t cell_index) { return cell_index != TableHeader::absent; }));
}

std::vector<std::string_view> get_missing_columns(const TableHeader& header) {
  std::vector<std::string_view> missing;
  for (const size_t column : {op_column, input_column, output_column}) {
    if (!has_column(header, column)) missing.push_back(get_column_name(column));
  }
  return missing;
}

TableHeader parse_header(std::string_view line, char separator, int row) {
  TableHeader header{separator, row};
  header.cell_indices.fill(TableHeader::absent);
  if (line.size() > max_header_bytes || !consume_csv_record(line, separator, header.cells)) return header;
  for (size_t cell_index = header.cells.size(); cell_index-- > 0;) {
    if (const size_t column = find_column(header.cells[cell_index]); column < table_column_count)
      header.cell_indices[column] = cell_index;
  }
  return header;
}

void check_duplicate_columns(const TableHeader& header, const std::string& path) {
  for (size_t cell_index = 0; cell_index < header.cells.size(); ++cell_index) {
    const size_t column = find_column(header.cells[cell_index]);
    if (column < table_column_count && header.cell_indices[column] != cell_index)
      fail("{}: row {}: columns {} and {} are both {}", path, header.row, header.cell_indices[column] + 1,
           cell_index + 1, get_column_name(column));
  }
}

}  // namespace

std::string_view get_column_name(size_t column) {
  constexpr std::array<std::string_view, 3> names = {"op", "input_shape", "output_shape"};
  return column < op_column ? get_axis_name(column) : names[column - op_column];
}

std::string_view strip_cell(std::string_view cell) {
  const auto is_space = [](char character) { return character == ' ' || character == '\t'; };
  while (!cell.empty() && is_space(cell.front())) cell.remove_prefix(1);
  while (!cell.empty() && is_space(cell.back())) cell.remove_suffix(1);
  if (cell.size() < 2 || cell.front() != '"' || cell.back() != '"') return cell;
  const size_t quotes = cell.size() >= 6 && cell.starts_with(R"(""")") && cell.ends_with(R"(""")") ? 3 : 1;
  return trim(cell.substr(quotes, cell.size() - 2 * quotes));
}

TableHeader find_header(const TableText& table) {
  std::string_view text = table.text;
  if (text.contains('\0'))
    fail("{}: contains NUL bytes, so it may be UTF-16 text or a workbook; save it as CSV in UTF-8", table.path);
  if (constexpr std::string_view byte_order_mark = "\xef\xbb\xbf"; text.starts_with(byte_order_mark))
    text.remove_prefix(byte_order_mark.size());
  if (trim(text).empty()) fail("{}: the table is empty", table.path);
  TableHeader best_candidate = parse_header("", ',', 0);
  for (int row = 1; row <= max_title_rows + 1 && !text.empty(); ++row) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
    for (const char separator : {',', ';', '\t', '|'}) {
      TableHeader header = parse_header(line, separator, row);
      header.body = text;
      if (get_missing_columns(header).empty()) {
        check_duplicate_columns(header, table.path);
        return header;
      }
      if (count_columns(header) > count_columns(best_candidate)) best_candidate = std::move(header);
    }
  }
  if (count_columns(best_candidate) > 1)
    fail("{}: row {}: the header has no column {}", table.path, best_candidate.row,
         fmt::join(get_missing_columns(best_candidate), " and no "));
  fail("{}: no header in the first {} rows; expected op,tp,cp,ep,seq_length,input_shape,output_shape", table.path,
       max_title_rows);
}

}  // namespace rankdiff
