#include "analysis/measure/elements.hpp"

#include <algorithm>

namespace rankdiff {

bool apply_elementwise_outcome(const Match& match, const Link& link, const TensorOutcome& tensor,
                               const Tolerance& link_tolerance, bool is_padded, ComparisonOutcome& outcome) {
  const double min_norm = link_tolerance.min_rms * std::sqrt(outcome.statistics[golden_side].element_count);
  const bool cancels = min_norm > tensor.golden_norm && std::isfinite(tensor.row.euclidean_distance);
  const double error = cancels ? tensor.row.euclidean_distance / min_norm : tensor.row.relative_l2;
  const double tolerance =
      link.get_value().is_float_tensor() ? link_tolerance.relative[elementwise_measure] + tensor.sketch_round_off : 0;
  // An expert receives its tokens in rank order, so their order depends on the cp size.
  const bool has_different_token_order =
      match.get_node(link.row)->in_experts &&
      match.input->get_layout(target_side).cp != match.input->get_layout(golden_side).cp &&
      (link.section == Section::input || link.section == Section::output);
  if (has_different_token_order && outcome.get_severity() <= 1 && error > tolerance) return true;
  const bool is_reordered =
      tensor.group_count > 0 ? error <= tolerance
                             : outcome.get_severity() <= 1 &&
                                   (tensor.fits_other_tp_order || tensor.fits_other_cp_order ||
                                    ((tensor.is_split || match.is_different_code_base) && error > wrong_order_error));
  if (is_reordered && error > wrong_order_error) return true;
  // Statistics can show what a sketch does not, such as a constant offset, and a Max or Min may identify the rank.
  const bool has_statistics_mismatch = tensor.is_estimate() && outcome.kind == ComparisonOutcome::Kind::measured &&
                                       outcome.get_severity() > 1 && !is_padded;
  if (has_statistics_mismatch && outcome.deviation.get_error_ratio() > error / tolerance) return false;
  if (tensor.is_by_token && outcome.get_severity() > 1) outcome.deviation.errors = {};  // may be due to padding
  outcome.deviation.errors[elementwise_measure] = error;
  outcome.deviation = {outcome.deviation.errors, error, tolerance, elementwise_measure, true, true};
  outcome.micro_batch_index = tensor.micro_batch_index;
  outcome.replicas_differ |= tensor.replicas_differ;
  if (outcome.kind == ComparisonOutcome::Kind::different_checksums ||
      (outcome.kind == ComparisonOutcome::Kind::unreduced && outcome.deviation.is_within_tolerance()))
    return is_reordered;
  outcome.kind = ComparisonOutcome::Kind::measured;
  outcome.faulty_ranks.clear();
  for (const RankError& rank_error : tensor.ranks) {
    if (!outcome.deviation.is_within_tolerance() && rank_error.relative_l2 > tolerance)
      outcome.faulty_ranks.push_back(rank_error.rank);
  }
  if (outcome.faulty_ranks.size() == tensor.ranks.size()) outcome.replicas_differ = false;
  return is_reordered;
}

ElementOutcomes gather_outcomes(const Measurements& measurements, const TensorPlan& plan,
                                std::span<const TensorOutcome> outcomes) {
  const std::vector<TensorJob>& jobs = plan.jobs;
  // One tensor in contiguous cp order is suspicious. If most tensors are, the run does not use zigzag order.
  const auto cp_sharded_count = std::ranges::count_if(outcomes, &TensorOutcome::is_split_over_cp);
  const bool cp_is_contiguous =
      2 * std::ranges::count_if(outcomes, &TensorOutcome::fits_other_cp_order) > cp_sharded_count;
  int64_t reordered_count = 0;
  for (size_t i = 0; i < jobs.size(); ++i)
    reordered_count += outcomes[i].is_split_over_cp && outcomes[i].row.relative_l2 > wrong_order_error &&
                       measurements[jobs[i].slot].agrees();
  const auto is_unusable = [&](const TensorOutcome& item) {
    return !item.is_compared || (item.is_split_over_cp && 2 * reordered_count > cp_sharded_count);
  };
  ElementOutcomes result{.token_coverage = plan.token_coverage};
  for (size_t first = 0, end = 0; first < jobs.size(); first = end) {
    while (end < jobs.size() && jobs[end].slot == jobs[first].slot) ++end;
    const auto slot_outcomes = outcomes.subspan(first, end - first);
    if (const auto failed = std::ranges::find_if(slot_outcomes, is_unusable); failed != slot_outcomes.end()) {
      const std::string error_message =
          !failed->is_compared
              ? failed->error_message
              : "the cp ranks hold their tokens in neither zigzag nor contiguous order (for example, packed sequences)";
      result.unreadable_count += !error_message.empty();
      if (result.error_message.empty()) result.error_message = error_message;
      continue;
    }
    const auto worst =
        std::ranges::max_element(slot_outcomes, {}, [](const TensorOutcome& item) { return item.row.relative_l2; });
    TensorOutcome& outcome = result.compared[jobs[first].slot] = *worst;
    outcome.micro_batch_index = jobs[first + (worst - slot_outcomes.begin())].micro_batch_index;
    outcome.fits_other_cp_order &= !cp_is_contiguous;
    for (const TensorOutcome& other : slot_outcomes) {
      if (&other != &*worst) outcome.ranks.append_range(other.ranks);
    }
  }
  return result;
}

}  // namespace rankdiff
