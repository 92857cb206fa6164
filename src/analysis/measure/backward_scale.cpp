#include "analysis/measure/backward_scale.hpp"

#include <algorithm>
#include <cmath>
#include <map>

namespace rankdiff {
namespace {

struct RatioEstimate {
  double target = 0, golden = 0, product = 0, squared_residual = 0;

  double get_squared_ratio() const { return target / golden; }
  double get_relative_error() const { return std::sqrt(squared_residual) / (2 * target); }
};

// Factors are nearly always integers or their reciprocals, and the exact one adds no noise.
double round_ratio(double ratio, double relative_tolerance) {
  const double rounded = ratio >= 1 ? std::round(ratio) : 1 / std::round(1 / ratio);
  return std::abs(rounded / ratio - 1) <= relative_tolerance ? rounded : ratio;
}

}  // namespace

std::optional<BackwardScale> estimate_backward_scale(const RowErrors& errors, const Run& target, const Run& golden) {
  if (errors.pairing == RowPairing::none || errors.pairing >= RowPairing::summed || errors.is_by_norms)
    return std::nullopt;
  std::map<std::array<uint16_t, 2>, RatioEstimate> estimates;
  for (const RowError& row : errors.rows) {
    if (!row.is_finite()) continue;
    RatioEstimate& estimate = estimates[row.micro_batches];
    estimate = {estimate.target + row.target, estimate.golden + row.golden, estimate.product + row.product};
  }
  std::erase_if(estimates, [](const auto& entry) { return !(entry.second.target > 0 && entry.second.golden > 0); });
  if (estimates.empty()) return std::nullopt;
  for (const RowError& row : errors.rows) {
    const auto entry = estimates.find(row.micro_batches);
    if (entry != estimates.end() && row.is_finite())
      entry->second.squared_residual += std::pow(row.target - entry->second.get_squared_ratio() * row.golden, 2);
  }
  BackwardScale scale{.multipliers = {std::vector<float>(target.micro_batch_keys.size()),
                                      std::vector<float>(golden.micro_batch_keys.size())},
                      .min_ratio = INFINITY,
                      .max_ratio = 0};
  auto& [target_multipliers, golden_multipliers] = scale.multipliers;
  // Micro-batches that share samples form a graph. Each of its components keeps the scale of one golden micro-batch.
  while (!estimates.empty()) {
    auto next = std::ranges::find_if(estimates, [&](const auto& entry) {
      return target_multipliers[entry.first[0]] != 0 || golden_multipliers[entry.first[1]] != 0;
    });
    if (next == estimates.end()) golden_multipliers[(next = estimates.begin())->first[1]] = 1;
    const auto [micro_batches, estimate] = *next;
    estimates.erase(next);
    constexpr double sigmas = 4, norm_round_off = 1e-6;
    const double measured = std::sqrt(estimate.get_squared_ratio());
    const double tolerance = sigmas * estimate.get_relative_error() + errors.row_direction_error / 2 + norm_round_off;
    // A negative factor is never right, and shows as a mismatch.
    const double ratio = round_ratio(measured, std::min(tolerance, 0.1));
    if (ratio == measured) scale.uncertainty = std::max(scale.uncertainty, estimate.get_relative_error());
    scale.min_ratio = std::min(scale.min_ratio, ratio);
    scale.max_ratio = std::max(scale.max_ratio, ratio);
    float &target_multiplier = target_multipliers[micro_batches[0]],
          &golden_multiplier = golden_multipliers[micro_batches[1]];
    if (target_multiplier == 0) target_multiplier = static_cast<float>(golden_multiplier / ratio);
    if (golden_multiplier == 0) golden_multiplier = static_cast<float>(target_multiplier * ratio);
  }
  // A micro-batch whose gradient is zero, or not finite, takes the factor of another.
  for (std::vector<float>& multipliers : scale.multipliers)
    std::ranges::replace(multipliers, 0.0F,
                         float{*std::ranges::find_if(multipliers, [](float multiplier) { return multiplier != 0; })});
  return scale;
}

}  // namespace rankdiff
