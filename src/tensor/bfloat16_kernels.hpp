#pragma once

#include <optional>

#include "rankdiff/tensor/kernels.hpp"

namespace rankdiff::kernels {

// Like sum_stored_errors, with twice as many elements per vector: each block is summed in fp32, and the blocks in
// double. Returns nullopt if an element is not finite, or if a sum overflows or underflows in fp32.
std::optional<ErrorSums> sum_bfloat16_errors(const StoredRow& target, const StoredRow& golden, int64_t count,
                                             double epsilon);
// The corresponding variant of sum_stored_squares.
std::optional<SquaredSums> sum_bfloat16_squares(const StoredRow& target, const StoredRow& golden, int64_t count);

}  // namespace rankdiff::kernels
