#include "rankdiff/analysis/audit/stopped_ranks.hpp"

#include <algorithm>

namespace rankdiff {
namespace {

// Returns the row after the last call of `rank`, and after the enclosing modules that returned on that rank.
int32_t find_end_of_returned_calls(const Match& match, Side side, int rank, int32_t last_node) {
  const MergedGraph& graph = match.get_run(side).graph;
  int32_t end = match.row_by_node[side][last_node] + 1;
  for (int32_t ancestor = graph.nodes[last_node].parent; ancestor != no_node; ancestor = graph.nodes[ancestor].parent) {
    const auto is_on_rank = [&](const Member& member) { return member.value != nullptr && member.rank == rank; };
    const auto is_output_on_rank = [&](const MergedSlot& slot) {
      return slot.section == Section::output && std::ranges::any_of(graph.table.get_members(slot), is_on_rank);
    };
    if (!graph.nodes[ancestor].in_backward &&
        std::ranges::any_of(graph.table.get_slots(graph.nodes[ancestor]), is_output_on_rank))
      end = match.rows[match.row_by_node[side][ancestor]].end;
  }
  return end;
}

// True if, after the last call of `rank`, other ranks of its stage or the other run continue through enough modules or
// calls that it never reached.
bool has_rank_stopped_early(const Match& match, Side side, int rank, int32_t last_node) {
  const MergedNode& last = match.get_run(side).graph.nodes[last_node];
  constexpr int min_missing_modules = 3, min_missing_calls = 32;
  // Calls that only the other run has may belong to a pipeline stage that is missing from this run.
  const bool lacks_stages = match.input->get_layout(side).pp > 1 && match.get_run(side).graph.is_partial;
  const auto was_called_from = [&](Symbol stack) {
    const int32_t end = match.row_by_node[side][last_node] + 1;
    for (int32_t row = std::max(0, end - min_missing_calls); row < end; ++row) {
      const MergedNode* counterpart = match.rows[row].is_paired() ? match.get_node(row, get_other_side(side)) : nullptr;
      if (counterpart != nullptr && counterpart->stack == stack) return true;
    }
    return false;
  };
  // An optimizer with different parameter groups makes the same calls in another order, so only its calls after the
  // last paired one count.
  int32_t last_paired = no_node;
  for (const Row& row : match.rows)
    last_paired = std::max(last_paired, row.is_paired() ? row.get_node(get_other_side(side)) : no_node);
  int missing_modules = 0, missing_calls = 0;
  for (int32_t row = find_end_of_returned_calls(match, side, rank, last_node); row < std::ssize(match.rows); ++row) {
    const MergedNode *side_node = match.get_node(row, side),
                     *node = side_node != nullptr ? side_node : match.get_node(row);
    if (node == nullptr || node->is_uncalled || (side_node == nullptr && lacks_stages)) continue;
    // Two code bases have different modules in the backward pass, but both must record a gradient for each weight.
    if (side_node == nullptr && match.is_different_code_base && node->is_module() && node->name.backward) continue;
    if (side_node == nullptr && node->in_optimizer && match.rows[row].get_node(get_other_side(side)) < last_paired)
      continue;
    if (side_node != nullptr && std::ranges::binary_search(get_list(side_node->ranks), rank)) return false;
    if (side_node != nullptr && (side_node->position != last.position || side_node->in_experts)) continue;
    if (match.row_links[row].is_fused || node->is_recomputed || (side_node == nullptr && node->in_experts)) continue;
    if (node->get_kind() == NodeKind::gradient && side_node != nullptr) return true;
    missing_modules += node->is_module() && node->is_listed
                           ? 1 + (min_missing_modules - 1) *
                                     (std::ranges::count(match.get_links(row), Section::parameter, &Link::section) > 0)
                           : node->get_kind() == NodeKind::gradient;
    const bool is_comparable = match.get_run(side).micro_batch_keys[0].micro_batch != after_micro_batches &&
                               (side_node != nullptr || match.input->has_equal_layouts() || node->name.backward);
    // Stronger evidence: the same code continues with a backward pass, or with a loop that this rank was in.
    const bool is_same_work = match.input->has_golden() && match.input->has_equal_layouts() && node->is_api() &&
                              (node->name.backward || (!is_empty(node->stack) && was_called_from(node->stack)));
    missing_calls += is_same_work ? min_missing_calls / 2 : node->is_api() && is_comparable;
    if (missing_modules >= min_missing_modules || missing_calls >= min_missing_calls) return true;
  }
  return false;
}

}  // namespace

std::vector<int> find_stopped_ranks(const Match& match, Side side) {
  std::vector<int> ranks;
  for (const auto& [rank, node] : match.get_run(side).graph.last_nodes) {
    if (!match.get_run(side).properties.is_sketched && has_rank_stopped_early(match, side, rank, node))
      ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace rankdiff
