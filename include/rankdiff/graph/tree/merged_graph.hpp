#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/trace/message.hpp"
#include "rankdiff/trace/node.hpp"

namespace rankdiff {

// One rank's record of a slot. `value` points into that rank's Slice.
struct Member {
  const Value* value = nullptr;  // null if this rank did not record the slot
  int32_t rank = -1;
};

// Dimensions of a slot's dense array of members: the micro-batches that are compared together, then `outer` (cp), then
// `inner` (tp). For expert modules, micro_batch_count is 1, `inner` is etp and `outer` covers all remaining members.
struct Grid {
  uint32_t micro_batch_count = 1, outer = 1, inner = 1;

  bool operator==(const Grid&) const = default;
  uint32_t get_members_per_micro_batch() const { return outer * inner; }
  uint32_t size() const { return micro_batch_count * get_members_per_micro_batch(); }
};

inline constexpr uint32_t no_slot = UINT32_MAX;

struct MergedSlot {
  Symbol name{};
  Section section = Section::input;
  uint32_t first_member = 0;
};

// A call merged over the ranks that made it. `name` and `path` use global layer and expert indices.
struct MergedNode : Node {
  Symbol recorded_stem{};   // the stem as recorded by the first of `ranks`, before renumbering
  Symbol ranks{};           // a sorted list
  int32_t position = 0;     // pipeline position: chunk * pp + stage
  uint16_t call_count = 1;  // number of micro-batches that contain this call
  uint16_t last_micro_batch_index = 0;
};

struct SlotTable {
  Grid dense, experts;  // both grids have the same size()
  std::vector<MergedSlot> slots;
  std::vector<Member> members;

  Grid get_grid(const Node& node) const { return node.in_experts ? experts : dense; }
  std::span<const MergedSlot> get_slots(const Node& node) const {
    return {slots.data() + node.first_slot, node.slot_count};
  }
  std::span<const Member> get_members(const MergedSlot& slot) const {
    return {members.data() + slot.first_member, dense.size()};
  }
  uint32_t get_index(const MergedSlot& slot) const { return static_cast<uint32_t>(&slot - slots.data()); }
  // Returns the first floating-point tensor slot of `node` in `section`, or null.
  const MergedSlot* find_first_float_slot(const Node& node, Section section) const {
    for (const MergedSlot& slot : get_slots(node)) {
      if (slot.section == section && get_first_value(slot).is_float_tensor()) return &slot;
    }
    return nullptr;
  }
  bool has_section(const Node& node, Section section) const {
    return std::ranges::contains(get_slots(node), section, &MergedSlot::section);
  }
  // Returns the value of the first non-null member. Every slot has at least one.
  const Value& get_first_value(const MergedSlot& slot) const {
    const Member* member = &members[slot.first_member];
    while (member->value == nullptr) ++member;
    return *member->value;
  }
};

// Returns `weight` for the slots `parameters.weight`, `final_grad.weight` and `optimizer_state.weight.exp_avg`.
inline std::string_view get_weight_name(const MergedSlot& slot) {
  const std::string_view name = get_text(slot.name).substr(get_text(slot.name).find('.') + 1);
  return slot.section == Section::optimizer_state ? name.substr(0, name.rfind('.')) : name;
}

// Returns a key that is equal for a parameter's slot and the slots that are derived from it, in any segment.
inline uint64_t compute_weight_key(const Node& node, const MergedSlot& slot) {
  return combine_hashes(node.path, std::hash<std::string_view>()(get_weight_name(slot)));
}

// Non-owning view of merged calls: either a whole MergedGraph or a subgraph that is being merged.
struct Tree {
  std::span<const MergedNode> nodes;
  const SlotTable* table = nullptr;
};

// One run's calls in a work item: the forward pass through all pipeline stages, then the backward pass.
struct MergedGraph {
  std::vector<MergedNode> nodes;
  SlotTable table;
  std::vector<Message> messages;
  // Pairs of gradient slots of a tied weight. Each slot holds only its own module's contribution to the gradient.
  std::vector<std::pair<uint32_t, uint32_t>> tied_gradients;
  // True if the last stage ends in a module without recorded data, which may hold a tied weight.
  bool may_have_unrecorded_tied_weight = false;
  // True if a rank is missing or stopped during a pass, so that a missing call is not evidence of a fault.
  bool is_partial = false;
  bool has_modules = false, has_api_calls = false, has_recomputation = false;
  // Ranks that were left out because missing stages make their global layer indices unknown.
  std::vector<int> unnumbered_ranks;
  // (rank, index of its last node) for each rank whose recording ends in this graph.
  std::vector<std::pair<int32_t, int32_t>> last_nodes;

  Tree get_tree() const { return {nodes, &table}; }
};

}  // namespace rankdiff
