#include "graph/match/matcher.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "rankdiff/graph/flow/flow.hpp"
#include "rankdiff/trace/stack.hpp"

namespace rankdiff {

Matcher::Matcher(const Tree& target, const Tree& golden, const Rules& rules)
    : TreePairer(target, golden), aliases_(apply_mapping(target, golden, rules)), bases_(target.nodes.size()) {}

NodeLinks Matcher::match_nodes(bool is_other_framework) {
  for (const auto& [target, golden] : aliases_.calls) pair_nodes(target, golden, Basis::mapping);
  // The two losses are paired even if different APIs compute them, because the backward passes start from them.
  const int32_t target_loss = find_loss(trees_[target_side]).node, golden_loss = find_loss(trees_[golden_side]).node;
  const bool have_losses = target_loss != no_node && golden_loss != no_node;
  if (have_losses && get_node(target_side, target_loss).parent == no_node &&
      get_node(golden_side, golden_loss).parent == no_node)
    pair_nodes(target_loss, golden_loss, Basis::flow);
  pairing_ = pair_trees();
  if (have_losses && is_unpaired(target_side, target_loss) && is_unpaired(golden_side, golden_loss))
    pair_nodes(target_loss, golden_loss, Basis::flow);
  if (is_other_framework) {
    Siblings all_nodes;
    for (const Side side : {target_side, golden_side}) {
      all_nodes[side].resize(trees_[side].nodes.size());
      std::ranges::iota(all_nodes[side], 0);
    }
    pair_calls_by_value(all_nodes);
  }
  for (int32_t target = 0; target < std::ssize(bases_); ++target) {
    if (is_unpaired(target_side, target) || bases_[target] != Basis::none) continue;
    const Node& call = get_node(target_side, target);
    bases_[target] = !call.is_api() && aliases_.paths.contains(call.path) ? Basis::mapping : Basis::name;
  }
  return {std::move(pairing_), std::move(bases_), {}, {}, std::move(aliases_.used_entries)};
}

void Matcher::pair_nodes(int32_t target, int32_t golden, Basis basis) {
  TreePairer::pair_nodes(target, golden);
  bases_[target] = basis;
  const Node& call = get_node(target_side, target);
  if (call.is_module() && !call.in_backward) inferred_paths_[call.path] = {get_node(golden_side, golden).path, basis};
}

Symbol Matcher::get_path(Side side, int32_t index) const {
  const Symbol path = get_node(side, index).path;
  return side == target_side && !aliases_.paths.empty() ? get_or_default(aliases_.paths, path, path) : path;
}

void Matcher::pair_remaining_siblings(Siblings& lists) {
  while (expose_children_of_called_modules(lists)) pair_by_name(lists);
  infer_module_pairs(lists);
  if (!lists[target_side].empty() && get_node(target_side, lists[target_side][0]).in_optimizer) {
    pair_optimizer_calls(lists);
    // The optimizer calls were paired in any order, so they cannot be anchors for aligning the remaining calls.
    Siblings remaining = lists;
    for (const Side side : {target_side, golden_side})
      std::erase_if(remaining[side], [&](int32_t i) { return !is_unpaired(side, i); });
    return align_calls(remaining);
  }
  align_calls(lists);
  pair_calls_by_value(lists);
}

// The children of a module that only one run calls are siblings of its node in the other run. Replaces such a module by
// its children, and returns true if `lists` changed.
bool Matcher::expose_children_of_called_modules(Siblings& lists) const {
  bool has_changed = false;
  for (const Side side : {target_side, golden_side}) {
    const auto has_uncalled_counterpart = [&](int32_t index) {
      const int32_t counterpart = pairing_.counterparts[side][index];
      return counterpart != no_node && get_node(side, index).end > index + 1 && !get_node(side, index).in_backward &&
             get_node(get_other_side(side), counterpart).is_uncalled;
    };
    if (std::ranges::none_of(lists[side], has_uncalled_counterpart)) continue;
    for (const int32_t index : std::exchange(lists[side], {})) {
      if (has_uncalled_counterpart(index)) {
        append_children(side, index, lists[side]);
      } else {
        lists[side].push_back(index);
      }
    }
    has_changed = true;
  }
  return has_changed;
}

// Equal structure is not sufficient, because each side may be missing a different call.
bool Matcher::may_be_same_call(int32_t target, int32_t golden) const {
  const Node &a = get_node(target_side, target), &b = get_node(golden_side, golden);
  // An optimizer makes the same calls for each weight, so their offsets do not identify the weight.
  constexpr int min_affinity = 2;
  return !a.in_optimizer && (have_same_call_site(a.stack, b.stack) || compute_affinity(target, golden) >= min_affinity);
}

// Hashes the output's Max - Min, truncated to 14 mantissa bits, which is enough to recognise the call in another
// layout. Returns 0 if the range is unknown or zero.
uint64_t Matcher::compute_anchor(Side side, int32_t index) const {
  const double value_range = compute_value_range(side, index, Section::output);
  if (!(value_range > 0)) return 0;
  constexpr int dropped_bits = 52 - 14;
  return combine_hashes(compute_exact_key(side, index), std::bit_cast<uint64_t>(value_range) >> dropped_bits);
}

NodeLinks link_nodes(const Tree& target, const Tree& golden, const Rules& rules, bool is_other_framework) {
  NodeLinks links = Matcher(target, golden, rules).match_nodes(is_other_framework);
  if (target.nodes.empty() || golden.nodes.empty()) return links;
  links.weights = group_weights({target, golden}, links, rules);
  add_fusions({target, golden}, links);
  pair_repeats({target, golden}, links);
  pair_weight_nodes({target, golden}, links);
  return links;
}

}  // namespace rankdiff
