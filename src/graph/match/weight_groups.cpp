// Weights identify corresponding modules across code bases. A weight that is unpaired by name is searched for in the
// innermost enclosing pair of modules, and then in each outer pair.
#include <algorithm>
#include <cctype>

#include "graph/match/matcher.hpp"

namespace rankdiff {
namespace {

// Weights whose names differ only in an index, like those of experts, and that only this index distinguishes.
struct WeightFamily {
  std::vector<SlotOfNode> pieces;
  Similarity similarity;
  uint64_t name = 0;
  enum class Kind : uint8_t { matrix, scale, offset } kind = Kind::matrix;
  bool is_expert_weight = false;
};
using SimilarityPredicate = bool (Similarity::*)(const Similarity&) const;
using WeightFamilies = std::array<std::vector<WeightFamily>, 2>;

Symbol strip_digits(Symbol text) {
  std::string stripped(get_text(text));
  std::erase_if(stripped, [](unsigned char character) { return std::isdigit(character) != 0; });
  return intern(stripped);
}

// Moves the families of `inner` to `outer`, merging expert families of the same name. `outer` stays in call order.
void move_to_outer_scope(std::vector<WeightFamily>& inner, std::vector<WeightFamily>& outer) {
  for (WeightFamily& family : inner) {
    const auto same_name = std::ranges::find(outer, family.name, &WeightFamily::name);
    if (same_name == outer.end() || !family.is_expert_weight) {
      outer.push_back(std::move(family));
      continue;
    }
    same_name->similarity += family.similarity;
    same_name->pieces.insert(std::ranges::upper_bound(same_name->pieces, family.pieces[0].node, {}, &SlotOfNode::node),
                             family.pieces.begin(), family.pieces.end());
  }
  std::ranges::stable_sort(outer, {}, [](const WeightFamily& candidate) { return candidate.pieces[0].node; });
}

class WeightGrouper {
 public:
  WeightGrouper(const std::array<Tree, 2>& trees, const Pairing& pairing, const Rules& rules)
      : trees_(trees), pairing_(pairing), rules_(rules) {}

  std::vector<WeightGroup> find_groups() {
    for (const Side side : {target_side, golden_side}) {
      for (int32_t index = 0; index < std::ssize(trees_[side].nodes); ++index) collect_unpaired_weights(side, index);
    }
    // Visits the scopes from the innermost (highest node index) to the root (no_node).
    while (!scopes_.empty()) {
      auto scope = scopes_.extract(std::prev(scopes_.end()));
      match_families(scope.mapped());
      if (scope.key() == no_node) break;
      WeightFamilies& outer = scopes_[find_enclosing_pair(target_side, trees_[target_side].nodes[scope.key()].parent)];
      for (const Side side : {target_side, golden_side}) move_to_outer_scope(scope.mapped()[side], outer[side]);
    }
    return std::move(groups_);
  }

 private:
  // Returns the target node of the innermost pair that contains node `index`, or no_node.
  int32_t find_enclosing_pair(Side side, int32_t index) const {
    while (index != no_node && pairing_.counterparts[side][index] == no_node) index = trees_[side].nodes[index].parent;
    return index == no_node || side == target_side ? index : pairing_.counterparts[side][index];
  }

  bool has_same_name_slot(Side side, int32_t index, const MergedSlot& slot) const {
    const int32_t counterpart = pairing_.counterparts[side][index];
    if (counterpart == no_node) return false;
    const Tree &local_tree = trees_[side], &other = trees_[get_other_side(side)];
    const auto other_slots = other.table->get_slots(other.nodes[counterpart]);
    const auto same_name = std::ranges::find(other_slots, slot.name, &MergedSlot::name);
    const auto count_parameters = [](auto slots) {
      return std::ranges::count(slots, Section::parameter, &MergedSlot::section);
    };
    return same_name != other_slots.end() &&
           (count_parameters(other_slots) == count_parameters(local_tree.table->get_slots(local_tree.nodes[index])) ||
            compute_similarity(*local_tree.table, local_tree.nodes[index], &slot)
                .has_same_size(compute_similarity(*other.table, other.nodes[counterpart], &*same_name)));
  }

  // Checks the counterpart too, because only one run's names may identify a module as an expert.
  bool is_expert_module(Side side, int32_t index) const {
    const int32_t counterpart = pairing_.counterparts[side][index];
    return trees_[side].nodes[index].in_experts ||
           (counterpart != no_node && trees_[get_other_side(side)].nodes[counterpart].in_experts);
  }

  void collect_unpaired_weights(Side side, int32_t index) {
    const MergedNode& node = trees_[side].nodes[index];
    if (!node.is_module() || node.in_backward || node.is_repeat()) return;
    const SlotTable& table = *trees_[side].table;
    for (const MergedSlot& slot : table.get_slots(node)) {
      if (slot.section != Section::parameter || !table.get_first_value(slot).is_float_tensor() ||
          has_same_name_slot(side, index, slot))
        continue;
      std::vector<WeightFamily>& families = scopes_[find_enclosing_pair(side, index)][side];
      const uint64_t name = combine_hashes(strip_indices(node.path), strip_digits(slot.name));
      auto family = std::ranges::find(families, name, &WeightFamily::name);
      if (family == families.end()) {
        const WeightFamily::Kind kind = table.get_first_value(slot).get_shape().size() > 1 ? WeightFamily::Kind::matrix
                                        : rules_.additive_parameters.matches(get_text(slot.name))
                                            ? WeightFamily::Kind::offset
                                            : WeightFamily::Kind::scale;
        family =
            families.insert(family, {.name = name, .kind = kind, .is_expert_weight = is_expert_module(side, index)});
      }
      family->pieces.push_back({index, table.get_index(slot)});
      family->similarity += compute_similarity(table, node, &slot);
    }
  }

  void match_families(WeightFamilies& families) {
    for (const SimilarityPredicate predicate :
         {&Similarity::has_equal_extremes, &Similarity::has_similar_values, &Similarity::has_same_size}) {
      for (const Side side : {target_side, golden_side}) {
        for (WeightFamily& whole : families[side]) {
          if (!whole.pieces.empty()) find_pieces(side, whole, families[get_other_side(side)], predicate);
        }
      }
    }
    for (std::vector<WeightFamily>& side_families : families)
      std::erase_if(side_families, [](const WeightFamily& family) { return family.pieces.empty(); });
  }

  // Finds consecutive families in `others` that have the kind of `whole`, add up to its size, and satisfy `predicate`.
  void find_pieces(Side side, WeightFamily& whole, std::vector<WeightFamily>& others, SimilarityPredicate predicate) {
    constexpr size_t max_pieces = 8;
    const auto is_candidate = [&](const WeightFamily& candidate) {
      return !candidate.pieces.empty() && candidate.kind == whole.kind;
    };
    for (auto first = others.begin(); first != others.end(); ++first) {
      std::vector<WeightFamily*> parts;
      Similarity combined;
      for (auto next = first; next != others.end() && is_candidate(*first) && parts.size() < max_pieces &&
                              combined.max_elements < whole.similarity.min_elements;
           ++next) {
        if (!is_candidate(*next)) continue;
        parts.push_back(&*next);
        combined += next->similarity;
      }
      if (parts.empty() || !combined.has_same_size(whole.similarity) || !(combined.*predicate)(whole.similarity))
        continue;
      WeightGroup& group = groups_.emplace_back();
      group.pieces[side] = std::exchange(whole.pieces, {});
      for (WeightFamily* part : parts) group.pieces[get_other_side(side)].append_range(std::exchange(part->pieces, {}));
      return;
    }
  }

  const std::array<Tree, 2>& trees_;
  const Pairing& pairing_;
  const Rules& rules_;
  std::map<int32_t, WeightFamilies> scopes_;
  std::vector<WeightGroup> groups_;
};

}  // namespace

std::vector<WeightGroup> group_weights(const std::array<Tree, 2>& trees, const Pairing& pairing, const Rules& rules) {
  return WeightGrouper(trees, pairing, rules).find_groups();
}

}  // namespace rankdiff
