#pragma once

#include <array>
#include <vector>

#include "rankdiff/core/status.hpp"
#include "rankdiff/graph/tree/merged_graph.hpp"

namespace rankdiff {

struct Pairing {
  // By side and node: the index of the paired node on the other side, or no_node. A repeated call may have the same
  // counterpart as its original call.
  std::array<std::vector<int32_t>, 2> counterparts;
};

// Pairs the calls of two groups of ranks of one run, by module names and by the order of API calls.
Pairing pair_ranks(const Tree& first, const Tree& second);

// A target node, a golden node, or a pair of both.
struct Row {
  int32_t target = no_node, golden = no_node;
  int32_t parent = no_node, end = 0;

  int32_t get_node(Side side) const { return side == target_side ? target : golden; }
  bool is_paired() const { return target != no_node && golden != no_node; }
};

// Returns the target tree in preorder, with the unpaired golden nodes inserted at their positions. Every node of both
// trees has a row.
std::vector<Row> interleave_trees(const Tree& target, const Tree& golden, const Pairing& pairing);

}  // namespace rankdiff
