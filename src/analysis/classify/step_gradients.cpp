#include "analysis/classify/step_checks.hpp"

namespace rankdiff {

std::vector<Origin> check_gradient_scale(const StepData& data) {
  std::vector<Origin> findings;
  for (const auto& [scale, origin] : data.gradient_scales) {
    const double first_scale = data.gradient_scales[0].scale;
    if (scale == first_scale) continue;
    findings.emplace_back(origin).violation = {
        .code = ViolationCode::gradient_scale_change, .expected = first_scale, .actual = scale};
  }
  return findings;
}

}  // namespace rankdiff
