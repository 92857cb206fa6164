#include "rankdiff/tensor/baseline_rules.hpp"

namespace rankdiff {
namespace {

BenchmarkCheck check_error_ratio(double target, double baseline, double limit) {
  constexpr double limit_against_exact_baseline = 1e-6;
  const double ratio = target == 0 ? 0 : target / baseline;
  return {ratio, limit, baseline == 0 ? target < limit_against_exact_baseline : ratio <= limit};
}

}  // namespace

DualBenchmark check_dual_benchmark(const TensorMetrics& metrics) {
  const BenchmarkErrors &target = metrics.target, &baseline = metrics.baseline.value();
  return {.mare = check_error_ratio(target.mare, baseline.mare, 5),
          .mere = check_error_ratio(target.mere, baseline.mere, 1.5),
          .rmse = check_error_ratio(target.rmse, baseline.rmse, 1.5)};
}

SmallValueLimits get_small_value_limits(DType target_dtype) {
  if (target_dtype == DType::float16) return {0x1p-11, 0x1p-16};
  if (target_dtype == DType::bfloat16) return {0x1p-8, 0x1p-16};
  if (target_dtype == DType::hifloat32) return {0x1p-12, 0x1p-28};
  if (target_dtype == DType::float8_e4m3fn || target_dtype == DType::float8_e4m3fnuz) return {0x1p-4, 0x1p-6};
  if (target_dtype == DType::float8_e5m2 || target_dtype == DType::float8_e5m2fnuz) return {0x1p-3, 0x1p-5};
  return {0x1p-14, 0x1p-30};
}

SmallValueVerdict check_small_values(const TensorMetrics& metrics, double min_fraction) {
  const auto small_count = static_cast<double>(metrics.small_value_count);
  const auto finite_count = static_cast<double>(metrics.element_count - metrics.non_finite.count_total());
  const int64_t baseline_errors = std::max<int64_t>(metrics.baseline.value().small_value_error_count, 1);
  return {.applies = small_count > 0 && small_count / finite_count >= min_fraction,
          .errors = check_error_ratio(static_cast<double>(metrics.target.small_value_error_count),
                                      static_cast<double>(baseline_errors), 2)};
}

}  // namespace rankdiff
