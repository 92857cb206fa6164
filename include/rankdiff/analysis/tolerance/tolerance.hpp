#pragma once

#include "rankdiff/analysis/measure/evidence.hpp"
#include "rankdiff/core/rules.hpp"

// docs/tolerances.md derives this model.
namespace rankdiff {

// Tracks the round-off that may have accumulated so far in a work item, and derives tolerances from it.
class RoundOffModel {
 public:
  enum class TensorUse : uint8_t { activation, weight, activation_gradient, weight_gradient };

  RoundOffModel(const RoundOff& constants, int step) : constants_(constants), step_(step) {}

  // Rounding to a low-precision dtype persists after a cast to a wider one.
  void record_storage_precision(double epsilon) { storage_epsilon_ = std::max(storage_epsilon_, epsilon); }
  void record_module_with_weights() { ++depth_; }
  // At a non-smooth activation such as ReLU, round-off occasionally flips the derivative of an element.
  void record_non_smooth_activation(double element_count);
  // Round-off also flips a router's choice between experts with nearly equal scores, for `token_fraction` of tokens.
  void record_rerouting(double token_fraction) {
    rerouted_fraction_ = std::min(rerouted_fraction_ + token_fraction, 1.0);
  }
  double get_storage_epsilon() const { return storage_epsilon_; }
  // Records the errors of a slot that passed, because later calls inherit them through their inputs.
  void record_error(const PerMeasure& errors);

  // `epsilon` is that of the slot's dtype, and `sample_count` is the number of independent errors in the slot.
  Tolerance compute_tolerance(TensorUse use, double epsilon, double sample_count = INFINITY) const;

 private:
  const RoundOff& constants_;
  int step_, depth_ = 0;
  double storage_epsilon_ = 0, flip_error_ = 0, rerouted_fraction_ = 0;
  PerMeasure inherited_errors_{};
};

}  // namespace rankdiff
