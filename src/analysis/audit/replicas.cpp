// A trace does not state which slots are replicated over tp. Three rules infer it: the slot is replicated in other
// layers, it is the weight of a norm, or it is the output of a layer whose input is replicated.
#include "analysis/audit/replicas.hpp"

#include <algorithm>

#include "rankdiff/analysis/audit/collective_log.hpp"
#include "rankdiff/analysis/measure/merged_statistics.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {
using Severity = AuditFinding::Severity;

bool is_layer(const Node& node) { return node.is_module() && !node.in_experts && is_numbered(node.path); }

struct SlotOperand {
  const MergedSlot* slot = nullptr;
  Operand operand;

  explicit operator bool() const { return slot != nullptr; }
  Symbol get_shape() const { return operand.get_value().list; }
  bool varies_over_tp() const {
    if (operand.grid.size() != operand.grid.inner) return Members(operand).varies(inner_axis);
    const Value& first = operand.get_value();
    return std::ranges::any_of(operand.get_members(), [&](const Member& member) {
      return member.value != nullptr && !are_identical(*member.value, first);
    });
  }
  bool has_two_ranks() const {
    const uint32_t row = (&operand.get_first_member() - operand.members) / operand.grid.inner * operand.grid.inner;
    return std::ranges::count_if(operand.get_members().subspan(row, operand.grid.inner),
                                 [](const Member& member) { return member.value != nullptr; }) > 1;
  }
  bool is_replica() const { return !varies_over_tp() && is_distinctive(operand.get_value()) && has_two_ranks(); }
};

class ReplicaCheck {
 public:
  ReplicaCheck(const Run& run, std::vector<AuditFinding>& findings)
      : run_(run), table_(run.graph.table), findings_(findings) {}

  void compare_layers() {
    std::vector<std::pair<SlotOperand, uint64_t>> varying_slots;
    FlatSet<uint64_t> replicated_roles;
    for (const MergedNode& node : run_.graph.nodes) {
      if (node.is_api() || table_.get_grid(node).inner == 1) continue;
      for (const MergedSlot& slot : table_.get_slots(node)) {
        const SlotOperand slot_operand = make_slot_operand(node, slot);
        if (!slot_operand.operand.get_value().is_float_tensor()) continue;
        const uint64_t role = combine_hashes(get_path_template(node.path), node.type, node.get_kind(),
                                             node.name.backward, slot.name, slot_operand.get_shape());
        if (slot_operand.varies_over_tp()) {
          varying_slots.emplace_back(slot_operand, role);
        } else if (slot_operand.is_replica()) {
          replicated_roles.insert(role);
        }
      }
    }
    for (const auto& [slot_operand, role] : varying_slots) {
      if (replicated_roles.contains(role))
        require_agreement(slot_operand, Severity::confirmed, ViolationCode::tp_mismatch_in_layer);
    }
  }

  void check_layers_and_norms() {
    SlotOperand layer_input;
    for (const MergedNode& node : run_.graph.nodes) {
      if (!node.is_module() || node.name.backward) continue;
      const SlotOperand input = find_first_activation(node, Section::input),
                        output = find_first_activation(node, Section::output);
      if (!input || !output || input.get_shape() != output.get_shape()) continue;
      if (is_layer(node)) layer_input = input;
      if (is_layer(node) && !get_descendants(node).empty() && input.is_replica() && output.varies_over_tp())
        check_layer(node, output);
      const bool splits_tokens =
          layer_input && layer_input.varies_over_tp() && layer_input.get_shape() == input.get_shape();
      if (!is_layer(node) && (splits_tokens || input.is_replica())) check_norm(node);
    }
  }

 private:
  SlotOperand make_slot_operand(const Node& node, const MergedSlot& slot) const {
    return {&slot, run_.get_operand(node, slot)};
  }
  std::span<const MergedNode> get_descendants(const MergedNode& node) const {
    return {&node + 1, run_.graph.nodes.data() + node.end};
  }

  Symbol get_path_template(Symbol path) {
    return get_or_compute(templates_, path, [&] { return strip_indices(path); });
  }

  SlotOperand find_first_activation(const Node& node, Section section) const {
    for (const MergedSlot& slot : table_.get_slots(node)) {
      const Value& value = table_.get_first_value(slot);
      if (slot.section == section && value.is_float_tensor() && value.get_shape().size() >= 2)
        return make_slot_operand(node, slot);
    }
    return {};
  }

  // Adds a finding and returns true if the tp ranks disagree on the slot.
  bool require_agreement(const SlotOperand& slot_operand, Severity severity, ViolationCode code) {
    const Operand& operand = slot_operand.operand;
    const uint32_t index = table_.get_index(*slot_operand.slot);
    const bool is_reduced_later = run_.roles[index].sums_over_tp && !run_.roles[index].sums_over_data;
    if (operand.get_value().declared_partial || operand.get_value().declared_sharded ||
        (severity == Severity::confirmed && is_reduced_later))
      return false;
    AuditFinding finding{index, Reason::replica_mismatch, severity};
    for (uint32_t start = 0; start < operand.grid.size(); start += operand.grid.inner) {
      std::vector<int> ranks;
      std::vector<const Value*> values;
      for (const Member& member : operand.get_members().subspan(start, operand.grid.inner)) {
        if (member.value == nullptr) continue;
        ranks.push_back(member.rank);
        values.push_back(member.value);
      }
      const auto do_agree = [&](size_t i, size_t j) {
        return do_replicas_agree(*values[i], *values[j], slot_operand.slot->section == Section::parameter);
      };
      finding.ranks.append_range(find_minority_ranks(ranks, do_agree));
      for (size_t i = 1; !finding.violation.exists() && i < ranks.size(); ++i) {
        if (do_agree(0, i)) continue;
        finding.violation = {.code = code,
                             .slot = slot_operand.slot->name,
                             .tensors = {make_snapshot(ranks[0], *values[0]), make_snapshot(ranks[i], *values[i])}};
      }
    }
    if (finding.ranks.empty()) return false;
    findings_.push_back(std::move(finding));
    return true;
  }

  // Treats `node` as a norm if all its weights are vectors. The caller has checked that it keeps its input's shape, and
  // that the input is not sharded along the hidden dimension.
  void check_norm(const MergedNode& node) {
    const auto is_matrix = [&](const MergedSlot& slot) {
      return slot.section == Section::parameter && table_.get_first_value(slot).get_shape().size() != 1;
    };
    if (std::ranges::any_of(table_.get_slots(node), is_matrix)) return;
    for (const MergedSlot& slot : table_.get_slots(node)) {
      if (slot.section == Section::parameter && make_slot_operand(node, slot).varies_over_tp())
        require_agreement(make_slot_operand(node, slot), Severity::confirmed, ViolationCode::tp_mismatch_in_norm);
    }
  }

  // A layer with a replicated input must have a replicated output. If it does not, marks the differing tensors of the
  // output's shape inside it, so that root cause analysis reaches the call that produced one from shards.
  void check_layer(const MergedNode& layer, const SlotOperand& output) {
    if (!require_agreement(output, Severity::confirmed, ViolationCode::tp_mismatch_after_input)) return;
    for (const MergedNode& node : get_descendants(layer)) {
      const auto differs_over_tp = [&](const MergedSlot& slot) {
        return table_.get_first_value(slot).is_float_tensor() && make_slot_operand(node, slot).varies_over_tp();
      };
      const bool has_sharded_input = std::ranges::any_of(table_.get_slots(node), [&](const MergedSlot& slot) {
        return !is_result(slot.section) && differs_over_tp(slot) &&
               table_.get_first_value(slot).list != output.get_shape();
      });
      for (const MergedSlot& slot : table_.get_slots(node)) {
        const bool is_on_fault_path =
            slot.section == Section::output || (slot.section == Section::input && !has_sharded_input);
        if (is_on_fault_path && differs_over_tp(slot) && table_.get_first_value(slot).list == output.get_shape())
          require_agreement(make_slot_operand(node, slot), Severity::hint, ViolationCode::tp_mismatch_after_input);
      }
    }
  }

  const Run& run_;
  const SlotTable& table_;
  std::vector<AuditFinding>& findings_;
  FlatMap<Symbol, Symbol> templates_;
};

}  // namespace

void check_replicas(const Run& run, std::vector<AuditFinding>& findings) {
  ReplicaCheck check(run, findings);
  check.compare_layers();
  check.check_layers_and_norms();
}

}  // namespace rankdiff
