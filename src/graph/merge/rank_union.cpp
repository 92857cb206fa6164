#include <algorithm>

#include "graph/merge/subgraph.hpp"
#include "rankdiff/graph/tree/pairing.hpp"

namespace rankdiff {
namespace {

// Adds the members of `other` to the slots of `node`, and appends the slots that only `other` has.
void merge_node_slots(MergedNode& node, SlotTable& table, std::span<const MergedSlot> other,
                      const SlotTable& local_table, std::span<const uint32_t> cells) {
  FlatMap<Symbol, uint32_t> by_name;
  bool is_relocated = false;
  for (uint32_t i = 0; i < other.size(); ++i) {
    uint32_t slot_offset = i;
    if (i >= node.slot_count || table.slots[node.first_slot + i].name != other[i].name) {
      if (!std::exchange(is_relocated, true)) {  // move the slots to the end of the table, where they can grow
        const uint32_t old_first = std::exchange(node.first_slot, table.slots.size());
        for (uint32_t j = 0; j < node.slot_count; ++j) {
          table.slots.push_back(MergedSlot(table.slots[old_first + j]));
          by_name[table.slots.back().name] = j;
        }
      }
      slot_offset = by_name.try_emplace(other[i].name, node.slot_count).first->second;
    }
    if (slot_offset == node.slot_count) {
      table.slots.push_back({other[i].name, other[i].section, static_cast<uint32_t>(table.members.size())});
      table.members.resize(table.members.size() + table.dense.size());
      ++node.slot_count;
    }
    Member* members = &table.members[table.slots[node.first_slot + slot_offset].first_member];
    for (size_t r = 0; r < cells.size(); ++r) members[cells[r]] = local_table.get_members(other[i])[r];
  }
}

}  // namespace

Symbol merge_rank_lists(Symbol first, Symbol second) {
  std::vector<int64_t> ranks;
  std::ranges::set_union(get_list(first), get_list(second), std::back_inserter(ranks));
  return intern_list(ranks);
}

Subgraph merge_subgraphs(const Subgraph& first, SlotTable& table, const Subgraph& second, const SlotTable& local_table,
                         std::span<const uint32_t> cells) {
  const Tree a = {first.nodes, &table}, b = {second.nodes, &local_table};
  const std::vector<Row> rows = interleave_trees(a, b, pair_ranks(a, b));
  Subgraph merged{.is_complete = first.is_complete || second.is_complete};
  merged.nodes.reserve(rows.size());
  std::vector<int32_t> first_indices(first.nodes.size()), second_indices(second.nodes.size());
  FlatMap<uint64_t, Symbol> rank_list_cache;
  for (const Row& row : rows) {
    const auto merged_index = static_cast<int32_t>(merged.nodes.size());
    MergedNode node = row.target != no_node ? first.nodes[row.target] : second.nodes[row.golden];
    node.parent = row.parent;
    if (row.target != no_node) first_indices[row.target] = merged_index;
    if (row.golden != no_node) {
      second_indices[row.golden] = merged_index;
      if (row.target == no_node) node.first_slot = node.slot_count = 0;
      merge_node_slots(node, table, local_table.get_slots(second.nodes[row.golden]), local_table, cells);
    }
    if (row.target != no_node && row.golden != no_node) {
      const MergedNode& other = second.nodes[row.golden];
      node.ranks = get_or_compute(rank_list_cache, combine_hashes(node.ranks, other.ranks),
                                  [&] { return merge_rank_lists(node.ranks, other.ranks); });
      node.is_listed |= other.is_listed;
      node.has_non_smooth_operator |= other.has_non_smooth_operator;
      node.has_selecting_operator |= other.has_selecting_operator;
      // Subgraphs are merged in micro-batch order, so a different index means one more micro-batch.
      node.call_count += other.last_micro_batch_index != node.last_micro_batch_index;
      node.last_micro_batch_index = other.last_micro_batch_index;
    }
    merged.nodes.push_back(node);
  }
  set_subtree_ends(merged.nodes);
  merged.copy_references(first, first_indices);
  merged.copy_references(second, second_indices);
  return merged;
}

}  // namespace rankdiff
