#pragma once

#include "rankdiff/analysis/classify/classification.hpp"

namespace rankdiff {

// Predicates on links and rows that the classification uses, computed from the match and the measurements.
class ClassificationContext {
 public:
  ClassificationContext(const Match& match, const Measurements& measurements);

  const Measurement& get_measurement(const Link& link) const { return measurements[match.get_index(link)]; }
  const MergedNode& get_node(const Link& link) const { return *match.get_node(link.row); }

  // True if `link` is within tolerance and not constant, so that it validates its producers.
  bool is_informative(const Link& link) const;
  // True if the two modules at `row` are shown to compute the same function, so that a mismatch needs no confirmation.
  bool is_equivalent_module(int32_t row) const;
  // True if the same source line made both API calls at `row`.
  bool is_same_code(int32_t row) const;
  // True if all tensor inputs at `row` agree, and at least one is a float tensor other than all zeros or all ones.
  bool has_agreeing_inputs(int32_t row) const;
  bool has_agreeing_outputs(int32_t row) const;
  // True if `link` depends on the model, unlike a timer or a counter.
  bool depends_on_model(const Link& link) const;
  // True if `link` is at or after the last module with weights, in a work item without a backward pass.
  bool is_in_head(const Link& link) const;
  // True if `link` is a model output, or is computed from one before the backward pass.
  bool is_end_result(const Link& link) const;
  // Returns the factor that scales all golden statistics to the target's, or NaN if there is none.
  double compute_constant_factor(const Link& link) const;
  // True if both runs overflow in fp16 in this step, and first do so at the same link of this work item.
  bool has_shared_overflow() const;
  // For dumps without collectives: true if another module's gradient is also divided by the replica count, and most
  // gradients agree.
  bool other_buckets_show_reduction(const Link& link) const;
  // True if the module at `row` is unmatched although the other run's dump is complete enough to contain it.
  bool lacks_counterpart(int32_t row) const;

  const Match& match;
  const Measurements& measurements;
  const ComparisonInput& input;
  const bool has_equal_layouts, is_flat;

 private:
  bool is_equivalent_in_forward(int32_t row) const;

  int gradient_count_ = 0, differing_gradient_count_ = 0;
  std::vector<int32_t> divided_gradient_rows_;
  int32_t last_model_row_ = no_node;  // the last top-level module of the forward pass
  mutable FlatMap<Symbol, bool> equivalent_modules_;
  mutable std::optional<bool> has_shared_overflow_;
  mutable std::vector<bool> depends_on_model_;  // indexed by the target's vertex
};

}  // namespace rankdiff
