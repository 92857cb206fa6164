#pragma once

#include <array>
#include <optional>
#include <vector>

#include "rankdiff/tensor/baseline_rules.hpp"
#include "rankdiff/tensor/metrics.hpp"

namespace rankdiff {

struct ElementTolerance {
  double rtol = 0, atol = 0;
};

// Both tolerances are 0 for integers and bools, which must be equal.
ElementTolerance get_default_tolerance(DType target_dtype);

struct ErrorReportOptions {
  ElementTolerance tolerance;
  double pass_fraction = 0.99;
  double small_value_fraction = default_small_value_fraction;
};

struct ElementError {
  Extents position;
  double target = 0, golden = 0, absolute = 0, relative = 0;
};

struct ErrorDistribution {
  double max = 0, mean = 0, median = 0;
  double standard_deviation = 0;  // of absolute errors only
  double p95 = 0, p99 = 0;        // of relative errors only
};

// The output of `rankdiff tensor` for one pair of tensors. The absolute error is |target - golden|, and the relative
// error is that divided by |golden| + atol. Both distributions exclude non-finite elements.
struct ErrorReport {
  static constexpr std::array absolute_thresholds = {1e-3, 1e-4, 1e-5, 1e-6};
  static constexpr std::array relative_thresholds = {0.0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0};
  static constexpr size_t max_listed_failures = 10;

  ErrorReportOptions options;
  TensorMetrics metrics;
  ErrorDistribution absolute, relative;
  std::array<int64_t, absolute_thresholds.size()> absolute_above{};
  std::array<int64_t, relative_thresholds.size()> relative_above{};
  int64_t within_tolerance_count = 0;  // includes the NaNs and infinities that are the same on both sides
  bool tolerance_passes = true;
  std::optional<ElementError> worst, first_unshared_non_finite;
  std::vector<ElementError> first_failures;  // finite elements only, in row-major order

  // Set only if there is a baseline.
  std::optional<DualBenchmark> dual_benchmark;
  std::optional<SmallValueVerdict> small_values;

  bool is_passing() const;
};

ErrorReport make_error_report(const Assembly& target, const Assembly& golden, const Assembly* baseline,
                              const ErrorReportOptions& options);

}  // namespace rankdiff
