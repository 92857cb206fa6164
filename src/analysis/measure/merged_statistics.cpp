#include "rankdiff/analysis/measure/merged_statistics.hpp"

#include <algorithm>
#include <utility>

namespace rankdiff {
namespace {

constexpr double fp32_epsilon = 0x1p-23;

// A CPU computes the Norm from a sequential fp32 sum of squares in a few SIMD lanes, so the error grows with
// `element_count`. An accelerator uses a tree reduction.
double estimate_norm_round_off(double element_count, bool uses_tree_reduction) {
  if (uses_tree_reduction) return fp32_epsilon * std::log2(1 + element_count);
  constexpr double terms_per_rounding = 64, roundings_per_root = 6;
  return fp32_epsilon * std::min(element_count / terms_per_rounding, roundings_per_root * std::sqrt(element_count));
}

double get_finite_magnitude(double value) { return std::isfinite(value) ? std::abs(value) : 0; }

// Returns infinity if only one value is finite, or if they are different non-finite values.
double compute_absolute_difference(double target, double golden) {
  if (target == golden || (std::isnan(target) && std::isnan(golden))) return 0;
  return std::isfinite(target) && std::isfinite(golden) ? std::abs(target - golden) : INFINITY;
}

double add_in_quadrature(double a, double b) { return std::sqrt(a * a + b * b); }

double estimate_rms(const MergedStatistics& merged) {
  if (std::isfinite(merged.max_norm) && std::isfinite(merged.stats.norm))
    return merged.stats.norm / std::sqrt(std::max(1.0, merged.element_count));
  return std::max(get_finite_magnitude(merged.stats.max), get_finite_magnitude(merged.stats.min));
}

// Returns the negated statistics of a gradient's running sum before this micro-batch.
MergedStatistics negate_previous_sum(const Value& value) {
  Value previous = value;
  previous.stats = {0, 0, -value.previous_mean, value.previous_norm};
  return read_value_statistics(previous);
}

}  // namespace

void MergedStatistics::join(const MergedStatistics& shard, Axis /*axis*/) {
  const double total_count = element_count + shard.element_count;
  stats = merge_shard_statistics(stats, element_count, shard.stats, shard.element_count);
  min_norm = static_cast<float>(add_in_quadrature(min_norm, shard.min_norm));
  max_norm = static_cast<float>(add_in_quadrature(max_norm, shard.max_norm));
  mean_magnitude =
      static_cast<float>((mean_magnitude * element_count + shard.mean_magnitude * shard.element_count) / total_count);
  max_shard_elements = std::max(max_shard_elements, shard.max_shard_elements);
  element_count = total_count;
  known_fields &= shard.known_fields & ~known_checksum;
  is_sum |= shard.is_sum;
}

void MergedStatistics::add(const MergedStatistics& part) {
  stats = {std::max(stats.max, part.stats.max), std::min(stats.min, part.stats.min), stats.mean + part.stats.mean,
           add_in_quadrature(stats.norm, part.stats.norm)};
  min_norm = std::max({0.0F, min_norm - part.max_norm, part.min_norm - max_norm});
  max_norm += part.max_norm;
  mean_magnitude += part.mean_magnitude;
  max_shard_elements = std::max(max_shard_elements, part.max_shard_elements);
  known_fields &= part.known_fields & known_mean;
  is_sum = true;
}

MergedStatistics read_value_statistics(const Value& value) {
  const auto element_count = static_cast<double>(value.is_tensor() ? value.get_element_count() : 1);
  const auto norm = static_cast<float>(value.stats.norm);
  const bool has_norm = value.has_field(known_norm) && std::isfinite(norm);
  return {.stats = value.stats,
          .element_count = element_count,
          .min_norm = has_norm ? norm : 0,
          .max_norm = has_norm ? norm : INFINITY,
          .mean_magnitude = static_cast<float>(std::abs(value.stats.mean)),
          .max_shard_elements = static_cast<float>(element_count),
          .placement = Placement::single,
          .tp_placement = Placement::single,
          .known_fields = value.known_fields};
}

MergedStatistics merge_member_statistics(const Members& members, const Hypothesis& hypothesis, int replica,
                                         bool use_increments) {
  const auto read_member = [&](const Value& value) {
    std::optional<MergedStatistics> member_statistics = read_value_statistics(value);
    if (member_statistics->element_count == 0) member_statistics.reset();  // an expert without tokens
    if (member_statistics && use_increments && value.has_previous) member_statistics->add(negate_previous_sum(value));
    return member_statistics;
  };
  MergedStatistics merged =
      merge_members<MergedStatistics>(members, hypothesis.axes, replica, read_member).value_or(MergedStatistics{});
  merged.element_count = hypothesis.element_count;
  merged.axes = hypothesis.axes;
  merged.tp_placement = members.get_placement_along(inner_axis, hypothesis.axes[inner_axis]);
  merged.placement = merged.is_sum ? Placement::partial : members.get_placement(hypothesis.axes);
  return merged;
}

MergedStatistics merge_with_likeliest_placement(const Operand& operand, Role role) {
  if (operand.grid.size() == 1) return read_value_statistics(operand.get_value());
  const Members members(operand);
  if (operand.get_value().is_tensor()) return merge_member_statistics(members, members.enumerate_hypotheses(role)[0]);
  MergedStatistics merged = read_value_statistics(operand.get_value());
  merged.placement = members.varies() ? Placement::unknown : Placement::replicated;
  if (operand.grid.inner > 1)
    merged.tp_placement = members.varies(inner_axis) ? Placement::unknown : Placement::replicated;
  return merged;
}

Deviation compute_deviation(const MergedStatistics& target, const MergedStatistics& golden, double scale,
                            const Tolerance& link_tolerance) {
  Deviation result;
  const auto record_error = [&](Measure measure, double difference, double reference, double recording_error) {
    const double error = difference == 0 ? 0 : reference > 0 ? difference / reference : INFINITY;
    const double tolerance = link_tolerance.relative[measure] + recording_error;
    result.errors[measure] = std::max(0.0, error - recording_error);
    const bool is_worse = error > 0 && (result.error == 0 || error / tolerance > result.get_error_ratio());
    if (!std::exchange(result.is_measured, true) || is_worse) {
      result.error = error;
      result.tolerance = tolerance;
      result.worst_measure = measure;
    }
  };
  const Statistics scaled_target = {target.stats.max / scale, target.stats.min / scale, target.stats.mean / scale,
                                    target.stats.norm / scale};
  const Statistics& golden_stats = golden.stats;
  const double rms = std::max({estimate_rms(target) / scale, estimate_rms(golden), link_tolerance.min_rms});
  const double min_norm = link_tolerance.min_rms * std::sqrt(golden.element_count);
  const uint8_t shared_fields = target.known_fields & golden.known_fields;
  if ((shared_fields & known_extremes) != 0) {
    const double max_magnitude = std::max(
        {get_finite_magnitude(scaled_target.max), get_finite_magnitude(scaled_target.min),
         get_finite_magnitude(golden_stats.max), get_finite_magnitude(golden_stats.min), link_tolerance.min_rms});
    record_error(extremes_measure,
                 std::max(compute_absolute_difference(scaled_target.max, golden_stats.max),
                          compute_absolute_difference(scaled_target.min, golden_stats.min)),
                 max_magnitude, 0);
  }
  // A trace's Mean and Norm exclude the masked elements, which those of a dump include.
  const auto excludes_masked_elements = [](const Statistics& stats) {
    constexpr double min_mask_magnitude = 1e30;
    return stats.min < -min_mask_magnitude && stats.norm < min_mask_magnitude;
  };
  if ((shared_fields & known_norm) != 0 &&
      excludes_masked_elements(target.stats) != excludes_masked_elements(golden.stats))
    return result;
  // Skip an infinite Mean or Norm: either Max and Min already show it, or only the statistic itself overflowed.
  if ((shared_fields & known_mean) != 0 && std::isfinite(scaled_target.mean) && std::isfinite(golden_stats.mean)) {
    constexpr double summation_roundings = 4, min_informative_ratio = 2;
    const double rounding = (link_tolerance.recording_epsilon + summation_roundings * fp32_epsilon) *
                            (target.mean_magnitude / scale + golden.mean_magnitude) / 2;
    record_error(mean_measure, std::abs(scaled_target.mean - golden_stats.mean), rms, rms > 0 ? rounding / rms : 0);
    result.is_mean_informative =
        std::abs(golden_stats.mean) > min_informative_ratio * (link_tolerance.relative[mean_measure] * rms + rounding);
  }
  if (!std::isfinite(scaled_target.norm) || !std::isfinite(golden_stats.norm)) return result;
  const double norm_rounding = link_tolerance.recording_epsilon +
                               estimate_norm_round_off(std::max(target.max_shard_elements, golden.max_shard_elements),
                                                       link_tolerance.has_exact_norms);
  if ((shared_fields & known_norm) != 0) {
    record_error(norm_measure, std::abs(scaled_target.norm - golden_stats.norm),
                 std::max({scaled_target.norm, golden_stats.norm, min_norm}), norm_rounding);
  } else if (target.is_sum || golden.is_sum) {
    const double difference =
        std::max(golden.min_norm - target.max_norm / scale, target.min_norm / scale - golden.max_norm);
    if (difference > 0)
      record_error(norm_measure, difference, std::max({scaled_target.norm, golden_stats.norm, min_norm}),
                   norm_rounding);
  }
  return result;
}

bool do_replicas_agree(const Value& first, const Value& second, bool is_weight) {
  if (are_identical(first, second)) return true;
  if (first.list != second.list) return false;
  if (is_weight && first.checksum != second.checksum) return false;
  // Weights are updated from reduced gradients, so their replicas are equal even in a low-precision dtype.
  const double rounding = is_weight ? 0 : get_epsilon(first.dtype);
  constexpr double rounding_count = 2, accumulation_count = 32, averaging_factor = 0.25;
  const double tolerance = is_floating(first.dtype) ? rounding_count * rounding + accumulation_count * fp32_epsilon : 0;
  const Deviation deviation =
      compute_deviation(read_value_statistics(first), read_value_statistics(second), 1,
                        {{tolerance, tolerance * averaging_factor, tolerance * averaging_factor}, rounding});
  return deviation.is_measured ? deviation.is_within_tolerance() : first.checksum == second.checksum;
}

}  // namespace rankdiff
