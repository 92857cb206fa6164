#include "rankdiff/tensor/view.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_dimension_count = 64;
constexpr int64_t max_element_count = int64_t{1} << 48;
// With strides of 0, a file of a few bytes can describe a tensor that takes hours to iterate over.
constexpr int64_t max_broadcast_element_count = int64_t{1} << 30;

}  // namespace

int64_t count_elements(const Extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Extents get_row_major_strides(const Extents& shape) {
  Extents strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
  return strides;
}

Extents unravel_index(int64_t flat_index, const Extents& shape) {
  Extents position(shape.size());
  for (size_t d = shape.size(); d-- > 0; flat_index /= shape[d]) position[d] = flat_index % shape[d];
  return position;
}

std::string format_extents(const Extents& extents) { return fmt::format("[{}]", fmt::join(extents, ", ")); }

TensorView narrow_dimension(TensorView view, int dimension, int64_t start, int64_t length) {
  view.shape[dimension] = length;
  if (count_elements(view.shape) > 0) view.data += start * view.strides[dimension] * get_size_bytes(view.dtype);
  return view;
}

std::optional<TensorView> reshape_view(TensorView view, const Extents& shape) {
  const int64_t count = count_elements(view.shape);
  if (count != count_elements(shape)) return std::nullopt;
  const Extents row_major = get_row_major_strides(view.shape);
  for (size_t d = 0; d < view.shape.size() && count > 0; ++d) {
    if (view.shape[d] > 1 && view.strides[d] != row_major[d]) return std::nullopt;
  }
  view.shape = shape;
  view.strides = get_row_major_strides(shape);
  return view;
}

void validate_shape(const Extents& shape) {
  if (shape.size() > max_dimension_count)
    fail("the tensor has {} dimensions, more than the limit of {}", shape.size(), max_dimension_count);
  int64_t remaining_capacity = max_element_count;
  for (const int64_t size : shape) {
    if (size < 0 || size > remaining_capacity)
      fail("invalid shape {}: a size is negative, or the element count exceeds the limit of {}", format_extents(shape),
           max_element_count);
    remaining_capacity /= std::max<int64_t>(size, 1);
  }
}

TensorView bind_storage(TensorView view, std::string_view storage, int64_t offset_elements) {
  validate_shape(view.shape);
  const auto is_valid_offset = [](int64_t stride) { return stride >= 0 && stride <= max_element_count; };
  if (view.strides.size() != view.shape.size() || !std::ranges::all_of(view.strides, is_valid_offset)) {
    fail("invalid strides {} for the shape {}", format_extents(view.strides), format_extents(view.shape));
  }
  if (!is_valid_offset(offset_elements)) fail("invalid storage offset {}", offset_elements);
  view.data = storage.data();
  const int64_t count = count_elements(view.shape);
  if (count == 0) return view;

  const int64_t stored_count = std::ssize(storage) / get_size_bytes(view.dtype);
  int64_t remaining_capacity = stored_count - 1 - offset_elements;
  for (size_t d = 0; d < view.shape.size() && remaining_capacity >= 0; ++d) {
    const int64_t steps = view.shape[d] - 1;
    remaining_capacity =
        steps > 0 && view.strides[d] > remaining_capacity / steps ? -1 : remaining_capacity - steps * view.strides[d];
  }
  if (remaining_capacity < 0) {
    fail("the tensor data is truncated: {} bytes are too few for dtype {}, shape {}, strides {} and storage offset {}",
         storage.size(), get_name(view.dtype), format_extents(view.shape), format_extents(view.strides),
         offset_elements);
  }
  if (count > std::max(stored_count, max_broadcast_element_count)) {
    fail("{} stored element(s) are broadcast to the shape {}, which exceeds the limit of {} elements", stored_count,
         format_extents(view.shape), max_broadcast_element_count);
  }
  view.data += offset_elements * get_size_bytes(view.dtype);
  return view;
}

}  // namespace rankdiff
