#pragma once

#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

// True if both views have the same dtype, shape and element bits. Their strides and byte orders may differ.
bool is_bitwise_equal(const TensorView& first, const TensorView& second);

}  // namespace rankdiff
