#include <algorithm>
#include <map>

#include "analysis/align/slot_links.hpp"
#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

// Distinguishes the tensors that are derived from one weight.
struct DerivedTensorKey {
  Section section = Section::gradient;
  uint16_t segment = 0;
  std::string_view state_name;
  int later_pass_count = 0;  // the backward passes that give the weight a gradient after this one

  auto operator<=>(const DerivedTensorKey&) const = default;
};
using DerivedTensors = FlatMap<uint64_t, std::map<DerivedTensorKey, SlotOfNode>>;  // by weight key

DerivedTensors index_derived_tensors(const Run& run) {
  DerivedTensors tensors;
  for (auto index = static_cast<int32_t>(run.graph.nodes.size()); index-- > 0;) {
    const MergedNode& node = run.graph.nodes[index];
    for (const MergedSlot& slot : run.graph.table.get_slots(node)) {
      if (!is_derived_from_weight(slot.section)) continue;
      const std::string_view name = get_text(slot.name);
      DerivedTensorKey key{slot.section, node.segment};
      if (slot.section == Section::optimizer_state) key.state_name = name.substr(name.rfind('.') + 1);
      auto& weight_tensors = tensors[compute_weight_key(node, slot)];
      // Of running sums, only the last one is needed.
      while (run.properties.records_micro_batch_gradients && weight_tensors.contains(key)) ++key.later_pass_count;
      weight_tensors.try_emplace(key, index, run.graph.table.get_index(slot));
    }
  }
  return tensors;
}

// Bundles the gradients, the updates and each optimizer state of a weight group, if every weight in the group has one.
void bundle_derived_tensors(const Match& match, std::vector<Bundle>& bundles) {
  std::array tensors = {index_derived_tensors(match.get_run(target_side)),
                        index_derived_tensors(match.get_run(golden_side))};
  for (const WeightGroup& group : match.nodes.weights) {
    std::map<DerivedTensorKey, Bundle> candidates;
    for (const Side side : {target_side, golden_side}) {
      const Run& run = match.get_run(side);
      for (const auto& [node, slot] : group.pieces[side]) {
        for (const auto& [key, piece] : tensors[side][compute_weight_key(run.graph.nodes[node], run.get_slot(slot))])
          candidates[key].pieces[side].push_back(piece);
      }
    }
    for (auto& [key, bundle] : candidates) {
      if (std::ranges::equal(bundle.pieces, group.pieces, {}, std::ranges::size, std::ranges::size))
        bundles.push_back(std::move(bundle));
    }
  }
}

void bundle_fusion_boundary(const Match& match, const Fusion& fusion, std::vector<Bundle>& bundles) {
  const Side side = get_other_side(fusion.fused_side);
  const bool backward = match.get_run(side).graph.nodes[fusion.components[0]].name.backward;
  for (const Section section : {Section::input, Section::output}) {
    const bool is_shared = fusion.form == Fusion::Form::parallel && (section == Section::input) != backward;
    std::span<const int32_t> modules = fusion.components;
    if (fusion.form == Fusion::Form::series || is_shared)
      modules = section == Section::input ? modules.first(1) : modules.last(1);
    Bundle bundle;
    const auto add_piece = [&](Side piece_side, int32_t node) {
      const MergedGraph& graph = match.get_run(piece_side).graph;
      const MergedSlot* slot = graph.table.find_first_float_slot(graph.nodes[node], section);
      if (slot != nullptr) bundle.pieces[piece_side].push_back({node, graph.table.get_index(*slot)});
      return slot != nullptr;
    };
    // Components that share an input each return only a partial gradient of it, so that slot is not bundled.
    if (!(is_shared && backward) && add_piece(fusion.fused_side, fusion.fused_module) &&
        std::ranges::all_of(modules, [&](int32_t module) { return add_piece(side, module); }))
      bundles.push_back(std::move(bundle));
  }
}

}  // namespace

std::vector<Bundle> create_bundles(const Match& match) {
  std::vector<Bundle> bundles;
  if (match.nodes.weights.empty()) {
    bundle_flat_gradients(match, bundles);
    return bundles;
  }
  for (const WeightGroup& group : match.nodes.weights) bundles.push_back({group.pieces});
  bundle_derived_tensors(match, bundles);
  for (const Fusion& fusion : match.nodes.fusions) bundle_fusion_boundary(match, fusion, bundles);
  return bundles;
}

Operand pool_operands(const Run& run, std::span<const SlotOfNode> pieces, Match& match) {
  const auto get_piece_operand = [&](const SlotOfNode& piece) {
    return run.get_operand(run.graph.nodes[piece.node], run.get_slot(piece.slot));
  };
  const Operand first = get_piece_operand(pieces[0]);
  if (pieces.size() == 1) return first;
  const Grid grid = first.grid;
  std::vector<Member>& members = match.pooled_members.emplace_back();
  for (uint32_t micro_batch_index = 0; micro_batch_index < grid.micro_batch_count; ++micro_batch_index) {
    for (const SlotOfNode& piece : pieces) {
      const auto micro_batch_members = get_piece_operand(piece).get_members().subspan(
          size_t{micro_batch_index} * grid.get_members_per_micro_batch(), grid.get_members_per_micro_batch());
      members.append_range(micro_batch_members);
    }
  }
  const auto count = static_cast<uint32_t>(pieces.size());
  return {members.data(), {grid.micro_batch_count, grid.outer * count, grid.inner}, count};
}

Operand keep_last_running_sums(const Operand& operand, Match& match) {
  std::vector<Member>& members =
      match.pooled_members.emplace_back(operand.get_members().begin(), operand.get_members().end());
  std::map<std::pair<uint32_t, int32_t>, Member*> earlier;  // by piece and rank
  for (uint32_t cell = 0; cell < members.size(); ++cell) {
    Member& member = members[cell];
    if (member.value == nullptr) continue;
    Member* previous = std::exchange(earlier[{operand.get_piece_index(cell), member.rank}], &member);
    if (previous == nullptr || !member.value->has_previous) continue;
    Value& sum = match.pooled_values.emplace_back(*member.value);
    sum.has_previous = previous->value->has_previous;
    sum.previous_mean = previous->value->previous_mean;
    sum.previous_norm = previous->value->previous_norm;
    member.value = &sum;
    previous->value = nullptr;
  }
  return {members.data(), operand.grid, operand.piece_count};
}

}  // namespace rankdiff
