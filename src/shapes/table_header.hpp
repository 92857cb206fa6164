#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "rankdiff/shapes/table.hpp"

namespace rankdiff {

// Columns 0 to 3 are the values of ShapeAxis.
enum TableColumn : uint8_t { op_column = 4, input_column, output_column, table_column_count };

struct TableHeader {
  static constexpr size_t absent = SIZE_MAX;

  char separator = ',';
  int row = 0;
  std::array<size_t, table_column_count> cell_indices{};
  std::vector<std::string_view> cells;
  std::string_view body;  // the text after the header row
};

// Finds the header row, skipping title rows, and detects the separator.
TableHeader find_header(const TableText& table);

std::string_view get_column_name(size_t column);

// Strips surrounding spaces and quotes, including the triple quotes that some profilers write.
std::string_view strip_cell(std::string_view cell);

}  // namespace rankdiff
