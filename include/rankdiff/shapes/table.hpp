#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "rankdiff/shapes/observations.hpp"

namespace rankdiff {

inline constexpr size_t max_table_bytes = size_t{1} << 30;

struct TableText {
  std::string path;  // for messages
  std::string_view text;
};

// Reads a profiler's CSV (docs/shapes.md) and, optionally, a second one to check. Tables have no dtypes, so all tensors
// get `dtype`.
ShapeObservations read_shape_tables(const TableText& table, const std::optional<TableText>& checked = std::nullopt,
                                    DType dtype = DType::unknown);

}  // namespace rankdiff
