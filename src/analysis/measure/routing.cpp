#include "analysis/measure/routing.hpp"

#include <algorithm>

namespace rankdiff {
namespace {

// Round-off may reroute a constant number of a layer's tokens, plus a fraction that is proportional to the epsilon.
constexpr double base_tie_count = 4, ties_per_epsilon = 16;
constexpr double max_load_difference_fraction = 0.5;

bool is_activation(const Value& value) { return value.is_float_tensor() && value.get_shape().size() >= 2; }

double get_token_count(const Link& link, const ComparisonOutcome& outcome, Side side) {
  return outcome.statistics[side].element_count /
         static_cast<double>(std::max<int64_t>(link.get_value().get_shape().back(), 1));
}

// Checks both runs, because the module names of only one may identify the experts.
bool is_inside_experts(const Match& match, int32_t row) {
  const MergedNode* golden = match.get_node(row, golden_side);
  return match.get_node(row)->in_experts || (golden != nullptr && golden->in_experts);
}

// A router is a module without submodules that directly precedes the experts in their parent module.
bool is_router(const Match& match, int32_t row) {
  const Row& router_row = match.rows[row];
  if (!match.get_node(row)->is_module() || router_row.parent == no_node) return false;
  int32_t next = row + 1;
  while (next < match.rows[router_row.parent].end && !match.get_node(next)->is_module()) ++next;
  return next >= router_row.end && next < match.rows[router_row.parent].end && is_inside_experts(match, next);
}

}  // namespace

bool is_expert_selection(const Match& match, const Link& link) {
  return link.section == Section::output && !link.get_value().is_float_tensor() &&
         link.get_value().get_shape().size() == 2 && is_router(match, link.row);
}

bool ReroutingTracker::may_differ(int32_t row) const {
  return is_inside_experts(match_, row) ? is_low_precision() || has_rerouted_ : is_router(match_, row);
}

double ReroutingTracker::estimate_rerouted_tokens(const Link& link, const ComparisonOutcome& outcome,
                                                  const TensorOutcome* elements) const {
  const bool is_mismatch = is_low_precision() && outcome.get_severity() > 1;
  const MergedNode& node = *match_.get_node(link.row);
  if (!link.get_value().is_float_tensor())
    return is_mismatch && !is_numbered(node.path) ? 1 : 0;  // the token counts of grouped experts
  if (!is_activation(link.get_value()) || !is_numbered(node.path)) return 0;
  const double load_difference =
      std::abs(get_token_count(link, outcome, target_side) - get_token_count(link, outcome, golden_side));
  // The token count may be unchanged if one token replaced another.
  const bool has_different_tokens = is_low_precision() && elements != nullptr &&
                                    elements->row.relative_l2 > ties_per_epsilon * model_.get_storage_epsilon();
  return std::max(load_difference, is_mismatch || has_different_tokens ? 1.0 : 0.0);
}

// Returns the counts of the MoE layer: the nearest ancestor of `row` that is not inside the experts.
Rerouting& ReroutingTracker::get_layer_counts(int32_t row) {
  do row = match_.rows[row].parent;
  while (row != no_node && (match_.get_node(row) == nullptr || is_inside_experts(match_, row)));
  if (std::exchange(counted_row_, row) != row || counts_.empty()) {
    counts_.push_back({row == no_node ? Symbol{} : match_.get_node(row)->path});
    load_difference_ = 0;
  }
  return counts_.back();
}

void ReroutingTracker::widen_tolerance(double rerouted_count) {
  if (rerouted_count == 0 || routed_count_ == 0 ||
      rerouted_count_ > base_tie_count + ties_per_epsilon * model_.get_storage_epsilon() * routed_count_)
    return;
  model_.record_rerouting(rerouted_count / routed_count_);
  has_rerouted_ = true;
}

void ReroutingTracker::record_link(const Link& link, const ComparisonOutcome& outcome, const TensorOutcome* elements) {
  const MergedNode& node = *match_.get_node(link.row);
  const int32_t parent = match_.rows[link.row].parent;
  if (elements != nullptr && elements->routed_token_count > 0 && !node.in_backward) {
    Rerouting& count = get_layer_counts(link.row);
    count = {count.module, elements->rerouted_token_count, elements->routed_token_count, true};
    routed_count_ = static_cast<double>(count.routed_count);
    rerouted_count_ = static_cast<double>(count.moved_count);
    if (is_low_precision()) widen_tolerance(rerouted_count_);
  }
  if (!is_inside_experts(match_, link.row) || !node.is_module() || node.in_backward || link.section != Section::input)
    return;
  if (is_activation(link.get_value()) &&
      (parent == no_node || match_.get_node(parent) == nullptr || !is_inside_experts(match_, parent))) {
    // Rerouting preserves the total token count, and dropping tokens does not.
    const bool preserves_token_count = outcome.kind != ComparisonOutcome::Kind::sizes_differ || is_numbered(node.path);
    routed_count_ = !preserves_token_count ? 0 : get_token_count(link, outcome, golden_side);
    rerouted_count_ = 0;
  }
  const double rerouted_count = estimate_rerouted_tokens(link, outcome, elements);
  rerouted_count_ += rerouted_count / 2;  // a rerouted token changes two experts
  widen_tolerance(rerouted_count);
  if (!is_activation(link.get_value()) || !is_numbered(node.path) || get_layer_counts(link.row).is_exact) return;
  load_difference_ +=
      std::abs(get_token_count(link, outcome, target_side) - get_token_count(link, outcome, golden_side));
  counts_.back().moved_count = std::llround(load_difference_ / 2);
  counts_.back().routed_count += std::llround(get_token_count(link, outcome, golden_side));
}

void ReroutingTracker::compare_per_token(const Link& link, const ToleranceOptions& options,
                                         ComparisonOutcome& outcome) const {
  MergedStatistics target = outcome.statistics[target_side];
  const MergedStatistics& golden = outcome.statistics[golden_side];
  const double difference_fraction =
      std::abs(target.element_count - golden.element_count) / std::min(target.element_count, golden.element_count);
  if (!has_rerouted_ || !is_inside_experts(match_, link.row) || link.section == Section::parameter ||
      !link.get_value().is_float_tensor() || !(difference_fraction <= max_load_difference_fraction))
    return;
  target.stats.norm *= std::sqrt(golden.element_count / target.element_count);
  target.element_count = golden.element_count;
  Tolerance tolerance = options.tolerance;
  for (double& relative : tolerance.relative) relative = std::max(relative, std::sqrt(difference_fraction));
  const Deviation deviation = compute_deviation(target, golden, options.scale, tolerance);
  if (!deviation.is_within_tolerance()) return;  // inconclusive: one token with large values can cause this
  outcome.deviation = deviation;
  outcome.kind = ComparisonOutcome::Kind::measured;
}

}  // namespace rankdiff
