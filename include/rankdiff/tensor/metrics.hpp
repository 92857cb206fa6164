#pragma once

#include <optional>
#include <vector>

#include "rankdiff/tensor/assembly.hpp"
#include "rankdiff/tensor/error_block.hpp"

namespace rankdiff {

// The error of the target or the baseline against the golden tensor, for the dual benchmark and the small-value rule.
struct BenchmarkErrors {
  double mare = 0, mere = 0, rmse = 0;
  int64_t small_value_error_count = 0;  // counted only when there is a baseline
};

// The error over the elements that the target's pieces from one source cover. Where the pieces of several sources
// overlap, the error counts for each of those sources.
struct SourceError {
  int64_t element_count = 0, unshared_non_finite = 0;
  double squared_error = 0, squared_golden = 0;
};

// An element that is NaN or infinite on either side counts in `element_count` and `non_finite`, and in no other metric.
// A complex number counts as two elements, as if the tensor had a last dimension of size 2.
struct TensorMetrics {
  int64_t element_count = 0;
  NonFiniteCounts non_finite;

  double relative_l2 = 0;  // euclidean_distance / golden_norm; infinite if only the golden is all zeros
  double target_norm = 0, golden_norm = 0;
  double dot_product = 0;  // for the cosine

  // The six metrics that msprobe reports. The last two count a non-finite element as within their threshold.
  double cosine = 1, euclidean_distance = 0, max_absolute_error = 0, max_relative_error = 0;
  double one_thousandth_ratio = 1, five_thousandths_ratio = 1;

  int64_t worst_index = -1;  // row-major index of the first element with max_absolute_error; -1 if none is finite
  double worst_target = 0, worst_golden = 0;

  BenchmarkErrors target;
  std::optional<BenchmarkErrors> baseline;
  NonFiniteCounts baseline_non_finite;  // with the baseline in the role of the target
  double baseline_relative_l2 = 0;
  int64_t small_value_count = 0;  // golden elements that are small for the target's dtype; counted only with a baseline

  std::vector<SourceError> sources;  // indexed by Piece::source
};

// Computes all metrics in one parallel pass. The result does not depend on the thread count. The shapes must be equal;
// the dtypes may differ.
TensorMetrics compare_tensors(const Assembly& target, const Assembly& golden, const Assembly* baseline = nullptr);

}  // namespace rankdiff
