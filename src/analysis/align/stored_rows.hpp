#pragma once

#include <optional>

#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/tensor/row_matrix.hpp"
#include "rankdiff/trace/value.hpp"

namespace rankdiff {

// The rank and step whose file holds a value's rows.
struct RowSource {
  const DumpDirectories* directories = nullptr;
  Side side = target_side;
  int step = 0, rank = 0;
};

// What counts as one row of a matrix that is read.
enum class RowUnit : uint8_t {
  row,
  half_row,  // requires can_split_rows()
  element,   // for a matrix whose elements are stored; otherwise like `row`
};

// Whether the trace permits a separate sketch for each half of the rows of `value`.
bool can_split_rows(const Value& value);

// Reads the rows of `value` into `matrix`, which is created if it is empty, so that the pieces of a sharded parameter
// fill one matrix. Errors name the file.
void add_stored_rows(const Value& value, const RowSource& source, RowUnit unit, std::optional<RowMatrix>& matrix);

}  // namespace rankdiff
