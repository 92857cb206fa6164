#pragma once

#include "analysis/measure/operand_comparison.hpp"
#include "rankdiff/analysis/measure/measurement.hpp"

namespace rankdiff {

// The parallel layout scales the loss and all gradients. This class measures that factor at the loss or, if no loss was
// recorded, at the first gradient that enters the model. It accepts only factors that the layouts explain.
class GradientScale {
 public:
  explicit GradientScale(const Match& match);

  // Compares `link` at its expected scale, and stores that in `options.scale`. Call this in causal order.
  ComparisonOutcome compare(const Link& link, ToleranceOptions& options);
  // True if `link` has one element and agrees at a factor that the layouts explain.
  bool fits_layout_factor(const Link& link, ToleranceOptions options) const;
  double get_factor() const { return factor_; }
  uint32_t get_verified_link() const { return verified_link_; }

 private:
  ComparisonOutcome compare_loss(const Link& link, ToleranceOptions& options);
  static ComparisonOutcome compare_averages(const Link& link, ToleranceOptions& options);
  // Returns the outcome at `options.scale` if that agrees, or else at the first of `scales` that does, which it stores
  // in `options.scale`. If none agrees, returns the outcome at `options.scale`.
  static ComparisonOutcome compare_at_scales(const Link& link, std::span<const double> scales,
                                             ToleranceOptions& options);

  const Match& match_;
  std::vector<double> explained_scales_ = {1};
  double factor_ = 1;
  uint32_t verified_link_ = no_link;
  bool is_known_ = false, has_entered_model_ = false;
};

}  // namespace rankdiff
