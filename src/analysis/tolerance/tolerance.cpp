#include "rankdiff/analysis/tolerance/tolerance.hpp"

#include <algorithm>
#include <utility>

namespace rankdiff {
namespace {

constexpr double fp32_epsilon = 0x1p-23;

// How far a rerouted token may move the Max or Min, relative to the largest magnitude.
constexpr double rerouted_extreme_error = 0.5;
// A Mean or Norm of n elements has min(unaveraged_errors / sqrt(n), unaveraged_ceiling) times one element's error.
constexpr double unaveraged_errors = 4, unaveraged_ceiling = 1.5;

}  // namespace

void RoundOffModel::record_error(const PerMeasure& errors) {
  for (size_t i = 0; i < errors.size(); ++i) inherited_errors_[i] = std::max(inherited_errors_[i], errors[i]);
}

void RoundOffModel::record_non_smooth_activation(double element_count) {
  constexpr double negligible_probability = 1e-3;
  const double flip_fraction = std::ranges::max(inherited_errors_);  // the fraction of elements that round-off may flip
  if (flip_fraction * element_count > negligible_probability)
    flip_error_ = std::max(flip_error_, std::sqrt(std::max(flip_fraction, 1 / element_count)));
}

Tolerance RoundOffModel::compute_tolerance(TensorUse use, double epsilon, double sample_count) const {
  const RoundOff& constants = constants_;
  const double storage_epsilon = use == TensorUse::weight ? epsilon : std::max(epsilon, storage_epsilon_);
  const double accumulation = std::min(storage_epsilon > 0 ? storage_epsilon : fp32_epsilon, fp32_epsilon);
  const double updates = std::sqrt(step_), depth = use == TensorUse::weight ? 0 : std::sqrt(depth_ * (1 + updates));
  const bool is_gradient = use == TensorUse::activation_gradient || use == TensorUse::weight_gradient;
  const double factor = (is_gradient ? constants.backward_factor : 1) *
                        (use == TensorUse::weight_gradient ? constants.gradient_factor : 1);
  const std::array<const ToleranceCoefficients*, 4> allowances = {&constants.extremes, &constants.mean, &constants.norm,
                                                                  &constants.elementwise};
  Tolerance result;
  for (size_t i = 0; i < allowances.size(); ++i) {
    const ToleranceCoefficients& allowance = *allowances[i];
    const double local_error = storage_epsilon * (allowance.storage + allowance.per_depth * depth) +
                               accumulation * allowance.accumulation * (1 + constants.drift_per_step * updates);
    const double inherited = use == TensorUse::weight ? 0
                                                      : std::min(constants.input_gain * inherited_errors_[i],
                                                                 constants.input_ceiling * local_error);
    result.relative[i] =
        std::max(local_error * factor, inherited * (use == TensorUse::weight_gradient ? constants.gradient_factor : 1));
    if (is_gradient) result.relative[i] = std::max(result.relative[i], flip_error_ * factor);
  }
  if (use == TensorUse::weight) return result;
  // A rerouted token has unrelated values: it may hold the Max or Min, and affects the rest by its token fraction.
  const PerMeasure rerouting_errors = {rerouted_fraction_ > 0 ? rerouted_extreme_error : 0, rerouted_fraction_ * factor,
                                       rerouted_fraction_ * factor, std::sqrt(rerouted_fraction_) * factor};
  std::ranges::transform(result.relative, rerouting_errors, result.relative.begin(),
                         [](double a, double b) { return std::max(a, b); });
  // Errors average out in a Mean or a Norm only if `sample_count` is large.
  const double unaveraged =
      result.relative[extremes_measure] * std::min(unaveraged_ceiling, unaveraged_errors / std::sqrt(sample_count));
  for (const Measure measure : {mean_measure, norm_measure})
    result.relative[measure] = std::max(result.relative[measure], unaveraged);
  return result;
}

}  // namespace rankdiff
