#include "rankdiff/tensor/metrics.hpp"

#include <cmath>

#include "rankdiff/tensor/baseline_rules.hpp"
#include "rankdiff/tensor/kernels.hpp"
#include "rankdiff/tensor/reduce_patch.hpp"
#include "rankdiff/tensor/row_squares.hpp"

namespace rankdiff {
namespace {

enum Side { target_side, golden_side, baseline_side };

// For shorter rows the call overhead dominates, so they are gathered into blocks.
constexpr int64_t min_direct_row_length = 128;

// The accumulated errors of the target or the baseline against the golden tensor.
struct SideErrors {
  kernels::ErrorSums sums;
  NonFiniteCounts non_finite;
  kernels::SmallValueCounts small_counts;

  void add(const SideErrors& other) {
    sums.add(other.sums);
    non_finite.add(other.non_finite);
    small_counts.small_count += other.small_counts.small_count;
    small_counts.wrong_count += other.small_counts.wrong_count;
  }
};

struct PatchErrors {
  SideErrors target, baseline;

  void add(const PatchErrors& other) {
    target.add(other.target);
    baseline.add(other.baseline);
  }
};

struct MetricSettings {
  double epsilon;
  std::optional<SmallValueLimits> small_value_limits;
};

// Returns the divisor for a golden value of zero. Like msprobe, it uses the epsilon of fp32, or that of fp64 if either
// tensor is fp64 or an integer.
double get_zero_divisor_epsilon(DType target, DType golden) {
  const bool fits_float32 = std::min(get_epsilon(target), get_epsilon(golden)) >= get_epsilon(DType::float32);
  return get_epsilon(fits_float32 ? DType::float32 : DType::float64);
}

SideErrors sum_errors_in_blocks(const Patch& patch, Side side, int64_t begin, int64_t end,
                                const MetricSettings& settings) {
  SideErrors errors;
  const NonFiniteCounts non_finite =
      ErrorBlock::for_each_block(patch, side, golden_side, begin, end, [&](const ErrorBlock& block) {
        SideErrors part{kernels::sum_errors(block.get_target_values(), block.get_golden_values(), block.get_errors(),
                                            {settings.epsilon, errors.sums.max_ratio})};
        part.sums.worst_index = patch.get_flat_index(block.get_element_index(part.sums.worst_index));
        if (const auto& limits = settings.small_value_limits) {
          part.small_counts = kernels::count_small_values(block.get_golden_values(), block.get_errors(),
                                                          limits->small_threshold, limits->error_threshold);
        }
        errors.add(part);
      });
  errors.non_finite = non_finite;
  return errors;
}

bool can_read_directly(const Patch& patch) {
  const auto is_directly_readable = [&](const Patch::Side& side) {
    return side.terms.size() == 1 && side.scale == 1 && kernels::can_read_in_place(side.terms[0]) &&
           side.terms[0].dtype == patch.sides[target_side].terms[0].dtype;
  };
  return patch.shape.back() >= min_direct_row_length && std::ranges::all_of(patch.sides, is_directly_readable);
}

// Fast path that reads the mapped files in place. A row that contains NaN or infinity is recomputed in blocks.
SideErrors sum_errors_in_rows(const Patch& patch, int64_t begin, int64_t end, const MetricSettings& settings) {
  const TensorView &target = patch.sides[target_side].terms[0], &golden = patch.sides[golden_side].terms[0];
  SideErrors errors;
  patch.for_each_row(begin, end, [&](int64_t first_index, int64_t count) {
    const auto make_row = [&](const TensorView& term) {
      return kernels::make_stored_row(term, patch.get_address(first_index, term));
    };
    kernels::ErrorSums sums = kernels::sum_stored_errors(make_row(target), make_row(golden), count,
                                                         {settings.epsilon, errors.sums.max_ratio});
    if (!std::isfinite(sums.squared_error)) {
      return errors.add(sum_errors_in_blocks(patch, target_side, first_index, first_index + count, settings));
    }
    sums.worst_index = patch.get_flat_index(first_index + sums.worst_index);
    errors.sums.add(sums);
  });
  return errors;
}

PatchErrors sum_patch_errors(const Patch& patch, const MetricSettings& settings) {
  const bool has_baseline = patch.sides.size() > baseline_side;
  const bool is_direct = !has_baseline && can_read_directly(patch);
  return reduce_patch<PatchErrors>(patch, [&](int64_t begin, int64_t end) -> PatchErrors {
    if (is_direct) return {sum_errors_in_rows(patch, begin, end, settings)};
    return {sum_errors_in_blocks(patch, target_side, begin, end, settings),
            has_baseline ? sum_errors_in_blocks(patch, baseline_side, begin, end, settings) : SideErrors()};
  });
}

kernels::SquaredSums sum_segment_squares(const Patch& patch, int64_t first_index, int64_t count, bool is_direct) {
  if (!is_direct) {
    const SideErrors errors =
        sum_errors_in_blocks(patch, target_side, first_index, first_index + count, {.epsilon = 1});
    return {errors.non_finite.count_total() > 0 ? NAN : errors.sums.squared_error, errors.sums.squared_golden};
  }
  const auto make_row = [&](Side side) {
    const TensorView& term = patch.sides[side].terms[0];
    return kernels::make_stored_row(term, patch.get_address(first_index, term));
  };
  return kernels::sum_stored_squares(make_row(target_side), make_row(golden_side), count);
}

double compute_relative_l2(const kernels::ErrorSums& sums) {
  if (sums.max_error <= 0) return 0;
  const double ratio = std::sqrt(sums.squared_error) / std::sqrt(sums.squared_golden);
  // Squares of fp64 values can overflow or underflow. Return infinity then, so that the error does not look small.
  return std::isnan(ratio) || std::isinf(sums.squared_golden) ? HUGE_VAL : ratio;
}

double compute_cosine(const TensorMetrics& metrics) {
  const auto is_near_zero = [](double norm) { return norm <= get_epsilon(DType::float64); };
  if (is_near_zero(metrics.target_norm) && is_near_zero(metrics.golden_norm)) return 1;
  if (is_near_zero(metrics.target_norm) || is_near_zero(metrics.golden_norm)) return std::nan("");
  return std::clamp(metrics.dot_product / metrics.target_norm / metrics.golden_norm, -1.0, 1.0);
}

BenchmarkErrors compute_benchmark_errors(const SideErrors& errors, int64_t element_count) {
  const auto finite_count = static_cast<double>(std::max<int64_t>(element_count - errors.non_finite.count_total(), 1));
  return {.mare = errors.sums.max_damped_ratio,
          .mere = errors.sums.damped_ratio_sum / finite_count,
          .rmse = std::sqrt(errors.sums.squared_error / finite_count),
          .small_value_error_count = errors.small_counts.wrong_count};
}

void fill_target_metrics(const SideErrors& errors, const Overlay& overlay, TensorMetrics& metrics) {
  const kernels::ErrorSums& sums = errors.sums;
  metrics.non_finite = errors.non_finite;
  metrics.target = compute_benchmark_errors(errors, metrics.element_count);
  metrics.small_value_count = errors.small_counts.small_count;
  if (sums.max_error < 0) return;
  metrics.relative_l2 = compute_relative_l2(sums);
  metrics.target_norm = std::sqrt(sums.squared_target);
  metrics.golden_norm = std::sqrt(sums.squared_golden);
  metrics.dot_product = sums.dot_product;
  metrics.cosine = compute_cosine(metrics);
  metrics.euclidean_distance = std::sqrt(sums.squared_error);
  metrics.max_absolute_error = sums.max_error;
  metrics.max_relative_error = sums.max_ratio;
  const auto get_remaining_fraction = [&](int64_t count) {
    return static_cast<double>(metrics.element_count - count) / static_cast<double>(metrics.element_count);
  };
  metrics.one_thousandth_ratio = get_remaining_fraction(sums.above_one_thousandth_count);
  metrics.five_thousandths_ratio = get_remaining_fraction(sums.above_five_thousandths_count);
  metrics.worst_index = sums.worst_index;
  const PatchElement worst = locate_element(overlay, sums.worst_index);
  metrics.worst_target = get_value_at(worst, target_side);
  metrics.worst_golden = get_value_at(worst, golden_side);
}

}  // namespace

std::vector<kernels::SquaredSums> sum_squares_by_row(const Assembly& target, const Assembly& golden) {
  const int64_t column_count = golden.shape[1];
  std::vector<kernels::SquaredSums> rows(golden.shape[0]);
  for (const Overlay overlay = make_overlay(std::array{&target, &golden}); const Patch& patch : overlay.patches) {
    // A patch row may span several fused tensor rows, or run down a single column.
    const int64_t length = patch.flat_strides.back() == 1 ? std::min(patch.shape.back(), column_count) : 1;
    const bool is_direct = length >= min_direct_row_length && can_read_directly(patch);
    for (int64_t first_index = 0, end = count_elements(patch.shape); first_index < end; first_index += length) {
      const kernels::SquaredSums part = sum_segment_squares(patch, first_index, length, is_direct);
      kernels::SquaredSums& row = rows[patch.get_flat_index(first_index) / column_count];
      row = {row.squared_error + part.squared_error, row.squared_golden + part.squared_golden};
    }
  }
  return rows;
}

TensorMetrics compare_tensors(const Assembly& target, const Assembly& golden, const Assembly* baseline) {
  const std::array assemblies = {&target, &golden, baseline};
  const Overlay overlay = make_overlay(std::span(assemblies).first(baseline != nullptr ? 3 : 2));
  MetricSettings settings{get_zero_divisor_epsilon(target.get_dtype(), golden.get_dtype())};
  if (baseline != nullptr) settings.small_value_limits = get_small_value_limits(target.get_dtype());

  TensorMetrics metrics{.element_count = count_elements(overlay.shape)};
  for (const Piece& piece : target.pieces) {
    if (piece.source >= std::ssize(metrics.sources)) metrics.sources.resize(piece.source + 1);
  }
  PatchErrors total;
  for (const Patch& patch : overlay.patches) {
    const PatchErrors part = sum_patch_errors(patch, settings);
    total.add(part);
    for (const int source : patch.sides[target_side].sources) {
      SourceError& error = metrics.sources[source];
      error.element_count += count_elements(patch.shape);
      error.unshared_non_finite += part.target.non_finite.count_unshared();
      error.squared_error += part.target.sums.squared_error;
      error.squared_golden += part.target.sums.squared_golden;
    }
  }
  fill_target_metrics(total.target, overlay, metrics);
  if (baseline != nullptr) {
    metrics.baseline = compute_benchmark_errors(total.baseline, metrics.element_count);
    metrics.baseline_non_finite = total.baseline.non_finite;
    metrics.baseline_relative_l2 = compute_relative_l2(total.baseline.sums);
  }
  return metrics;
}

}  // namespace rankdiff
