#include "analysis/measure/tensor_row.hpp"

#include <cmath>

#include "rankdiff/tensor/baseline_rules.hpp"
#include "rankdiff/tensor/sketch.hpp"

namespace rankdiff {

double get_relative_error(const TensorMetrics& metrics) {
  return metrics.non_finite.count_unshared() > 0 ? INFINITY : metrics.relative_l2;
}

double get_relative_error(const SourceError& source) {
  if (source.unshared_non_finite > 0) return INFINITY;
  return source.squared_error == 0 ? 0 : std::sqrt(source.squared_error / source.squared_golden);
}

TensorRow make_tensor_row(const TensorMetrics& metrics) {
  TensorRow row{0,
                get_relative_error(metrics),
                metrics.cosine,
                metrics.euclidean_distance,
                metrics.max_absolute_error,
                metrics.max_relative_error,
                metrics.one_thousandth_ratio,
                metrics.five_thousandths_ratio,
                metrics.target.mare,
                metrics.target.mere,
                metrics.target.rmse,
                metrics.worst_index,
                metrics.worst_target,
                metrics.worst_golden};
  row.is_estimate = OptionalBool::no;
  if (!metrics.baseline) return row;
  row.baseline_relative_l2 = metrics.baseline_relative_l2;
  row.baseline_mare = metrics.baseline->mare;
  row.baseline_mere = metrics.baseline->mere;
  row.baseline_rmse = metrics.baseline->rmse;
  row.small_values = metrics.small_value_count;
  row.small_value_errors = metrics.target.small_value_error_count;
  row.baseline_small_value_errors = metrics.baseline->small_value_error_count;
  row.dual_benchmark_passes = check_dual_benchmark(metrics).is_passing() ? OptionalBool::yes : OptionalBool::no;
  const SmallValueVerdict small = check_small_values(metrics);
  if (small.applies) row.small_values_pass = small.errors.passes ? OptionalBool::yes : OptionalBool::no;
  return row;
}

TensorRow make_estimated_tensor_row(const TensorMetrics& metrics) {
  return {.relative_l2 = metrics.relative_l2,
          .euclidean_distance = metrics.euclidean_distance,
          .baseline_relative_l2 = metrics.baseline ? metrics.baseline_relative_l2 : NAN,
          .is_estimate = OptionalBool::yes};
}

double compute_row_error(std::array<Assembly, 2> sketches, const Extents& position,
                         const TensorMetrics& tensor_metrics) {
  if (tensor_metrics.euclidean_distance == 0) return 0;
  for (Assembly& side : sketches) {
    for (int dimension = 0; dimension + 1 < std::ssize(position); ++dimension)
      side = narrow_dimension(side, dimension, position[dimension], 1);
  }
  const double distance = compare_tensors(sketches[0], sketches[1]).euclidean_distance;
  return distance == 0
             ? 0
             : distance / tensor_metrics.golden_norm *
                   std::sqrt(static_cast<double>(tensor_metrics.element_count) / sketch_width / sketch_angle_count);
}

}  // namespace rankdiff
