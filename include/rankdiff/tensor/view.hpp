#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankdiff/core/dtype.hpp"

namespace rankdiff {

// One number per dimension: a shape, strides or a position.
using Extents = std::vector<int64_t>;

// A non-owning, strided view of tensor elements, which need not be aligned.
struct TensorView {
  DType dtype = DType::unknown;
  Extents shape;
  Extents strides;  // in elements, never negative
  const char* data = nullptr;
  bool byte_swapped = false;  // true if the stored byte order is not this machine's
};

int64_t count_elements(const Extents& shape);
Extents get_row_major_strides(const Extents& shape);
// Converts a row-major `flat_index` to one index per dimension, like numpy.unravel_index.
Extents unravel_index(int64_t flat_index, const Extents& shape);
// Returns a string such as "[4, 1024]".
std::string format_extents(const Extents& extents);

// Returns the indices [start, start + length) of `dimension`, like torch.narrow.
TensorView narrow_dimension(TensorView view, int dimension, int64_t start, int64_t length);

// Returns nullopt if `shape` has a different element count, or if `view` is not contiguous in row-major order.
std::optional<TensorView> reshape_view(TensorView view, const Extents& shape);

// Validates a shape that was read from a file, so that the functions above cannot overflow. Throws if it is invalid.
void validate_shape(const Extents& shape);

// Points `view`, whose metadata was read from a file, into `storage`. Throws if any element lies outside `storage`.
TensorView bind_storage(TensorView view, std::string_view storage, int64_t offset_elements);

}  // namespace rankdiff
