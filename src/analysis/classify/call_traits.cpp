#include "analysis/classify/call_traits.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "rankdiff/analysis/measure/row_measurement.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {

CallTraits describe_call(const Match& match, int32_t row) {
  const MergedNode *target = match.get_node(row, target_side), *golden = match.get_node(row, golden_side);
  CallTraits traits{.is_same_code = target != nullptr && golden != nullptr && target->type == golden->type &&
                                    match.row_links[row].has_same_slot_names && !match.row_links[row].is_fused};
  int matrix_count = 0;
  for (const Link& link : match.get_links(row)) {
    const Value& value = link.get_value();
    traits.is_same_code &= !link.is_pooled;
    traits.has_weights |= link.section == Section::parameter;
    traits.has_float_input |= link.section == Section::input && value.is_float_tensor();
    matrix_count += link.section == Section::parameter && value.get_shape().size() > 1;
    if (link.section == Section::output && value.is_float_tensor() && traits.output_rms == 0 &&
        value.get_element_count() > 0)
      traits.output_rms = value.stats.norm / std::sqrt(static_cast<double>(value.get_element_count()));
  }
  const Rules& rules = *match.input->rules;
  const auto is_matmul = [&](const MergedNode* node) {
    const std::string type = node != nullptr ? to_lower_case(get_text(node->type)) : "linear";
    return type.ends_with("linear") || rules.matmuls.matches(type) || rules.convolutions.matches(type);
  };
  const auto children = std::views::iota(row + 1, match.rows[row].end);
  traits.is_linear = matrix_count == 1 && is_matmul(target) && is_matmul(golden) &&
                     std::ranges::none_of(children, [&](int32_t child) { return is_module_call(match, child); });
  return traits;
}

}  // namespace rankdiff
