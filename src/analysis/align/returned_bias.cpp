#include <ranges>

#include "analysis/align/slot_links.hpp"

namespace rankdiff {

void compensate_returned_bias(int32_t row, Match& match) {
  const MergedNode& node = *match.get_node(row);
  if (!node.is_module() || node.name.backward) return;
  const auto outputs = std::span(match.links).subspan(match.row_links[row].first_result);
  const auto result = std::ranges::find_if(outputs, [](const Link& link) {
    return link.is_paired() && link.get_value().is_float_tensor() && link.get_value().get_shape().size() > 1;
  });
  if (result == outputs.end()) return;
  const auto bias = std::ranges::find_if(outputs, [&](const Link& link) {
    const Value& value = link.get_value();
    return !link.is_paired() && value.is_float_tensor() && value.requires_grad && value.has_field(known_mean) &&
           value.get_shape().size() == 1 &&
           std::ranges::equal(value.get_shape(), result->operands[link.get_side()].get_value().get_shape() |
                                                     std::views::reverse | std::views::take(1));
  });
  if (bias == outputs.end()) return;
  const auto is_other_unpaired_slot = [&](const Link& link) {
    return is_part_of_interface(link.section) && !link.is_paired() && &link != &*bias;
  };
  match.row_links[row].has_same_slot_names = std::ranges::none_of(match.get_links(row), is_other_unpaired_slot);
  StatisticsPool pool;
  for (const Member& member : bias->operands[bias->get_side()].get_members()) {
    if (member.value != nullptr) pool.add(*member.value);
  }
  if (pool.get_stats().max == 0 && pool.get_stats().min == 0) return;
  result->returned_bias = match.get_index(*bias);
  for (const Side side : {target_side, golden_side}) {
    Operand& operand = result->operands[side];
    std::vector<Member>& members =
        match.pooled_members.emplace_back(operand.get_members().begin(), operand.get_members().end());
    for (Member& member : members) {
      if (member.value == nullptr) continue;
      Value& value = match.pooled_values.emplace_back(*member.value);
      if (side != bias->get_side()) value.stats.mean -= pool.get_stats().mean;
      value.known_fields &= known_mean;

      member.value = &value;
    }
    operand.members = members.data();
  }
}

}  // namespace rankdiff
