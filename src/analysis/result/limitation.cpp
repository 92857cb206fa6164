#include "rankdiff/analysis/result/limitation.hpp"

#include <array>
#include <utility>

namespace rankdiff {

std::span<const std::string_view> get_names(LimitationCode /*tag*/) {
  static constexpr auto names = std::to_array<std::string_view>({
      "unspecified",          "unexplained_differences", "values_in_one_run",   "output_coverage",
      "weight_coverage",      "gradient_coverage",       "update_coverage",     "call_coverage",
      "optimizer_in_one_run", "selected_steps_missing",  "steps_in_one_run",    "selected_ranks_missing",
      "ranks_missing",        "unknown_layer_numbers",   "truncated_dump",      "sliced_tensors",
      "tokens_in_one_run",    "padding_in_statistics",   "unused_accept_rules", "unreadable_tensors",
      "overflow_steps",       "end_tokens_in_one_run",   "last_token_logits",   "accepted_differences",
      "hidden_gradients",     "ignored_tensors",         "structure_only",      "unmeasured_values",
      "noisy_values",         "updates_not_compared",
  });
  static_assert(names.size() == std::to_underlying(LimitationCode::updates_not_compared) + 1);
  return names;
}

LimitationEffect get_effect(LimitationCode code) {
  if (code >= LimitationCode::unreadable_tensors) return LimitationEffect::exclusion;
  return code >= LimitationCode::selected_steps_missing ? LimitationEffect::gap
                                                        : LimitationEffect::insufficient_evidence;
}

}  // namespace rankdiff
