#pragma once

#include <string>
#include <vector>

#include "rankdiff/core/status.hpp"

namespace rankdiff {

// What limits a comparison. The names are stored as `doubts[].code` in the summary, so they must not change. Each
// comment lists the members of Limitation that the code sets.
enum class LimitationCode : uint8_t {
  unspecified,  // read from a result that has no codes
  // LimitationEffect::insufficient_evidence
  unexplained_differences,  // count; detail: the first such slot
  values_in_one_run,        // count
  output_coverage,          // side, count, total, coverage_cause
  weight_coverage,          // the same
  gradient_coverage,        // the same
  update_coverage,          // the same
  call_coverage,            // the same
  optimizer_in_one_run,     // side
  // LimitationEffect::gap
  // The next four concern the selection of the inputs, and have no Limitation: see record_gap.
  selected_steps_missing,
  steps_in_one_run,
  selected_ranks_missing,
  ranks_missing,
  unknown_layer_numbers,  // side, step; numbers: ranks
  truncated_dump,         // side, step; numbers: ranks; detail: the last call with values
  sliced_tensors,
  tokens_in_one_run,  // count
  padding_in_statistics,
  unused_accept_rules,  // count
  // LimitationEffect::exclusion
  unreadable_tensors,     // count; detail: the first error message
  overflow_steps,         // numbers: steps
  end_tokens_in_one_run,  // count
  last_token_logits,
  accepted_differences,  // count
  hidden_gradients,      // count
  ignored_tensors,       // count
  structure_only,
  unmeasured_values,     // count
  noisy_values,          // count
  updates_not_compared,  // side
};

std::span<const std::string_view> get_names(LimitationCode);

enum class LimitationEffect : uint8_t {
  insufficient_evidence,  // makes the verdict `inconclusive`
  gap,                    // does that too, and is listed under `not_compared`
  exclusion,              // is listed under `not_compared` and `left_out`, and allows `same`
};

LimitationEffect get_effect(LimitationCode code);

// The most likely cause of low coverage, which selects the suggested action.
enum class CoverageCause : uint8_t { unrecorded_values, missing_ranks, different_levels, unmatched_modules };

// report/limitation_text.hpp formats it.
struct Limitation {
  LimitationCode code = LimitationCode::unspecified;
  Side side = target_side;
  int step = 0;
  int64_t count = 0, total = 0;
  std::vector<int> numbers;  // sorted
  std::string detail;
  CoverageCause coverage_cause = CoverageCause::unrecorded_values;
};

}  // namespace rankdiff
