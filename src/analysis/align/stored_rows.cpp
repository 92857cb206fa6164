#include "analysis/align/stored_rows.hpp"

#include <algorithm>
#include <cstring>

#include "rankdiff/core/error.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

TensorView bind_stored_vector(std::string_view file, int64_t offset, DType dtype, int64_t count) {
  if (offset < 0 || offset > std::ssize(file) || get_size_bytes(dtype) == 0)
    fail("no tensor is stored at byte {}", offset);
  return bind_storage({dtype, {count}, {1}}, file.substr(offset), 0);
}

// Reads the sketches of `row_count` rows of `column_count` elements.
RowMatrix read_stored_sketches(std::string_view file, int64_t offset, const RowLocation& location, int64_t row_count,
                               int64_t column_count) {
  const int64_t sketch_count = row_count * location.sketches_per_row;
  const bool has_norms = location.encoding == RowEncoding::sketches_with_norms;
  const char* data = bind_stored_vector(file, offset, DType::float32, sketch_count * (sketch_width + has_norms)).data;
  RowMatrix stored = make_zero_rows({sketch_count}, column_count / location.sketches_per_row);
  std::memcpy(stored.sketches.data(), data, sketch_count * sizeof(RowSketch));
  if (has_norms) {
    std::memcpy(stored.squared_norms.data(), data + sketch_count * sizeof(RowSketch), sketch_count * sizeof(float));
  } else {
    stored.squared_norms.clear();
  }
  return location.sketches_per_row == 1 ? stored : merge_consecutive_rows(stored, location.sketches_per_row);
}

void add_rows_at(std::string_view file, int64_t offset, const RowLocation& location, int rank, RowMatrix& matrix) {
  const int64_t element_count = matrix.get_row_count() * matrix.column_count;
  const int64_t begin = location.is_piece() ? location.piece_begin : 0;
  const int64_t end = location.is_piece() ? location.piece_end : element_count;
  if (begin >= end || end > element_count)
    fail("the elements {} to {} are outside a tensor of {}", begin, end, element_count);
  const int64_t first_row = begin / matrix.column_count, row_count = (end - 1) / matrix.column_count + 1 - first_row;
  if (location.encoding == RowEncoding::elements) {
    add_elements(bind_stored_vector(file, offset, location.storage_dtype, end - begin), begin, matrix);
  } else {
    const RowMatrix stored = read_stored_sketches(file, offset, location, row_count, matrix.column_count);
    if (!stored.has_norms()) matrix.squared_norms.clear();
    for (int64_t row = 0; row < row_count; ++row) {
      for (int k = 0; k < sketch_width; ++k) matrix.sketches[first_row + row][k] += stored.sketches[row][k];
      if (matrix.has_norms()) matrix.squared_norms[first_row + row] += stored.squared_norms[row];
    }
  }
  std::fill_n(matrix.ranks.begin() + first_row, row_count, rank);
}

// Returns the dimensions of `value` that count the rows, and the number of columns.
std::pair<Extents, int64_t> split_shape(const Value& value, const RowLocation& location, RowUnit unit) {
  const auto shape = value.get_shape();
  size_t dimension_count = std::min<size_t>(location.row_dimension_count, shape.size());
  if (location.encoding == RowEncoding::elements &&
      (shape.size() < 2 || (shape.size() == 2 && unit == RowUnit::element)))
    dimension_count = shape.size();
  Extents row_shape(shape.begin(), shape.begin() + dimension_count);
  const int64_t column_count = count_elements({shape.begin() + dimension_count, shape.end()});
  if (unit != RowUnit::half_row) return {std::move(row_shape), column_count};
  row_shape.push_back(2);
  return {std::move(row_shape), column_count / 2};
}

RowMatrix read_rows_at(std::string_view file, int64_t offset, const Value& value, const RowLocation& location,
                       RowUnit unit, int rank) {
  auto [row_shape, column_count] = split_shape(value, location, unit);
  if (location.is_piece() || location.encoding == RowEncoding::elements) {
    RowMatrix matrix = make_zero_rows(std::move(row_shape), column_count);
    add_rows_at(file, offset, location, rank, matrix);
    return matrix;
  }
  RowMatrix matrix = read_stored_sketches(file, offset, location, count_elements(row_shape), column_count);
  matrix.row_shape = std::move(row_shape);
  std::ranges::fill(matrix.ranks, rank);
  return matrix;
}

}  // namespace

bool can_split_rows(const Value& value) {
  const std::optional<RowLocation> location = get_row_location(value.file);
  if (!location || value.get_shape().size() < 2 || value.get_shape().back() % 2 != 0) return false;
  return location->encoding == RowEncoding::elements ? location->row_dimension_count < value.get_shape().size()
                                                     : location->sketches_per_row == 2;
}

void add_stored_rows(const Value& value, const RowSource& source, RowUnit unit, std::optional<RowMatrix>& matrix) {
  if (value.get_element_count() == 0) {
    if (!matrix) matrix = make_zero_rows({0}, 1);
    return;
  }
  RowLocation location = *get_row_location(value.file);
  if (unit == RowUnit::half_row) location.sketches_per_row = 1;
  const std::string path = fmt::format("{}/{}",
                                       source.directories->get_path(source.side, source.step, source.rank,
                                                                    split_file_name(value.file).continuation_index),
                                       get_row_file_name(location));
  const std::string_view file = source.directories->get_sketch_bytes(path);
  try {
    if (matrix) {
      add_rows_at(file, location.offset, location, source.rank, *matrix);
    } else {
      matrix = read_rows_at(file, location.offset, value, location, unit, source.rank);
    }
    if (location.subtrahend_offset >= 0)
      add_rows(read_rows_at(file, location.subtrahend_offset, value, location, unit, source.rank), -1, *matrix);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace rankdiff
