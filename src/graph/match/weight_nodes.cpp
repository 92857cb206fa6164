#include <algorithm>
#include <deque>

#include "graph/match/matcher.hpp"

namespace rankdiff {
namespace {

bool is_update_node(const Node& node) { return node.get_kind() == NodeKind::update; }

// By target path: the path of the module's counterpart, and the basis of their pair.
using PathPairs = FlatMap<Symbol, std::pair<Symbol, Basis>>;

PathPairs collect_path_pairs(const std::array<Tree, 2>& trees, const NodeLinks& links) {
  PathPairs pairs;
  for (int32_t target = 0; target < std::ssize(trees[target_side].nodes); ++target) {
    const MergedNode& node = trees[target_side].nodes[target];
    const int32_t golden = links.counterparts[target_side][target];
    if (!node.is_module() || node.in_backward || golden == no_node || links.counterparts[golden_side][golden] != target)
      continue;
    const Symbol golden_path = trees[golden_side].nodes[golden].path;
    pairs.try_emplace(node.path, golden_path, links.bases[target]);
  }
  return pairs;
}

}  // namespace

void pair_weight_nodes(const std::array<Tree, 2>& trees, NodeLinks& links) {
  const auto needs_pairing = [](const Node& node) { return is_update_node(node) || node.is_uncalled; };
  if (std::ranges::none_of(trees, [&](const Tree& tree) { return std::ranges::any_of(tree.nodes, needs_pairing); }))
    return;
  const PathPairs path_pairs = collect_path_pairs(trees, links);
  FlatMap<uint64_t, std::deque<int32_t>> golden_nodes;
  for (const Side side : {golden_side, target_side}) {
    for (int32_t index = 0; index < std::ssize(trees[side].nodes); ++index) {
      const MergedNode& node = trees[side].nodes[index];
      int32_t& counterpart = links.counterparts[side][index];
      // An update's name may be that of a module that is paired with another one.
      if (is_update_node(node)) counterpart = no_node;
      if (counterpart != no_node || !node.has_own_module() || node.is_module()) continue;
      const std::pair own_path(node.path, Basis::name);
      const auto [path, basis] = side == target_side ? get_or_default(path_pairs, node.path, own_path) : own_path;
      std::deque<int32_t>& candidates = golden_nodes[combine_hashes(path, node.get_kind(), node.segment)];
      if (side == golden_side) {
        candidates.push_back(index);
      } else if (!candidates.empty()) {
        counterpart = candidates.front();
        candidates.pop_front();
        links.counterparts[golden_side][counterpart] = index;
        links.bases[index] = basis;
      }
    }
  }
}

}  // namespace rankdiff
