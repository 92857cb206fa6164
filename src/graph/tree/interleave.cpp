#include "rankdiff/graph/tree/pairing.hpp"

namespace rankdiff {

std::vector<Row> interleave_trees(const Tree& target, const Tree& golden, const Pairing& pairing) {
  const std::vector<int32_t>& golden_counterparts = pairing.counterparts[target_side];
  const std::vector<int32_t>& target_counterparts = pairing.counterparts[golden_side];
  const auto is_mutual = [&](int32_t target_index) {
    return golden_counterparts[target_index] != no_node &&
           target_counterparts[golden_counterparts[target_index]] == target_index;
  };
  std::vector<Row> rows;
  rows.reserve(target.nodes.size() + golden.nodes.size() / 8);
  std::vector<int32_t> target_rows(target.nodes.size()), golden_rows(golden.nodes.size(), no_node);

  // Appends a row under `parent` for each remaining golden node before `end` that has no mutual counterpart.
  int32_t next_golden = 0;
  const auto append_golden_rows = [&](int32_t end, int32_t parent) {
    const auto first_row = static_cast<int32_t>(rows.size());
    for (; next_golden < end; ++next_golden) {
      const int32_t target_index = target_counterparts[next_golden], parent_node = golden.nodes[next_golden].parent;
      if (target_index != no_node && golden_counterparts[target_index] == next_golden) continue;
      const bool is_parent_in_this_batch = parent_node != no_node && golden_rows[parent_node] >= first_row;
      // The component modules of a fusion have their slots in the row of the fused module.
      const bool shares_target_node =
          target_index != no_node &&
          (golden.nodes[next_golden].is_recomputed || golden.nodes[next_golden].is_repeat() ||
           (is_parent_in_this_batch && rows[golden_rows[parent_node]].target != no_node));
      golden_rows[next_golden] = static_cast<int32_t>(rows.size());
      rows.push_back({shares_target_node ? target_index : no_node, next_golden,
                      is_parent_in_this_batch ? golden_rows[parent_node] : parent});
    }
  };
  const auto enter_node = [&](int32_t target_index) {
    const int32_t parent_node = target.nodes[target_index].parent,
                  parent = parent_node == no_node ? no_node : target_rows[parent_node];
    if (is_mutual(target_index)) append_golden_rows(golden_counterparts[target_index], parent);
    target_rows[target_index] = static_cast<int32_t>(rows.size());
    rows.push_back({target_index, golden_counterparts[target_index], parent});
  };
  const auto leave_node = [&](int32_t target_index) {
    // Appends nothing for a module that was paired out of order, because next_golden is already past it.
    if (is_mutual(target_index))
      append_golden_rows(golden.nodes[golden_counterparts[target_index]].end, target_rows[target_index]);
  };
  walk_nodes(target.nodes, enter_node, leave_node);
  append_golden_rows(static_cast<int32_t>(golden.nodes.size()), no_node);
  set_subtree_ends(rows);
  return rows;
}

}  // namespace rankdiff
