// A fault may barely change the statistics, so several modules may pass before one exceeds its tolerance. Their errors
// are then within tolerance, but well above the round-off that was measured before the fault.
#include <algorithm>

#include "analysis/classify/root_cause.hpp"

namespace rankdiff {

Onset find_onset(const ClassificationContext& context, std::span<const Finding> findings, uint32_t first_mismatch) {
  const Match& match = context.match;
  const bool in_backward = context.get_node(match.links[first_mismatch]).in_backward;
  std::vector<std::pair<uint32_t, double>> errors;  // link index, and error divided by tolerance
  match.visit_in_causal_order([&](uint32_t index) {
    const Link& link = match.links[index];
    const Measurement& measurement = context.measurements[index];
    const bool is_module_boundary = context.get_node(link).is_module() &&
                                    context.get_node(link).in_backward == in_backward &&
                                    link.section != Section::parameter;
    const bool is_trusted = findings[index].confidence == Confidence::marginal ||
                            (findings[index].confidence == Confidence::none && context.is_informative(link));
    if (!is_module_boundary || !is_trusted || !(measurement.tolerance > 0) || !match.is_before(index, first_mismatch))
      return;
    // The same tensor appears in several slots. Count it once.
    const double error = measurement.error / measurement.tolerance;
    if (errors.empty() || measurement.error != context.measurements[errors.back().first].error)
      errors.emplace_back(index, error);
  });
  const Thresholds& thresholds = context.input.rules->thresholds;
  double preceding_sum = 0, remaining_sum = 0, max_excess = 0;
  for (const auto& [link, error] : errors) remaining_sum += error;
  Onset onset;
  for (size_t i = 0; i < errors.size(); ++i) {
    const auto [link, error] = errors[i];
    const double level = thresholds.jump_factor * std::max(thresholds.typical_error,
                                                           preceding_sum / static_cast<double>(std::max<size_t>(i, 1)));
    // The total by which the errors from index i on exceed `level`. One outlier just above `level` is not an onset.
    const double excess = remaining_sum - level * static_cast<double>(errors.size() - i);
    if (error > level && excess > std::max(max_excess, level)) {
      max_excess = excess;
      onset = {link, level};
    }
    preceding_sum += error;
    remaining_sum -= error;
  }
  return onset;
}

}  // namespace rankdiff
