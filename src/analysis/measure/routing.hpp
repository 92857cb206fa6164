#pragma once

#include "analysis/measure/operand_comparison.hpp"
#include "rankdiff/analysis/measure/measurement.hpp"
#include "rankdiff/analysis/tolerance/tolerance.hpp"

namespace rankdiff {

// True if `link` is a router's expert selection: per token, a list of expert indices or a mask over the experts.
bool is_expert_selection(const Match& match, const Link& link);

// If the scores of two experts nearly tie, round-off decides which one receives the token. This class distinguishes
// those few tokens from wrong routing, and widens the tolerances of the round-off model for them.
class ReroutingTracker {
 public:
  ReroutingTracker(const Match& match, RoundOffModel& model) : match_(match), model_(model) {}

  // True if one rerouted token could push the tensors at `row` beyond their tolerance before it is detected.
  bool may_differ(int32_t row) const;
  // Call this for each link, in causal order.
  void record_link(const Link& link, const ComparisonOutcome& outcome, const TensorOutcome* elements);
  // Compares the tensors of an expert whose token count differs slightly between the runs.
  void compare_per_token(const Link& link, const ToleranceOptions& options, ComparisonOutcome& outcome) const;

  // One entry for each MoE layer whose tokens could be counted.
  const std::vector<Rerouting>& get_counts() const { return counts_; }

 private:
  bool is_low_precision() const { return model_.get_storage_epsilon() > get_epsilon(DType::float32); }
  Rerouting& get_layer_counts(int32_t row);
  void widen_tolerance(double rerouted_count);
  double estimate_rerouted_tokens(const Link& link, const ComparisonOutcome& outcome,
                                  const TensorOutcome* elements) const;

  const Match& match_;
  RoundOffModel& model_;
  double routed_count_ = 0, rerouted_count_ = 0;  // in the most recent MoE layer
  std::vector<Rerouting> counts_;
  int32_t counted_row_ = no_node;
  double load_difference_ = 0;  // the summed differences of the token counts of that layer's experts
  bool has_rerouted_ = false;
};

}  // namespace rankdiff
