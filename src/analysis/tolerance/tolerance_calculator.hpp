#pragma once

#include "analysis/measure/operand_comparison.hpp"
#include "rankdiff/analysis/measure/measurement.hpp"
#include "rankdiff/analysis/tolerance/tolerance.hpp"
#include "rankdiff/trace/rule_finder.hpp"

namespace rankdiff {

// Computes the comparison options and the tolerance of each link. Round-off accumulates, so call `compute_options` and
// `record_outcome` for the links in causal order.
class ToleranceCalculator {
 public:
  explicit ToleranceCalculator(const Match& match);

  ToleranceOptions compute_options(const Link& link);
  double compute_scalar_tolerance(const Link& link) const;
  // Returns the tolerance of a weight at the precision of its gradients, or NaN if its statistics exceed that too.
  double compute_drift_tolerance(const Link& link, Measure measure, ToleranceOptions options) const;
  // Widens the tolerance by the error of the baseline, a trusted run at the target's precision. Returns its scale.
  double widen_by_baseline(const Link& link, const TensorOutcome* elements, ToleranceOptions& options) const;
  void record_outcome(const Link& link, const ComparisonOutcome& outcome, bool agrees);
  RoundOffModel& get_model() { return model_; }

 private:
  RoundOffModel::TensorUse get_tensor_use(const Link& link) const;
  Tolerance compute_link_tolerance(const Link& link);
  bool sums_cover_same_data(const Link& link) const;

  const Match& match_;
  const ComparisonInput& input_;
  RoundOffModel model_;
  RuleFinder tolerance_rules_;
  FlatMap<Symbol, bool> is_non_smooth_by_type_;
  double gradients_epsilon_ = 0;
  double matmul_epsilon_ = 0;  // applied at the first matmul, and then reset
  // The Norm of the most recent gradient to enter a module. A bias gradient is a sum of its elements.
  double incoming_gradient_norm_ = 0;
  int32_t last_weighted_row_ = no_node;
  int flat_call_count_ = 0;
  bool has_equal_layouts_ = false, has_same_sharding_ = false, has_same_expert_layout_ = false, is_flat_ = false,
       has_all_ranks_ = false;
};

}  // namespace rankdiff
