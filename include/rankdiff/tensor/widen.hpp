#pragma once

#include <cstdint>

#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

// Converts `count` elements of a real-valued view to double, along the last dimension from the address `first`.
void widen_row(const TensorView& view, const char* first, int64_t count, double* values);

inline bool exceeds_double_precision(DType dtype) { return dtype == DType::int64 || dtype == DType::uint64; }

// For 64-bit integers: adds `factor` times the rounding error of widen_row to each of `remainders`.
void add_rounding_remainders(const TensorView& view, const char* first, int64_t count, double factor,
                             double* remainders);

}  // namespace rankdiff
