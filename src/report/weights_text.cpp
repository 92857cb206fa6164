#include "report/weights_text.hpp"

#include <fmt/format.h>

namespace rankdiff {
namespace {

std::string format_weight_name(const Match& match, const Link& link, Side side) {
  const std::string_view slot = get_text(match.get_run(side).get_slot(link.locations[side].slot).name);
  return fmt::format("{}{}", get_text(match.get_node(link, side).path), slot.substr(slot.find('.')));
}

std::string describe_weight_diagnosis(const Match& match, const RootCause& root_cause) {
  const WeightComparison& weights = root_cause.details.weights;
  if (root_cause.diagnosis == Diagnosis::weight_cast) {
    const bool is_target_cast = weights.cast_side == target_side;
    return fmt::format(" The {}'s weight looks like the {}'s after a cast to {}.",
                       is_target_cast ? "target" : "golden run", is_target_cast ? "golden run" : "target",
                       get_name(weights.cast_dtype));
  }
  if (root_cause.diagnosis == Diagnosis::wrong_weight) {
    return fmt::format(" The target's weight looks like the golden run's {}: check how the checkpoint is loaded.",
                       format_weight_name(match, match.links[weights.similar_link], golden_side));
  }
  return "";
}

}  // namespace

std::string describe_weights(const Match& match, const RootCause& root_cause) {
  const WeightComparison& weights = root_cause.details.weights;
  const std::string module_type = is_empty(weights.common_module_type)
                                      ? ""
                                      : fmt::format(", all in {} modules", get_text(weights.common_module_type));
  const int agreeing_count = weights.compared_count - weights.differing_count;
  const std::string_view remainder = agreeing_count == 0                         ? ""
                                     : agreeing_count == weights.identical_count ? "; the rest are identical"
                                                                                 : "; the rest are within tolerance";
  return fmt::format("{} of {} weights differ{}{}.{}", weights.differing_count, weights.compared_count, module_type,
                     remainder, describe_weight_diagnosis(match, root_cause));
}

}  // namespace rankdiff
