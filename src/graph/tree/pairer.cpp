#include "rankdiff/graph/tree/pairer.hpp"

#include <algorithm>

#include "rankdiff/graph/tree/align.hpp"
#include "rankdiff/trace/stack.hpp"

namespace rankdiff {
namespace {

const Value* find_first_output_tensor(const Tree& tree, const Node& node) {
  for (const MergedSlot& slot : tree.table->get_slots(node)) {
    if (slot.section == Section::output && tree.table->get_first_value(slot).is_tensor())
      return &tree.table->get_first_value(slot);
  }
  return nullptr;
}

// Keeps a module that one rank never called apart from another rank's call of it, which has to keep its position.
class RankPairer : public TreePairer {
 public:
  using TreePairer::TreePairer;

 private:
  Symbol get_path(Side side, int32_t index) const override {
    const Node& node = get_node(side, index);
    return node.is_uncalled && !node.in_backward ? node.name.stem : node.path;
  }
};

}  // namespace

TreePairer::TreePairer(const Tree& target, const Tree& golden) : trees_{target, golden} {
  pairing_.counterparts[target_side].assign(target.nodes.size(), no_node);
  pairing_.counterparts[golden_side].assign(golden.nodes.size(), no_node);
}

Pairing TreePairer::pair_trees() {
  for (const bool backward : {false, true}) {
    Siblings roots;
    for (const Side side : {target_side, golden_side}) {
      append_children(side, no_node, roots[side]);
      std::erase_if(roots[side], [&](int32_t root) { return get_node(side, root).in_backward != backward; });
    }
    pair_siblings(std::move(roots));
  }
  return std::move(pairing_);
}

void TreePairer::append_children(Side side, int32_t parent, std::vector<int32_t>& list) const {
  const auto end = parent == no_node ? static_cast<int32_t>(trees_[side].nodes.size()) : get_node(side, parent).end;
  for (int32_t child = parent + 1; child < end; child = get_node(side, child).end) list.push_back(child);
}

void TreePairer::pair_siblings(Siblings lists) {
  if (lists[target_side].empty() || lists[golden_side].empty()) return;
  pair_by_name(lists);
  pair_remaining_siblings(lists);
  for (const int32_t target : lists[target_side]) {
    const int32_t golden = get_counterpart(target_side, target);
    if (golden == no_node || pair_identical_subtrees(target, golden)) continue;
    Siblings children;
    append_children(target_side, target, children[target_side]);
    append_children(golden_side, golden, children[golden_side]);
    pair_siblings(std::move(children));
  }
}

// Fast path: most paired subtrees are identical call for call. Returns false, and pairs nothing, if they are not.
bool TreePairer::pair_identical_subtrees(int32_t target, int32_t golden) {
  const int32_t size = get_node(target_side, target).end - target;
  if (get_node(golden_side, golden).end - golden != size) return false;
  for (int32_t i = 1; i < size; ++i) {
    const Node &a = get_node(target_side, target + i), &b = get_node(golden_side, golden + i);
    if (a.parent - target != b.parent - golden ||
        compute_exact_key(target_side, target + i) != compute_exact_key(golden_side, golden + i) ||
        (a.is_api() && !may_be_same_call(target + i, golden + i)))
      return false;
  }
  for (int32_t i = 1; i < size; ++i) pair_nodes(target + i, golden + i);
  return true;
}

void TreePairer::pair_by_name(const Siblings& lists) {
  pair_by_key(lists, [&](Side side, int32_t i) { return get_node(side, i).is_api() ? 0 : compute_exact_key(side, i); });
}

std::vector<int32_t> TreePairer::pair_by_key(const Siblings& lists, const KeyFunction& get_key) {
  std::vector<int32_t> paired;
  std::vector<std::pair<uint64_t, int32_t>> golden_keys;
  for (const int32_t golden : lists[golden_side]) {
    const uint64_t key = is_unpaired(golden_side, golden) ? get_key(golden_side, golden) : 0;
    if (key != 0) golden_keys.emplace_back(key, golden);
  }
  if (golden_keys.empty()) return paired;
  std::ranges::sort(golden_keys);
  paired.reserve(golden_keys.size());
  std::vector<uint32_t> use_counts(golden_keys.size());  // use count of each key, at its first index in `goldens`
  for (const int32_t target : lists[target_side]) {
    const uint64_t key = is_unpaired(target_side, target) ? get_key(target_side, target) : 0;
    const size_t first = std::ranges::lower_bound(golden_keys, std::pair(key, 0)) - golden_keys.begin();
    if (key == 0 || first == golden_keys.size()) continue;
    const size_t next = first + use_counts[first];
    if (next == golden_keys.size() || golden_keys[next].first != key) continue;
    ++use_counts[first];
    pair_nodes(target, golden_keys[next].second);
    paired.push_back(target);
  }
  return paired;
}

double TreePairer::compute_value_range(Side side, int32_t index, Section section) const {
  const SlotTable& table = *trees_[side].table;
  for (const MergedSlot& slot : table.get_slots(get_node(side, index))) {
    if (slot.section != section || !table.get_first_value(slot).is_tensor()) continue;
    StatisticsPool pool;
    for (const Member& member : table.get_members(slot)) {
      if (member.value != nullptr) pool.add(*member.value);
    }
    return (pool.get_known_fields() & known_extremes) != 0 ? pool.get_stats().max - pool.get_stats().min : NAN;
  }
  return NAN;
}

int TreePairer::compute_affinity(int32_t target, int32_t golden) const {
  constexpr double range_tolerance = 1e-4;
  constexpr int call_site_score = 4;
  const Node &a = get_node(target_side, target), &b = get_node(golden_side, golden);
  int score = 0;
  for (const Section section : {Section::input, Section::output}) {
    const double first = compute_value_range(target_side, target, section),
                 second = compute_value_range(golden_side, golden, section);
    if (std::abs(first - second) <= range_tolerance * first || (std::isnan(first) && std::isnan(second))) ++score;
  }
  const Value *first = find_first_output_tensor(trees_[target_side], a),
              *second = find_first_output_tensor(trees_[golden_side], b);
  return (have_same_call_site(a.stack, b.stack) ? call_site_score : 0) + score +
         (score == 2 || (first != nullptr && second != nullptr && first->list == second->list));
}

void TreePairer::align_calls(const Siblings& lists) {
  std::array<std::vector<AlignmentItem>, 2> items;
  // In a short list only the paired modules are anchors. They suffice, and unlike value-based anchors they cannot
  // mispair two calls that share a value.
  constexpr size_t long_list_threshold = 64;
  const bool uses_values = lists[target_side].size() > long_list_threshold;
  for (const Side side : {target_side, golden_side}) {
    bool has_api_calls = false;
    items[side].reserve(lists[side].size());
    for (const int32_t index : lists[side]) {
      if (!is_unpaired(side, index)) {
        const uint64_t key = combine_hashes(side == target_side ? index : get_counterpart(side, index));
        items[side].push_back({key, key});
      } else if (get_node(side, index).is_api()) {
        items[side].push_back({compute_exact_key(side, index), uses_values ? compute_anchor(side, index) : 0});
        has_api_calls = true;
      } else {
        items[side].push_back({combine_hashes(side, index, 0)});
      }
    }
    if (!has_api_calls) return;
  }
  const auto get_item_affinity = [&](size_t i, size_t j) {
    return is_unpaired(target_side, lists[target_side][i])
               ? compute_affinity(lists[target_side][i], lists[golden_side][j])
               : max_affinity;
  };
  for (const auto& [i, j] : align_sequences(items[target_side], items[golden_side], get_item_affinity))
    pair_nodes(lists[target_side][i], lists[golden_side][j]);
}

Pairing pair_ranks(const Tree& first, const Tree& second) { return RankPairer(first, second).pair_trees(); }

}  // namespace rankdiff
