#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace rankdiff {

// Relative tolerances for `match_parallel_size`: for a scalar argument, and for a factor measured between two tensors.
inline constexpr double argument_factor_tolerance = 1e-6, measured_factor_tolerance = 0.01;

struct ParallelSizeMatch {
  size_t index = 0;            // into `sizes`
  bool is_reciprocal = false;  // the factor is 1 / sizes[index]
};

// Returns the first of `sizes` that equals `factor` or 1 / `factor` within the relative `tolerance`. An entry of
// `sizes` is a parallel size, or the ratio of the two runs' sizes.
std::optional<ParallelSizeMatch> match_parallel_size(double factor, std::span<const double> sizes, double tolerance);

}  // namespace rankdiff
