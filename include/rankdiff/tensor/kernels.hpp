#pragma once

#include <cstdint>
#include <span>

#include "rankdiff/tensor/view.hpp"

// SIMD kernels. Each dispatches to the best instruction set of the CPU, and computes in double unless noted.
// Throughout, t is the target, g the golden and d = |t - g|.
namespace rankdiff::kernels {

struct ErrorSums {
  double squared_error = 0, squared_target = 0, squared_golden = 0, dot_product = 0;
  double max_error = -1;    // negative if there are no elements
  int64_t worst_index = 0;  // index of the first element whose error is `max_error`
  // Statistics of msprobe's relative error r = d / |g|, with an epsilon as the divisor where g is zero.
  double max_ratio = 0;
  int64_t above_one_thousandth_count = 0, above_five_thousandths_count = 0;
  // Statistics of the dual benchmark's relative error q = d / (|g| + 1e-7), or d where g is zero.
  double max_damped_ratio = 0, damped_ratio_sum = 0;

  void add(const ErrorSums& other);
};

// Contiguous elements in the machine's byte order.
struct StoredRow {
  DType dtype;
  const char* data;
  int64_t prefetch_distance_bytes = 0;  // offset from the current element to the address to prefetch
};

// True if the kernels can read the rows of `view` in place, without conversion.
bool can_read_in_place(const TensorView& view);
StoredRow make_stored_row(const TensorView& view, const char* first);

void widen_to_doubles(const StoredRow& row, int64_t count, double* values);

struct RatioSettings {
  double epsilon;
  double known_max_ratio = 0;  // lower bound for ErrorSums::max_ratio; smaller ratios need no division
};

// Both rows must have the same dtype. If an element is NaN or infinite, so is `squared_error`, and the other fields are
// undefined. bf16 rows are summed in fp32 blocks, unless that overflows or underflows.
ErrorSums sum_stored_errors(const StoredRow& target, const StoredRow& golden, int64_t count,
                            RatioSettings ratio_settings);
ErrorSums sum_errors(const double* target, const double* golden, std::span<const double> errors,
                     RatioSettings ratio_settings);

struct SquaredSums {
  double squared_error = 0, squared_golden = 0;
};
// A cheaper sum_stored_errors that computes only the sums of d^2 and g^2.
SquaredSums sum_stored_squares(const StoredRow& target, const StoredRow& golden, int64_t count);

// Writes d to `errors`. Returns true if every d is finite.
bool compute_absolute_errors(const double* target, const double* golden, std::span<double> errors);

// sums += factor * values
void add_scaled_values(std::span<const double> values, double factor, double* sums);

struct SmallValueCounts {
  int64_t small_count = 0, wrong_count = 0;
};
SmallValueCounts count_small_values(const double* golden, std::span<const double> errors, double small_threshold,
                                    double error_threshold);

}  // namespace rankdiff::kernels
