#pragma once

#include <set>

#include "rankdiff/analysis/result/limitation.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"

// The last of the three levels of classification: the verdict on the whole job.
namespace rankdiff {

struct Thresholds;

// What the verdict needs from the work items besides the summary's counters.
struct VerdictEvidence {
  std::set<int> overflow_steps;  // steps that both runs skipped after the same fp16 overflow
  std::string first_unexplained_slot, first_tensor_error;
  std::optional<Side> side_with_updates;  // a run of our recorder, if the other is an msprobe dump
  bool has_used_accept_rule = false;
};

// Folds the report of a work item of `step` into `summary` (counters and rerouted tokens) and `evidence`.
void accumulate_report(const WorkItemReport& report, int step, Summary& summary, VerdictEvidence& evidence);

// Why a job that found no error has no basis for `same` either.
enum class EmptyComparison : uint8_t { none, no_common_calls, no_comparable_values };

struct VerdictResult {
  Verdict verdict = Verdict::same;
  std::vector<Limitation> limitations;                       // in addition to those that the summary already lists
  EmptyComparison empty_comparison = EmptyComparison::none;  // anything else overrides the verdict `same`
};

// `summary` must have the counters, stopped ranks and gaps of all steps.
VerdictResult compute_verdict(const Summary& summary, const VerdictEvidence& evidence, const Thresholds& thresholds);

// Returns the verdict that follows from the errors, stopped ranks and inconclusive reasons that `summary` lists.
Verdict derive_verdict(const Summary& summary);

}  // namespace rankdiff
