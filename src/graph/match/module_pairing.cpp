// Pairs the modules that are unpaired after matching by name, from the strongest evidence to the weakest.
#include <algorithm>

#include "graph/match/matcher.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/graph/tree/align.hpp"

namespace rankdiff {
namespace {

// Padding, a tied weight's copy or an expert without tokens make paired modules differ in size by less than this ratio.
constexpr double max_size_ratio = 1.5;

std::string_view get_leaf_name(Symbol path) { return get_text(path).substr(get_text(path).rfind('.') + 1); }

}  // namespace

bool Matcher::is_unpaired_module(Side side, int32_t index) const {
  return is_unpaired(side, index) && !get_node(side, index).is_api() && !get_node(side, index).is_repeat();
}

const Matcher::ModuleTraits& Matcher::get_traits(Side side, int32_t index) const {
  std::vector<ModuleTraits>& all_traits = traits_[side];
  if (!all_traits.empty()) return all_traits[index];
  const SlotTable& table = *trees_[side].table;
  all_traits.resize(trees_[side].nodes.size());
  for (auto i = static_cast<int32_t>(all_traits.size()); i-- > 0;) {
    const MergedNode& module = get_node(side, i);
    if (!module.is_module() || module.in_backward) continue;
    ModuleTraits& module_traits = all_traits[i];
    module_traits.input = compute_similarity(table, module, table.find_first_float_slot(module, Section::input));
    module_traits.output = compute_similarity(table, module, table.find_first_float_slot(module, Section::output));
    for (const MergedSlot& slot : table.get_slots(module)) {
      if (table.get_first_value(slot).is_tensor() && slot.section != Section::buffer)
        module_traits.interface = combine_hashes(module_traits.interface, slot.name);
      if (slot.section != Section::parameter) continue;
      module_traits.weights += compute_similarity(table, module, &slot);
      if (!std::exchange(module_traits.has_direct_weights, true))
        module_traits.first_weight_shape = table.get_first_value(slot).list;
    }
    if (module.parent == no_node) continue;
    all_traits[module.parent].weights += module_traits.weights;
    all_traits[module.parent].has_submodules = true;
    if (module_traits.weights.max_elements > all_traits[module.parent].largest_child_weights.max_elements)
      all_traits[module.parent].largest_child_weights = module_traits.weights;
  }
  return all_traits[index];
}

void Matcher::infer_module_pairs(Siblings& lists) {
  const auto has_unpaired_module = [&](Side side) {
    return std::ranges::any_of(lists[side],
                               [&](int32_t i) { return is_unpaired(side, i) && !get_node(side, i).is_api(); });
  };
  const auto get_backward_key = [&](Side side, int32_t i) -> uint64_t {
    const Node& call = get_node(side, i);
    if (call.is_api() || !call.in_backward) return 0;
    if (side == golden_side) return combine_hashes(compute_category_key(call), call.path);
    const auto inferred = inferred_paths_.find(call.path);
    return inferred == inferred_paths_.end() ? 0 : combine_hashes(compute_category_key(call), inferred->second.first);
  };
  while (has_unpaired_module(target_side) || has_unpaired_module(golden_side)) {
    pair_indexed_modules(get_unpaired_forward_modules(lists));
    if (!flatten_outer_wrappers(lists) && !flatten_unfinished_modules(lists) && !flatten_extra_nesting(lists)) {
      for (const int32_t target : pair_by_key(lists, get_backward_key))
        bases_[target] = inferred_paths_.at(get_node(target_side, target).path).second;
      infer_forward_module_pairs(lists);
      bool changed = false;
      for (const Side side : {target_side, golden_side})
        changed |= flatten_modules(side, lists[side], [](int32_t) { return true; });
      if (!changed) return;
    }
    pair_by_name(lists);
  }
}

Matcher::Siblings Matcher::get_unpaired_forward_modules(const Siblings& lists) const {
  Siblings modules;
  for (const Side side : {target_side, golden_side}) {
    std::ranges::copy_if(lists[side], std::back_inserter(modules[side]), [&](int32_t i) {
      return is_unpaired_module(side, i) && get_node(side, i).is_module() && !get_node(side, i).in_backward;
    });
  }
  return modules[target_side].empty() || modules[golden_side].empty() ? Siblings{} : modules;
}

void Matcher::infer_forward_module_pairs(const Siblings& lists) {
  const Siblings modules = get_unpaired_forward_modules(lists);
  if (modules[target_side].empty()) return;
  // A norm that was folded into another layer leaves a module without weights at its path. That module must not be
  // paired with the other run's norm.
  const auto get_path_key = [&](Side side, int32_t i) {
    return combine_hashes(get_path(side, i), get_traits(side, i).weights.is_empty());
  };
  for (const int32_t target : pair_by_key(modules, get_path_key)) {
    const bool is_mapped = aliases_.paths.contains(get_node(target_side, target).path);
    pair_nodes(target, get_counterpart(target_side, target), is_mapped ? Basis::mapping : Basis::name);
  }
  pair_by_weights(modules);
  align_modules(lists);
}

// If both sides have equally many layers or experts, pairs them in order. Their weights need not agree, since a wrong
// weight may be the fault.
void Matcher::pair_indexed_modules(const Siblings& modules) {
  Siblings numbered;
  for (const Side side : {target_side, golden_side}) {
    std::ranges::copy_if(modules[side], std::back_inserter(numbered[side]), [&](int32_t i) {
      return is_unpaired(side, i) && is_numbered(get_node(side, i).path) &&
             (!get_traits(side, i).weights.is_empty() || get_traits(side, i).has_submodules);
    });
    if (std::ranges::any_of(numbered[side], [&](int32_t i) { return get_node(side, i).in_experts; }))
      std::ranges::stable_sort(numbered[side], {},
                               [&](int32_t i) { return parse_integer(get_leaf_name(get_node(side, i).path)); });
  }
  const auto are_compatible = [&](int32_t target, int32_t golden) {
    const bool lacks_values =
        get_node(target_side, target).slot_count == 0 || get_node(golden_side, golden).slot_count == 0;
    return lacks_values || compute_module_affinity(target, golden).first != no_affinity;
  };
  if (!std::ranges::equal(numbered[target_side], numbered[golden_side], are_compatible)) return;
  for (size_t i = 0; i < numbered[target_side].size(); ++i) {
    const int32_t target = numbered[target_side][i], golden = numbered[golden_side][i];
    const Basis basis = compute_module_affinity(target, golden).second;
    pair_nodes(target, golden, basis == Basis::none ? Basis::order : basis);
  }
}

// Pairs two modules, in any order, if each is the only one on its side with those weights.
void Matcher::pair_by_weights(const Siblings& modules) {
  constexpr size_t max_candidates = 1 << 14;
  if (modules[target_side].size() * modules[golden_side].size() > max_candidates) return;
  const auto find_unique_counterpart = [&](Side side, int32_t index, bool is_copy) {
    const Similarity& weights = get_traits(side, index).weights;
    int32_t found = no_node;
    for (const int32_t other : modules[get_other_side(side)]) {
      const Similarity& other_weights = get_traits(get_other_side(side), other).weights;
      if (!is_unpaired(get_other_side(side), other) || !weights.has_same_size(other_weights) ||
          !(is_copy ? weights.has_equal_extremes(other_weights) : weights.has_similar_values(other_weights)))
        continue;
      if (std::exchange(found, other) != no_node) return no_node;
    }
    return found;
  };
  for (const bool is_copy : {true, false}) {
    for (const int32_t target : modules[target_side]) {
      const bool may_pair = is_unpaired(target_side, target) && !get_traits(target_side, target).weights.is_empty();
      const int32_t golden = may_pair ? find_unique_counterpart(target_side, target, is_copy) : no_node;
      if (golden != no_node && find_unique_counterpart(golden_side, golden, is_copy) == target)
        pair_nodes(target, golden, Basis::weights);
    }
  }
}

void Matcher::align_modules(const Siblings& lists) {
  Siblings modules;
  std::array<std::vector<AlignmentItem>, 2> items;
  for (const Side side : {target_side, golden_side}) {
    for (const int32_t index : lists[side]) {
      if (!get_node(side, index).is_module() || get_node(side, index).in_backward || get_node(side, index).is_repeat())
        continue;
      const uint64_t key =
          is_unpaired(side, index) ? 0 : combine_hashes(side == target_side ? index : get_counterpart(side, index));
      modules[side].push_back(index);
      items[side].push_back({key, key});
    }
  }
  const auto get_item_affinity = [&](size_t i, size_t j) {
    return items[target_side][i].key != 0
               ? max_affinity
               : compute_module_affinity(modules[target_side][i], modules[golden_side][j]).first;
  };
  for (const auto& [i, j] : align_sequences(items[target_side], items[golden_side], get_item_affinity)) {
    const int32_t target = modules[target_side][i], golden = modules[golden_side][j];
    if (is_unpaired(target_side, target)) pair_nodes(target, golden, compute_module_affinity(target, golden).second);
  }
}

// Returns the affinity of two forward modules, and the main evidence for it.
std::pair<int, Basis> Matcher::compute_module_affinity(int32_t target, int32_t golden) const {
  const Node &first = get_node(target_side, target), &second = get_node(golden_side, golden);
  const ModuleTraits &a = get_traits(target_side, target), &b = get_traits(golden_side, golden);
  const bool same_input = a.input.has_similar_values(b.input) && !a.input.is_constant(),
             same_output = a.output.has_similar_values(b.output) && !a.output.is_constant();
  const bool same_name = get_leaf_name(get_path(target_side, target)) == get_leaf_name(second.path);
  const bool same_size = a.weights.has_same_size(b.weights), same_weights = a.weights.has_similar_values(b.weights);
  const bool same_interface = a.interface == b.interface && a.has_submodules == b.has_submodules;
  bool may_pair = same_input && same_output;
  if (!a.weights.is_empty() && !b.weights.is_empty()) {
    // A diverged replica is counted as an extra shard, so vectors are also compared by their recorded shape.
    const bool same_vector = a.first_weight_shape == b.first_weight_shape && get_list(a.first_weight_shape).size() == 1;
    const bool similar_size = std::max(a.weights.min_elements / b.weights.max_elements,
                                       b.weights.min_elements / a.weights.max_elements) < max_size_ratio;
    may_pair =
        same_size || same_name || (same_input && same_interface && same_vector) ||
        (similar_size &&
         (same_weights || same_output ||
          (same_input && a.output.has_same_size(b.output) &&
           (a.weights.has_same_size(b.largest_child_weights) || b.weights.has_same_size(a.largest_child_weights))) ||
          (a.has_submodules && b.has_submodules)));
    // An expert that received no tokens in one run must not be paired with a different expert.
    if ((first.in_experts || second.in_experts) && (is_numbered(first.path) || is_numbered(second.path)) && !same_name)
      may_pair = same_weights && same_size;
  } else if (a.weights.is_empty() && b.weights.is_empty()) {
    may_pair |= same_name || same_interface || (first.type == second.type && a.has_submodules == b.has_submodules);
  }
  if (!may_pair) return {no_affinity, Basis::none};
  constexpr int value_match_score = 2;
  return {value_match_score * (same_weights + same_input + same_output) + same_size + same_name + same_interface +
              (first.type == second.type),
          same_weights && !a.weights.is_constant() ? Basis::weights
          : same_input && same_output              ? Basis::values
                                                   : Basis::order};
}

// The root model has an empty path, and a wrapper has the path of the module that it wraps. Flattens one level on the
// side with more wrappers, so that an inner wrapper can still be paired with the other side's model.
bool Matcher::flatten_outer_wrappers(Siblings& lists) const {
  const auto get_wrapper_depth = [&](Side side, int32_t index) {
    const MergedNode& call = get_node(side, index);
    if (!is_unpaired(side, index) || !call.is_module()) return 0;
    const auto descendants = trees_[side].nodes.subspan(index + 1, call.end - index - 1);
    const auto same_path_count = std::ranges::count_if(
        descendants, [&](const Node& descendant) { return descendant.is_module() && descendant.path == call.path; });
    return static_cast<int>(same_path_count) +
           (same_path_count > 0 || (is_empty(call.path) && std::ranges::any_of(descendants, &Node::is_module)));
  };
  std::array<int, 2> depths{};
  for (const Side side : {target_side, golden_side}) {
    for (const int32_t index : lists[side]) depths[side] = std::max(depths[side], get_wrapper_depth(side, index));
  }
  if (depths[target_side] == depths[golden_side]) return false;
  const Side side = depths[target_side] > depths[golden_side] ? target_side : golden_side;
  return flatten_modules(side, lists[side], [&](int32_t index) { return get_wrapper_depth(side, index) > 0; });
}

// If a recording ends inside a module, it contains that module's first children but not the module itself. Flattens the
// module in the other run, so that its children can be paired.
bool Matcher::flatten_unfinished_modules(Siblings& lists) const {
  const Siblings modules = get_unpaired_forward_modules(lists);
  for (const Side side : {target_side, golden_side}) {
    FlatSet<Symbol> other_paths;
    for (const int32_t other_module : modules[get_other_side(side)])
      other_paths.insert(get_path(get_other_side(side), other_module));
    const auto has_child_in_other_run = [&](int32_t index) {
      if (other_paths.empty() || other_paths.contains(get_path(side, index))) return false;
      for (int32_t child = index + 1; child < get_node(side, index).end; child = get_node(side, child).end) {
        if (get_node(side, child).is_module() && other_paths.contains(get_path(side, child))) return true;
      }
      return false;
    };
    if (flatten_modules(side, lists[side], has_child_in_other_run)) return true;
  }
  return false;
}

// Flattens the modules that are a nesting level that the other run lacks. Each call acts on one side and one kind of
// evidence, strongest first, because the children that it exposes change the evidence for all other modules.
bool Matcher::flatten_extra_nesting(Siblings& lists) const {
  const Siblings modules = get_unpaired_forward_modules(lists);
  for (const NestingEvidence evidence : {NestingEvidence::oversized, NestingEvidence::child_has_counterpart}) {
    for (const Side side : {target_side, golden_side}) {
      const auto has_evidence = [&](int32_t index) {
        return find_nesting_evidence(side, index, modules[get_other_side(side)]) == evidence;
      };
      if (flatten_modules(side, lists[side], has_evidence)) return true;
    }
  }
  return false;
}

// A module is an extra nesting level if all its weights are in submodules, its size shows that `other_modules` are at
// the level of its children, and none of `other_modules` can be its own counterpart.
Matcher::NestingEvidence Matcher::find_nesting_evidence(Side side, int32_t index,
                                                        std::span<const int32_t> other_modules) const {
  const ModuleTraits& container = get_traits(side, index);
  if (container.has_direct_weights || container.weights.is_empty()) return NestingEvidence::none;
  const Side other = get_other_side(side);
  const auto has_same_name = [&](int32_t candidate) {
    return get_leaf_name(get_path(other, candidate)) == get_leaf_name(get_path(side, index));
  };
  double max_elements = 0;
  int weighted_module_count = 0;
  bool matches_largest_child = false;
  for (const int32_t candidate : other_modules) {
    const ModuleTraits& candidate_traits = get_traits(other, candidate);
    max_elements = std::max(max_elements, candidate_traits.weights.max_elements);
    weighted_module_count += !candidate_traits.weights.is_empty();
    matches_largest_child |=
        candidate_traits.has_submodules && container.largest_child_weights.has_same_size(candidate_traits.weights);
  }

  // A layer with an adapter is slightly larger than its counterpart, into which the adapter has been merged.
  const auto is_smaller_counterpart = [&](int32_t candidate) {
    const ModuleTraits& candidate_traits = get_traits(other, candidate);
    const bool has_similar_size =
        container.weights.min_elements < candidate_traits.weights.max_elements * max_size_ratio;
    const bool has_same_role =
        has_same_name(candidate) || (container.input.has_similar_values(candidate_traits.input) &&
                                     container.output.has_same_size(candidate_traits.output));
    return get_path(other, candidate) == get_path(side, index) || (has_similar_size && has_same_role);
  };
  const double size_limit = max_elements * (weighted_module_count > 1 ? 1 : max_size_ratio);
  if (weighted_module_count > 0 && container.weights.min_elements > size_limit &&
      std::ranges::none_of(other_modules, is_smaller_counterpart))
    return NestingEvidence::oversized;

  // A stack of one layer and a norm is below size_limit if the other run has that layer without the stack.
  const auto is_equal_counterpart = [&](int32_t candidate) {
    return has_same_name(candidate) || container.weights.has_same_size(get_traits(other, candidate).weights);
  };
  return matches_largest_child && std::ranges::none_of(other_modules, is_equal_counterpart)
             ? NestingEvidence::child_has_counterpart
             : NestingEvidence::none;
}

// Replaces each unpaired module in `list` that satisfies `is_selected` by its children, so that they can be paired.
// Returns true if `list` changed.
bool Matcher::flatten_modules(Side side, std::vector<int32_t>& list,
                              const std::function<bool(int32_t)>& is_selected) const {
  bool changed = false;
  std::vector<int32_t> flattened;
  for (const int32_t index : list) {
    if (is_unpaired_module(side, index) && get_node(side, index).end > index + 1 && is_selected(index)) {
      append_children(side, index, flattened);
      changed = true;
    } else {
      flattened.push_back(index);
    }
  }
  list = std::move(flattened);
  return changed;
}

}  // namespace rankdiff
