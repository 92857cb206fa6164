#include "analysis/classify/monitoring.hpp"

#include <algorithm>
#include <set>

namespace rankdiff {
namespace {

// Returns the sum over the micro-batches and the mean over the ranks, without a gradient scaler's factor.
double compute_step_loss(const Match& match, const Link& loss) {
  const auto links = match.get_links(loss.row);
  const auto scale = std::ranges::find(links, intern("settings.loss_scale"), &Link::name);
  double sum = 0;
  std::set<int32_t> ranks;
  for (const Member& member : loss.operands[target_side].get_members()) {
    if (member.value == nullptr) continue;
    sum += member.value->stats.max;
    ranks.insert(member.rank);
  }
  return sum / static_cast<double>(ranks.size()) / (scale != links.end() ? scale->get_value().stats.max : 1);
}

}  // namespace

std::vector<MonitoredValue> collect_monitored_values(const Match& match, const Tables& tables,
                                                     const std::function<NodeReference(int32_t)>& make_reference) {
  std::vector<MonitoredValue> values;
  match.visit_in_causal_order([&](uint32_t index) {
    const Link& link = match.links[index];
    const NodeRow& node = tables.nodes[link.row];
    const auto kind = find_monitored_kind(node, tables.slots[index],
                                          std::span(tables.slots).subspan(node.first_slot, node.slot_count));
    if (!kind || link.is_ignored) return;
    const SlotSide& tensor = tables.slots[index].sides[target_side];
    const auto element_count = static_cast<double>(tensor.elements);
    // A few elements may pass through zero together. A pipeline stage's backward pass starts from an activation.
    if ((kind == MonitoredKind::weight && element_count <= match.input->rules->thresholds.small_element_count) ||
        (kind == MonitoredKind::loss && link.get_value().get_element_count() != 1))
      return;
    if (kind == MonitoredKind::gradient && (tensor.known & known_norm) == 0) return;
    const double value = kind == MonitoredKind::loss       ? compute_step_loss(match, link)
                         : kind == MonitoredKind::gradient ? tensor.stats.norm
                                                           : tensor.stats.norm / std::sqrt(element_count);
    const int32_t forward_row = link.weight != no_link ? match.links[link.weight].row : 0;
    values.push_back({make_reference(link.row), link.name, match.get_node(link.row)->ranks, value, forward_row, *kind});
  });
  return values;
}

}  // namespace rankdiff
