#include "rankdiff/analysis/audit/audit.hpp"

#include <algorithm>
#include <optional>

#include "analysis/audit/replicas.hpp"
#include "rankdiff/analysis/audit/collective_log.hpp"

namespace rankdiff {
namespace {
using Severity = AuditFinding::Severity;

void find_non_finite(const Run& run, std::vector<AuditFinding>& findings) {
  const SlotTable& table = run.graph.table;
  for (const MergedNode& node : run.graph.nodes) {
    for (const MergedSlot& slot : table.get_slots(node)) {
      std::vector<int> ranks;
      bool has_overflowed = false;
      for (const auto& [value, rank] : table.get_members(slot)) {
        if (value == nullptr || !value->is_non_finite() || !value->is_tensor()) continue;
        ranks.push_back(rank);
        has_overflowed |= value->has_overflow();
      }
      // An input may be an uninitialized output buffer, and -inf without NaN or +inf may be an attention mask.
      const bool is_module_value = !node.is_api() && slot.section != Section::input;
      if (ranks.empty() || (!has_overflowed && !is_module_value)) continue;
      const Severity severity = !has_overflowed   ? Severity::hint
                                : is_module_value ? Severity::confirmed
                                                  : Severity::suspect;
      findings.push_back({table.get_index(slot), Reason::non_finite, severity, std::move(ranks)});
    }
  }
}

// Sharded optimizers flatten their gradients, so only tensors with at least two dimensions are checked. A DTensor's
// gradient may have another placement than its weight.
void check_gradient_shapes(const Run& run, std::vector<AuditFinding>& findings) {
  const SlotTable& table = run.graph.table;
  FlatMap<uint64_t, const MergedSlot*> weights;
  for (const MergedNode& node : run.graph.nodes) {
    for (const MergedSlot& slot : table.get_slots(node)) {
      if ((slot.section != Section::parameter && slot.section != Section::gradient) ||
          table.get_first_value(slot).get_shape().size() < 2)
        continue;
      const MergedSlot*& weight = weights[compute_weight_key(node, slot)];
      if (slot.section == Section::parameter) weight = &slot;
      if (weight == nullptr || weight == &slot) continue;
      AuditFinding finding{table.get_index(slot), Reason::structure, Severity::independent_error};
      for (size_t cell = 0; cell < table.dense.size(); ++cell) {
        const Value *gradient_value = table.get_members(slot)[cell].value,
                    *weight_value = table.get_members(*weight)[cell].value;
        if (gradient_value == nullptr || weight_value == nullptr || gradient_value->list == weight_value->list ||
            gradient_value->is_dtensor != weight_value->is_dtensor ||
            gradient_value->declared_sharded != weight_value->declared_sharded)
          continue;
        finding.ranks.push_back(table.get_members(slot)[cell].rank);
        finding.violation = {.code = ViolationCode::gradient_shape,
                             .slot = slot.name,
                             .tensors = {make_snapshot(finding.ranks.back(), *gradient_value),
                                         make_snapshot(finding.ranks.back(), *weight_value)}};
      }
      if (!finding.ranks.empty()) findings.push_back(std::move(finding));
    }
  }
}

// After a rank skips a collective, all its later collectives are paired wrongly. The call tree shows the skipped one:
// the rank is in the enclosing module, but not in the call.
std::optional<Discrepancy> find_skipped_collective(const MergedGraph& graph, const CollectiveLog& collective_log,
                                                   int32_t last_node) {
  for (const Message& message : graph.messages) {
    const MergedNode& node = graph.nodes[message.node];
    if (message.is_point_to_point() || node.parent == no_node || message.node > last_node) continue;
    std::vector<int> skipping_ranks = collective_log.get_group_ranks(message);
    std::erase_if(skipping_ranks, [&](int rank) {
      return std::ranges::binary_search(get_list(node.ranks), rank) ||
             !std::ranges::binary_search(get_list(graph.nodes[node.parent].ranks), rank);
    });
    if (!skipping_ranks.empty()) return make_skipped_collective(message, skipping_ranks);
  }
  return std::nullopt;
}

void check_messages(const Run& run, Audit& audit) {
  const MergedGraph& graph = run.graph;
  CollectiveLog collective_log(run.layout->rank_count);
  for (const Message& message : graph.messages) collective_log.add_message(message);
  for (const std::vector<Message>& parts : collective_log.get_pending_collectives())
    audit.pending_messages.append_range(parts);
  std::vector<Discrepancy> discrepancies = collective_log.get_discrepancies();
  if (!discrepancies.empty() && !graph.is_partial) {
    const int32_t first_node = std::ranges::min(discrepancies, {}, &Discrepancy::node).node;
    // The mismatch appears at the skipped call, or at the next collective of the rank that skipped it.
    if (auto skipped = find_skipped_collective(graph, collective_log, first_node))
      discrepancies = {std::move(*skipped)};
  }
  for (Discrepancy& discrepancy : discrepancies) {
    const auto slots = graph.table.get_slots(graph.nodes[discrepancy.node]);
    const auto output_slot = std::ranges::find(slots, Section::output, &MergedSlot::section);
    if (output_slot == slots.end()) continue;
    audit.findings.push_back({graph.table.get_index(*output_slot), discrepancy.kind, Severity::independent_error,
                              std::move(discrepancy.ranks), discrepancy.violation});
  }
}

}  // namespace

Audit audit_run(const Run& run) {
  Audit audit;
  find_non_finite(run, audit.findings);
  if (run.layout->tp > 1) check_replicas(run, audit.findings);
  check_gradient_shapes(run, audit.findings);
  check_messages(run, audit);
  return audit;
}

}  // namespace rankdiff
