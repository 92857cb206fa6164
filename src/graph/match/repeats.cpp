#include <algorithm>

#include "graph/match/matcher.hpp"

namespace rankdiff {
namespace {

// Copies the subtree at `root` as a separate tree, with in_backward and repeats_call cleared.
std::vector<MergedNode> copy_subtree(std::span<const MergedNode> nodes, int32_t root) {
  std::vector<MergedNode> copy(nodes.begin() + root, nodes.begin() + nodes[root].end);
  for (MergedNode& node : copy) {
    node.parent = node.parent < root ? no_node : node.parent - root;
    node.end -= root;
    node.in_backward = false;
    node.repeated_call_counter = -1;
  }
  return copy;
}

void pair_repeats_on_side(Side side, const Tree& tree, NodeLinks& links) {
  if (std::ranges::none_of(tree.nodes, &Node::is_repeat)) return;
  std::vector<int32_t>& counterparts = links.counterparts[side];
  FlatSet<int32_t> fused;
  for (const Fusion& fusion : links.fusions) {
    if (fusion.fused_side == side) {
      fused.insert(fusion.fused_module);
    } else {
      fused.insert(fusion.components.begin(), fusion.components.end());
    }
  }
  const auto compute_call_key = [](const Node& call, int32_t call_number) {
    return combine_hashes(call.path, call.type, call.name.backward, call_number);
  };
  FlatMap<uint64_t, int32_t> originals;
  for (int32_t i = 0; i < std::ssize(tree.nodes); ++i) {
    const MergedNode& node = tree.nodes[i];
    if (node.is_module() && !node.is_repeat()) originals.try_emplace(compute_call_key(node, node.name.counter), i);
    if (!node.is_repeat() || counterparts[i] != no_node) continue;
    const int32_t original = get_or_default(originals, compute_call_key(node, node.repeated_call_counter), no_node);
    if (original == no_node) continue;
    // Pairs the repeat with its original by name, then copies the original's counterparts to the repeat.
    const std::vector<MergedNode> repeat_nodes = copy_subtree(tree.nodes, i),
                                  original_nodes = copy_subtree(tree.nodes, original);
    const Pairing repeat_pairing = pair_ranks({repeat_nodes, tree.table}, {original_nodes, tree.table});
    for (int32_t k = 0; k < std::ssize(repeat_nodes); ++k) {
      if (repeat_pairing.counterparts[target_side][k] == no_node) continue;
      const int32_t original_index = original + repeat_pairing.counterparts[target_side][k],
                    original_counterpart = counterparts[original_index];
      if (original_counterpart == no_node || fused.contains(original_index) ||
          links.counterparts[get_other_side(side)][original_counterpart] != original_index)
        continue;
      counterparts[i + k] = original_counterpart;
      if (side == target_side) links.bases[i + k] = links.bases[original_index];
    }
  }
}

}  // namespace

void pair_repeats(const std::array<Tree, 2>& trees, NodeLinks& links) {
  for (const Side side : {target_side, golden_side}) pair_repeats_on_side(side, trees[side], links);
}

}  // namespace rankdiff
