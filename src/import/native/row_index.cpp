#include "import/native/row_index.hpp"

#include <algorithm>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/sketch.hpp"

namespace rankdiff {
namespace {

// The analysis allocates all rows of a parameter, however small the piece in this file is.
constexpr int64_t max_sharded_row_count = int64_t{1} << 28;
constexpr int64_t max_overlap_factor = 8;

int64_t multiply_sizes(std::span<const int64_t> sizes) {
  return std::ranges::fold_left(sizes, int64_t{1}, std::multiplies());
}

int64_t count_row_bytes(const RowLocation& location, std::span<const int64_t> shape) {
  const int64_t element_count = multiply_sizes(shape);
  const bool holds_elements = location.encoding == RowEncoding::elements;
  if (element_count == 0 || location.row_dimension_count > shape.size() || location.sketches_per_row == 0)
    fail("rows of {} dimension(s) do not fit the shape {}", location.row_dimension_count, format_list(shape));
  const int64_t column_count = holds_elements ? 1 : multiply_sizes(shape.subspan(location.row_dimension_count));
  if (column_count % location.sketches_per_row != 0)
    fail("{} sketches for each row do not fit the shape {}", location.sketches_per_row, format_list(shape));
  int64_t row_count = element_count / column_count;
  if (location.is_piece()) {
    if (row_count > max_sharded_row_count)
      fail("a sharded parameter has more than the limit of {} rows", max_sharded_row_count);
    row_count = (location.piece_end - 1) / column_count + 1 - location.piece_begin / column_count;
  }
  if (holds_elements) {
    if (get_size_bytes(location.storage_dtype) == 0 || is_complex(location.storage_dtype))
      fail("elements cannot be stored as {}", get_name(location.storage_dtype));
    return row_count * get_size_bytes(location.storage_dtype);
  }
  const bool has_norms = location.encoding == RowEncoding::sketches_with_norms;
  return row_count * location.sketches_per_row * (sketch_width + has_norms) * get_size_bytes(DType::float32);
}

}  // namespace

uint8_t get_default_row_dimension_count(size_t dimension_count, bool is_parameter_shaped) {
  if (dimension_count < 2) return 0;
  return dimension_count == 2 || (is_parameter_shaped && dimension_count > 3) ? 1 : 2;
}

RowIndex::RowIndex(std::string_view file, size_t begin, size_t end)
    : file_(file),
      begin_(static_cast<int64_t>(begin)),
      end_(static_cast<int64_t>(end)),
      remaining_bytes_(max_overlap_factor * end_) {}

uint64_t RowIndex::hash_rows(const RowLocation& location, std::span<const int64_t> shape) {
  const int64_t byte_count = count_row_bytes(location, shape);
  if (location.offset < begin_ || location.offset > end_ || byte_count > end_ - location.offset)
    fail("a tensor's {} bytes at offset {} lie outside the data, which ends at {}", byte_count, location.offset, end_);
  const uint64_t hash = get_or_compute(hashes_, combine_hashes(location.offset, byte_count), [&] {
    remaining_bytes_ -= byte_count;
    if (remaining_bytes_ < 0) fail("the tensors overlap more than the limit of {} times", max_overlap_factor);
    return XXH3_64bits(&file_[location.offset], byte_count);
  });
  return combine_hashes(hash, location.piece_begin);
}

}  // namespace rankdiff
