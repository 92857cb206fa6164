#include "analysis/align/gradient_scale.hpp"

#include <algorithm>

namespace rankdiff {
namespace {

// Returns the ratio of the target's seed gradient to the golden run's. An in-place division of the loss shows only in
// the seed. If one run divides by its micro-batch count, the same code in the other run does too.
double compute_seed_ratio(const Match& match, const Link& loss) {
  const auto get_seed = [&](Side side) {
    return match.get_run(side).get_value(match.get_run(side).loss.seed).stats.max;
  };
  const auto divides_by_micro_batch_count = [&](Side side) {
    const int count = match.get_run(side).micro_batch_count;
    return count > 1 && std::abs(get_seed(side) * count - 1) <=
                            get_epsilon(match.get_run(side).get_value(match.get_run(side).loss.seed).dtype);
  };
  const bool is_same_call = match.get_node(loss, target_side).name.stem == match.get_node(loss, golden_side).name.stem;
  for (const Side side : {target_side, golden_side}) {
    if (is_same_call && divides_by_micro_batch_count(side) && get_seed(get_other_side(side)) != 1)
      return static_cast<double>(match.get_run(golden_side).micro_batch_count) /
             match.get_run(target_side).micro_batch_count;
  }
  const double ratio = get_seed(target_side) / get_seed(golden_side);
  return std::isnormal(ratio) && ratio > 0 ? ratio : 1;
}

}  // namespace

// A loss may be divided by the micro-batch count of one replica or of all replicas, and may be multiplied by cp.
std::vector<double> compute_explained_scales(const Run& target, const Run& golden) {
  const auto compute_size_ratio = [](double target_size, double golden_size) {
    return std::max(target_size, 1.0) / std::max(golden_size, 1.0);
  };
  const auto get_cp_size = [](const Run& run) { return std::max(run.layout->cp, run.layout->merged_cp); };
  const double dp = compute_size_ratio(target.layout->dp, golden.layout->dp),
               cp = compute_size_ratio(get_cp_size(target), get_cp_size(golden));
  const double micro_batch_ratio = compute_size_ratio(golden.micro_batch_count, target.micro_batch_count);
  std::vector<double> scales;
  for (const double data_scale : {dp, 1.0, micro_batch_ratio, dp / micro_batch_ratio}) {
    for (const double scale : {data_scale * cp, data_scale, data_scale / cp}) {
      if (!std::ranges::contains(scales, scale)) scales.push_back(scale);
    }
  }
  return scales;
}

GradientScale::GradientScale(const Match& match) : match_(match) {
  if (match.input->has_golden())
    explained_scales_ = compute_explained_scales(match.get_run(target_side), match.get_run(golden_side));
  factor_ = explained_scales_[0];
}

ComparisonOutcome GradientScale::compare_at_scales(const Link& link, std::span<const double> scales,
                                                   ToleranceOptions& options) {
  ComparisonOutcome first = compare_operands(link.operands[target_side], link.operands[golden_side], options);
  for (const double scale : scales) {
    if (first.get_severity() <= 1) break;
    if (scale == options.scale) continue;
    ToleranceOptions scaled_options = options;
    scaled_options.scale = scale;
    ComparisonOutcome outcome =
        compare_operands(link.operands[target_side], link.operands[golden_side], scaled_options);
    if (outcome.kind != ComparisonOutcome::Kind::measured || outcome.get_severity() > 1) continue;
    options.scale = scale;
    return outcome;
  }
  return first;
}

ComparisonOutcome GradientScale::compare_loss(const Link& link, ToleranceOptions& options) {
  const double seed_ratio = compute_seed_ratio(match_, link);
  std::vector<double> scales = explained_scales_;
  for (double& scale : scales) scale /= seed_ratio;
  options.scale = scales[0];
  ComparisonOutcome outcome = compare_at_scales(link, scales, options);
  is_known_ = outcome.deviation.is_within_tolerance();
  if (is_known_) factor_ = explained_scales_[std::ranges::find(scales, options.scale) - scales.begin()];
  return outcome;
}

// Each data shard computes its own mean, so their sum is the shard count times the global mean.
ComparisonOutcome GradientScale::compare_averages(const Link& link, ToleranceOptions& options) {
  const auto get_data_shard_count = [&](Side side) {
    return link.operands[side].grid.micro_batch_count * link.operands[side].grid.outer;
  };
  ToleranceOptions averaged = options;
  ComparisonOutcome outcome = compare_at_scales(
      link, std::array{static_cast<double>(get_data_shard_count(target_side)) / get_data_shard_count(golden_side)},
      averaged);
  if (averaged.scale != 1 && std::ranges::none_of(outcome.statistics, &MergedStatistics::is_sum))
    return compare_at_scales(link, {}, options);
  options = averaged;
  return outcome;
}

ComparisonOutcome GradientScale::compare(const Link& link, ToleranceOptions& options) {
  if (match_.is_loss(link) && link.locations[golden_side].slot == match_.get_run(golden_side).loss.value)
    return compare_loss(link, options);
  const MergedNode& node = *match_.get_node(link.row);
  if (!node.in_backward && link.get_value().is_float_tensor() && link.get_value().get_element_count() == 1)
    return compare_averages(link, options);
  if (!node.in_backward || node.is_recomputed || !link.get_value().is_float_tensor())
    return compare_at_scales(link, {}, options);
  options.scale = factor_;
  // A collective between the loss and the model may scale the gradient again.
  if (node.communicates && !has_entered_model_) is_known_ = false;
  const bool is_entry =
      !has_entered_model_ && (!node.is_api() || (match_.input->lacks_modules() && node.name.backward &&
                                                 link.get_value().get_element_count() > 1));
  // API calls in the backward pass also handle activations. Gradients merged over micro-batches may be averaged.
  static constexpr std::array unscaled = {1.0};
  const bool may_be_unscaled =
      node.is_api() || (link.section == Section::gradient && link.operands[target_side].grid.micro_batch_count !=
                                                                 link.operands[golden_side].grid.micro_batch_count);
  ComparisonOutcome outcome = compare_at_scales(link,
                                                is_entry && !is_known_         ? explained_scales_
                                                : may_be_unscaled && !is_entry ? unscaled
                                                                               : std::span<const double>(),
                                                options);
  if (is_entry && outcome.deviation.is_measured) {
    has_entered_model_ = true;
    factor_ = options.scale;
    if (outcome.deviation.is_within_tolerance()) verified_link_ = match_.get_index(link);
  }
  return outcome;
}

bool GradientScale::fits_layout_factor(const Link& link, ToleranceOptions options) const {
  return link.get_value().get_element_count() == 1 &&
         compare_at_scales(link, explained_scales_, options).get_severity() <= 1;
}

}  // namespace rankdiff
