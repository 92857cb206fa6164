#pragma once

#include "rankdiff/tensor/metrics.hpp"

// Checks that the target's error is no worse than that of a trusted baseline of the same precision. Both errors are
// measured against a higher-precision golden tensor, so `metrics` must have been computed with a baseline.
namespace rankdiff {

struct BenchmarkCheck {
  double ratio = 0;  // target error / baseline error; 0 if the target error is 0
  double limit = 0;
  bool passes = true;
};

struct DualBenchmark {
  BenchmarkCheck mare, mere, rmse;

  bool is_passing() const { return mare.passes && mere.passes && rmse.passes; }
};

DualBenchmark check_dual_benchmark(const TensorMetrics& metrics);

struct SmallValueLimits {
  double small_threshold = 0;  // an element is small if |golden| is below this
  double error_threshold = 0;  // a small element is wrong if |target - golden| is above this
};

SmallValueLimits get_small_value_limits(DType target_dtype);

struct SmallValueVerdict {
  bool applies = false;  // true if the fraction of small elements reaches min_fraction
  BenchmarkCheck errors;

  bool is_failing() const { return applies && !errors.passes; }
};

inline constexpr double default_small_value_fraction = 0.01;

// With a `min_fraction` of 0, the rule applies as soon as one element is small.
SmallValueVerdict check_small_values(const TensorMetrics& metrics, double min_fraction = default_small_value_fraction);

}  // namespace rankdiff
