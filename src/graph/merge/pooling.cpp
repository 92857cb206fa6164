#include "rankdiff/graph/merge/pooling.hpp"

#include <algorithm>
#include <bit>

namespace rankdiff {
namespace {

// Costs of a Hypothesis per axis, relative to distinct shards, which cost 0.
constexpr int cost_of_expected_sum = -1, cost_of_identical_shards = 1, cost_of_unequal_replicas = 2,
              cost_of_unexpected_sum = 3;

uint8_t get_axis_mask(const std::array<CombineMode, 3>& axes, CombineMode mode) {
  return static_cast<uint8_t>((axes[0] == mode) | (axes[1] == mode) << 1 | (axes[2] == mode) << 2);
}

}  // namespace

Operand Operand::select_micro_batch(uint32_t index) const {
  const Operand selected = {
      members + size_t{index} * grid.get_members_per_micro_batch(), {1, grid.outer, grid.inner}, piece_count};
  return std::ranges::any_of(selected.get_members(), [](const Member& member) { return member.value != nullptr; })
             ? selected
             : Operand{};
}

std::vector<int> Operand::get_ranks() const {
  std::vector<int> rank_list;
  for (const Member& member : get_members()) {
    if (member.value != nullptr) rank_list.push_back(member.rank);
  }
  std::ranges::sort(rank_list);
  rank_list.erase(std::unique(rank_list.begin(), rank_list.end()), rank_list.end());
  return rank_list;
}

Symbol intern_rank_list(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return intern_list(std::vector<int64_t>(ranks.begin(), std::unique(ranks.begin(), ranks.end())));
}

Members::Members(const Operand& source)
    : operand_(source),
      sizes_{source.grid.micro_batch_count, source.grid.outer / source.piece_count, source.grid.inner},
      strides_{source.grid.get_members_per_micro_batch(), source.grid.inner, 1},
      flags_(source.grid.size()) {
  // Replicas have nearby indices. Limiting the search avoids quadratic time for a slot with many distinct members.
  constexpr uint32_t max_replica_distance = 64;
  uint32_t cell = 0;
  const auto set_flags = [&](const Value& value, Axis axis, uint32_t index) {
    bool has_earlier = false, has_duplicate = false;
    for (uint32_t distance = 1;
         distance <= index && !has_duplicate && (!has_earlier || distance <= max_replica_distance); ++distance) {
      const Value* earlier = source.members[cell - distance * strides_[axis]].value;
      has_earlier = has_earlier || earlier != nullptr;
      has_duplicate = earlier != nullptr && are_identical(*earlier, value);
    }
    flags_[cell] |= has_earlier << (has_earlier_bit + axis) | has_duplicate << (is_duplicate_bit + axis);
    varying_axes_ |= (has_earlier && !has_duplicate) << axis;
    duplicate_axes_ |= has_duplicate << axis;
  };
  for (uint32_t micro_batch_index = 0; micro_batch_index < sizes_[micro_batch_axis]; ++micro_batch_index) {
    for (uint32_t outer = 0; outer < source.grid.outer; ++outer) {
      for (uint32_t inner = 0; inner < sizes_[inner_axis]; ++inner, ++cell) {
        const Value* value = source.members[cell].value;
        is_complete_ = is_complete_ && value != nullptr;
        if (value == nullptr) continue;
        if (micro_batch_index > 0) set_flags(*value, micro_batch_axis, micro_batch_index);
        if (outer > 0) set_flags(*value, outer_axis, outer % sizes_[outer_axis]);
        if (inner > 0) set_flags(*value, inner_axis, inner);
      }
    }
  }
}

bool Members::includes_member(uint32_t cell, const std::array<CombineMode, 3>& axes, int replica) const {
  if (operand_.members[cell].value == nullptr) return false;
  uint8_t replicated_axes = get_axis_mask(axes, CombineMode::replicas);
  if (replica >= 0 && replicated_axes != 0) {
    const auto axis = static_cast<Axis>(std::bit_width(replicated_axes) - 1);
    if (get_index_along(cell, axis) != static_cast<uint32_t>(replica)) return false;
    replicated_axes ^= 1 << axis;
  }
  return (flags_[cell] & (replicated_axes << has_earlier_bit | get_axis_mask(axes, CombineMode::distinct_shards)
                                                                   << is_duplicate_bit)) == 0;
}

Hypotheses Members::enumerate_hypotheses(Role role) const {
  Hypotheses candidates(1);
  const bool is_float = operand_.get_value().is_float_tensor();
  for (const Axis axis : all_axes) {
    const bool has_duplicate = (duplicate_axes_ >> axis & 1) != 0;
    if (!varies(axis) && !has_duplicate) continue;
    const bool expects_sum = is_float && (axis == inner_axis ? role.sums_over_tp && varies(axis) : role.sums_over_data);
    const size_t previous_count = candidates.size();
    const auto add_hypotheses = [&](CombineMode mode, int cost) {
      for (size_t i = 0; i < previous_count; ++i) {
        Hypothesis next = candidates[i];
        next.axes[axis] = mode;
        next.cost += cost;
        candidates.push_back(next);
      }
    };
    if (has_duplicate) add_hypotheses(CombineMode::all_shards, cost_of_identical_shards);
    if (varies(axis) && !expects_sum) add_hypotheses(CombineMode::replicas, cost_of_unequal_replicas);
    if (is_float && (varies(axis) || expects_sum))
      add_hypotheses(CombineMode::sum, expects_sum ? cost_of_expected_sum : cost_of_unexpected_sum);
  }
  for (Hypothesis& hypothesis : candidates) {
    const uint8_t summed_flags = get_axis_mask(hypothesis.axes, CombineMode::sum) << has_earlier_bit;
    for (uint32_t cell = 0; cell < flags_.size(); ++cell) {
      if (includes_member(cell, hypothesis.axes) && (flags_[cell] & summed_flags) == 0) {
        hypothesis.element_count += static_cast<double>(operand_.members[cell].value->get_element_count());
      }
    }
  }
  for (auto next = candidates.begin() + 1; next < candidates.end();
       ++next) {  // insertion sort: stable, and no allocation
    std::rotate(std::ranges::upper_bound(candidates.begin(), next, next->cost, {}, &Hypothesis::cost), next, next + 1);
  }
  return candidates;
}

Placement Members::get_placement_along(Axis axis, CombineMode mode) const {
  if (!varies(axis) && (duplicate_axes_ >> axis & 1) == 0) return Placement::single;
  if (mode == CombineMode::sum) return Placement::partial;
  return mode == CombineMode::all_shards || (mode == CombineMode::distinct_shards && varies(axis))
             ? Placement::sharded
             : Placement::replicated;
}

Placement Members::get_placement(const std::array<CombineMode, 3>& axes) const {
  const std::array axis_placements = {get_placement_along(micro_batch_axis, axes[micro_batch_axis]),
                                      get_placement_along(outer_axis, axes[outer_axis]),
                                      get_placement_along(inner_axis, axes[inner_axis])};
  for (const Placement candidate : {Placement::partial, Placement::sharded, Placement::replicated}) {
    if (std::ranges::contains(axis_placements, candidate)) return candidate;
  }
  return operand_.piece_count > 1 ? Placement::sharded : Placement::single;
}

}  // namespace rankdiff
