#pragma once

#include <cstdint>
#include <span>

// SIMD kernels of the error report. No input may be NaN. g is the golden value and d the absolute error.
namespace rankdiff::kernels {

// Writes r = d / (|g| + atol) to `ratios`, with r = 0 where d = 0. Returns the number of elements with d < atol,
// r < rtol or d = 0.
int64_t compute_relative_errors(const double* golden, std::span<const double> errors, double rtol, double atol,
                                double* ratios);

struct ValueRange {
  double min, max, sum;
};
// `numbers` must be non-empty and non-negative.
ValueRange compute_value_range(std::span<const double> numbers);

double sum_squared_deviations(std::span<const double> numbers, double mean);

int64_t count_above(std::span<const double> numbers, double threshold);

// Copies the numbers in [lower_bound, upper_bound] to `copies`, and returns their count.
int64_t copy_between(std::span<const double> numbers, double lower_bound, double upper_bound, double* copies);

struct BracketCounts {
  int64_t below_count = 0, up_to_lower_count = 0, inside_count = 0, up_to_upper_count = 0;

  void add(const BracketCounts& other) {
    below_count += other.below_count;
    up_to_lower_count += other.up_to_lower_count;
    inside_count += other.inside_count;
    up_to_upper_count += other.up_to_upper_count;
  }
};
// Copies the numbers strictly between the bounds to `copies`. Numbers equal to a bound are only counted, because they
// may be the majority.
BracketCounts partition_by_bracket(std::span<const double> numbers, double lower_bound, double upper_bound,
                                   double* copies);

}  // namespace rankdiff::kernels
