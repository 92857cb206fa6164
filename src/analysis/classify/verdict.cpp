#include "rankdiff/analysis/classify/verdict.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "rankdiff/core/rules.hpp"

namespace rankdiff {
namespace {

bool is_structure_only(const RunSummary& run) { return run.task == "structure"; }

int64_t get_suppressed_count(const Counters& counters, Reason reason) {
  return counters.suppressed_slots[std::to_underlying(reason)];
}

void merge_reroutings(std::span<const Rerouting> layers, std::vector<Rerouting>& totals) {
  for (const Rerouting& layer : layers) {
    const auto total = std::ranges::find(totals, layer.module, &Rerouting::module);
    if (total == totals.end()) {
      totals.push_back(layer);
    } else {
      total->moved_count += layer.moved_count;
      total->routed_count += layer.routed_count;
      total->is_exact &= layer.is_exact;
    }
  }
}

// Returns the gaps and exclusions that the counters show.
std::vector<Limitation> find_uncompared_values(const Summary& summary, const VerdictEvidence& evidence) {
  using enum LimitationCode;
  const Counters& counters = summary.counters;
  std::vector<Limitation> limitations;
  const auto add_if_nonzero = [&](LimitationCode code, int64_t count, const std::string& detail = "") {
    if (count > 0) limitations.push_back({.code = code, .count = count, .detail = detail});
  };
  add_if_nonzero(unreadable_tensors, counters.tensors_unreadable, evidence.first_tensor_error);
  if (!evidence.overflow_steps.empty())
    limitations.push_back({.code = overflow_steps, .numbers = std::ranges::to<std::vector>(evidence.overflow_steps)});
  add_if_nonzero(sliced_tensors, get_suppressed_count(counters, Reason::sliced));
  add_if_nonzero(end_tokens_in_one_run, counters.unmatched_end_tokens);
  add_if_nonzero(tokens_in_one_run, counters.unmatched_tokens);
  if (counters.tensors_compared == 0)
    add_if_nonzero(padding_in_statistics, get_suppressed_count(counters, Reason::padding));
  add_if_nonzero(last_token_logits, get_suppressed_count(counters, Reason::last_token));
  add_if_nonzero(evidence.has_used_accept_rule ? accepted_differences : unused_accept_rules,
                 get_suppressed_count(counters, Reason::accepted));
  add_if_nonzero(hidden_gradients, counters.hidden_gradients);
  add_if_nonzero(ignored_tensors, counters.ignored_module_slots);
  if (std::ranges::any_of(summary.runs, is_structure_only)) limitations.push_back({.code = structure_only});
  add_if_nonzero(unmeasured_values, counters.unmeasured_slots);
  add_if_nonzero(noisy_values, counters.noisy_values);
  if (evidence.side_with_updates)
    limitations.push_back({.code = updates_not_compared, .side = *evidence.side_with_updates});
  return limitations;
}

CoverageCause find_coverage_cause(const Summary& summary) {
  const Counters& counters = summary.counters;
  const RunSummary &target = summary.runs[target_side],
                   &other = summary.runs[summary.has_golden() ? golden_side : target_side];
  if (counters.unjudged_nodes[std::to_underlying(Reason::ranks_missing)] > 0 ||
      counters.unmatched_nodes[std::to_underlying(UnmatchedReason::other_ranks)] > 0)
    return CoverageCause::missing_ranks;
  if (target.level != other.level && (target.level == "L1" || other.level == "L1"))
    return CoverageCause::different_levels;
  if (counters.unmatched_nodes[std::to_underlying(UnmatchedReason::other_modules)] > 0)
    return CoverageCause::unmatched_modules;
  return CoverageCause::unrecorded_values;
}

// Checks that enough of what the run of `side` recorded was compared.
void check_coverage(const Summary& summary, const VerdictEvidence& evidence, Side side, const Thresholds& thresholds,
                    std::vector<Limitation>& limitations) {
  const Coverage& coverage = summary.counters.coverage[side];
  const auto require_fraction = [&](LimitationCode code, const CoverageCount& count, double min_fraction) {
    if (!count.is_below(min_fraction)) return;
    limitations.push_back({.code = code,
                           .side = side,
                           .count = count.compared_count,
                           .total = count.recorded_count,
                           .coverage_cause = find_coverage_cause(summary)});
  };
  require_fraction(LimitationCode::output_coverage, coverage.outputs, 1);
  require_fraction(LimitationCode::weight_coverage, coverage.weights, thresholds.min_coverage);
  require_fraction(LimitationCode::gradient_coverage, coverage.gradients, thresholds.min_coverage);
  if (evidence.side_with_updates != side)
    require_fraction(LimitationCode::update_coverage, coverage.updates, thresholds.min_coverage);
  // If neither run recorded weights, coverage is measured by calls.
  const auto has_weights = [](const Coverage& run_coverage) { return run_coverage.weights.recorded_count > 0; };
  if (std::ranges::none_of(summary.counters.coverage, has_weights))
    require_fraction(LimitationCode::call_coverage, coverage.calls, thresholds.min_call_fraction);
  if (summary.has_golden() && coverage.optimizer_calls.recorded_count > 0 &&
      summary.counters.coverage[get_other_side(side)].optimizer_calls.recorded_count == 0)
    limitations.push_back({.code = LimitationCode::optimizer_in_one_run, .side = side});
}

bool has_inconclusive_reason(const Summary& summary, std::span<const Limitation> limitations) {
  return !summary.inconclusive_reasons.empty() || std::ranges::any_of(limitations, [](const Limitation& limitation) {
    return get_effect(limitation.code) != LimitationEffect::exclusion;
  });
}

void check_evidence(const Summary& summary, const VerdictEvidence& evidence, const Thresholds& thresholds,
                    std::vector<Limitation>& limitations) {
  const Counters& counters = summary.counters;
  if (counters.unexplained_slots > 0) {
    limitations.push_back({.code = LimitationCode::unexplained_differences,
                           .count = counters.unexplained_slots,
                           .detail = evidence.first_unexplained_slot});
  }
  if (std::ranges::all_of(summary.runs, is_structure_only)) return;
  if (counters.one_sided_calls > 0)
    limitations.push_back({.code = LimitationCode::values_in_one_run, .count = counters.one_sided_calls});
  if (summary.has_golden() && !summary.selects_ranks)
    check_coverage(summary, evidence, golden_side, thresholds, limitations);
  if (!has_inconclusive_reason(summary, limitations))
    check_coverage(summary, evidence, target_side, thresholds, limitations);
}

EmptyComparison detect_empty_comparison(const Summary& summary) {
  const Counters& counters = summary.counters;
  const int64_t node_count =
      summary.has_golden() ? counters.nodes_paired : counters.nodes[std::to_underlying(Status::unjudged)];
  if ((std::ranges::any_of(summary.runs, is_structure_only) ? node_count : counters.slots_judged) != 0)
    return EmptyComparison::none;
  return node_count == 0 && summary.has_golden() ? EmptyComparison::no_common_calls
                                                 : EmptyComparison::no_comparable_values;
}

}  // namespace

void accumulate_report(const WorkItemReport& report, int step, Summary& summary, VerdictEvidence& evidence) {
  summary.counters += report.counters;
  merge_reroutings(report.reroutings, summary.reroutings);
  if (get_suppressed_count(report.counters, Reason::shared_overflow) > 0) evidence.overflow_steps.insert(step);
  if (evidence.first_unexplained_slot.empty()) evidence.first_unexplained_slot = report.first_unexplained_slot;
  if (evidence.first_tensor_error.empty()) evidence.first_tensor_error = report.first_tensor_error;
}

VerdictResult compute_verdict(const Summary& summary, const VerdictEvidence& evidence, const Thresholds& thresholds) {
  VerdictResult result{.verdict = derive_verdict(summary), .limitations = find_uncompared_values(summary, evidence)};
  check_evidence(summary, evidence, thresholds, result.limitations);
  if (result.verdict == Verdict::same && has_inconclusive_reason(summary, result.limitations))
    result.verdict = Verdict::inconclusive;
  if (result.verdict == Verdict::same) result.empty_comparison = detect_empty_comparison(summary);
  return result;
}

Verdict derive_verdict(const Summary& summary) {
  if (summary.counters.nodes[std::to_underlying(Status::error)] > 0) return Verdict::diverged;
  if (!summary.stopped_ranks.empty()) return Verdict::incomplete;
  return summary.inconclusive_reasons.empty() ? Verdict::same : Verdict::inconclusive;
}

}  // namespace rankdiff
