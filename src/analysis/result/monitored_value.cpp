#include "rankdiff/analysis/result/monitored_value.hpp"

#include <algorithm>

namespace rankdiff {

std::optional<MonitoredKind> find_monitored_kind(const NodeRow& node, const SlotRow& slot,
                                                 std::span<const SlotRow> node_slots) {
  if (slot.kind != ValueKind::tensor || !is_floating(slot.sides[target_side].dtype) || slot.reason == Reason::ignored)
    return std::nullopt;
  const bool is_forward_call = node.kind == NodeKind::module && node.direction == Direction::forward;
  switch (slot.section) {
    case Section::parameter:
      return is_forward_call ? std::optional(MonitoredKind::weight) : std::nullopt;
    case Section::output:
      return is_forward_call ? std::optional(MonitoredKind::output) : std::nullopt;
    case Section::input:
      return node.kind == NodeKind::api && get_text(slot.name).starts_with("input.loss")
                 ? std::optional(MonitoredKind::loss)
                 : std::nullopt;
    case Section::final_gradient:
      if (std::ranges::contains(node_slots, Section::reduced_gradient, &SlotRow::section)) return std::nullopt;
      [[fallthrough]];
    case Section::reduced_gradient:
      return MonitoredKind::gradient;
    default:
      return std::nullopt;
  }
}

}  // namespace rankdiff
