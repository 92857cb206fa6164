#include <algorithm>
#include <set>

#include "graph/match/matcher.hpp"

namespace rankdiff {
namespace {

uint64_t compute_input_fingerprint(const Tree& tree, int32_t index) {
  const MergedSlot* input = tree.table->find_first_float_slot(tree.nodes[index], Section::input);
  return input == nullptr ? 0 : compute_fingerprint(tree.table->get_first_value(*input));
}

Fusion::Form infer_fusion_form(const Tree& tree, const std::vector<int32_t>& components) {
  const auto has_same_input = [&](int32_t i) {
    return compute_input_fingerprint(tree, i) == compute_input_fingerprint(tree, components[0]);
  };
  if (components.size() == 1) return Fusion::Form::series;
  if (std::ranges::all_of(components, has_same_input)) return Fusion::Form::parallel;
  const auto get_leaf_name = [&](int32_t i) {
    const std::string_view path = get_text(tree.nodes[i].path);
    return is_numbered(tree.nodes[i].path) ? "" : path.substr(path.rfind('.') + 1);
  };
  const auto has_same_class_and_name = [&](int32_t i) {
    return tree.nodes[i].type == tree.nodes[components[0]].type && get_leaf_name(i) == get_leaf_name(components[0]);
  };
  return std::ranges::all_of(components, has_same_class_and_name) ? Fusion::Form::partitioned : Fusion::Form::series;
}

class FusionFinder {
 public:
  FusionFinder(const std::array<Tree, 2>& trees, NodeLinks& links) : trees_(trees), links_(links) {}

  void find_fusions() {
    // By side and module: the modules that hold its weights in the other run.
    std::array<std::map<int32_t, std::set<int32_t>>, 2> holders;
    for (const Side side : {target_side, golden_side}) {
      for (const WeightGroup& group : links_.weights) {
        for (const SlotOfNode& local_piece : group.pieces[side]) {
          for (const SlotOfNode& other : group.pieces[get_other_side(side)])
            holders[side][local_piece.node].insert(other.node);
        }
      }
      for (int32_t i = 0; i < std::ssize(trees_[side].nodes); ++i) {
        const MergedNode& node = trees_[side].nodes[i];
        if (node.is_module() && node.in_backward)
          later_calls_[side].try_emplace(combine_hashes(node.path, node.name.backward), i);
      }
    }
    for (const Side side : {target_side, golden_side}) {
      for (auto& [fused_module, components] : holders[side]) {
        const Tree& other = trees_[get_other_side(side)];
        const int32_t counterpart = links_.counterparts[side][fused_module];
        const auto has_single_holder = [&](int32_t component) {
          return holders[get_other_side(side)][component].size() <= 1;
        };
        if (!std::ranges::all_of(components, has_single_holder)) continue;
        // No fusion is needed if the counterpart already contains all the components.
        if (counterpart != no_node && std::ranges::all_of(components, [&](int32_t component) {
              return counterpart <= component && component < other.nodes[counterpart].end;
            }))
          continue;
        if (counterpart != no_node && other.table->has_section(other.nodes[counterpart], Section::parameter))
          components.insert(counterpart);
        // A single unpaired component is the same module at a different depth of the other tree.
        if (components.size() > 1 ||
            (counterpart == no_node && links_.counterparts[get_other_side(side)][*components.begin()] == no_node))
          add_fusion_in_all_passes({side, fused_module, {components.begin(), components.end()}});
      }
    }
  }

 private:
  void add_fusion_in_all_passes(Fusion forward) {
    const Side side = get_other_side(forward.fused_side);
    forward.form = infer_fusion_form(trees_[side], forward.components);
    for (const bool backward : {false, true}) {
      const auto find_later_call = [&](Side call_side, int32_t index) {
        return get_or_default(later_calls_[call_side], combine_hashes(trees_[call_side].nodes[index].path, backward),
                              no_node);
      };
      Fusion later{forward.fused_side, find_later_call(forward.fused_side, forward.fused_module), {}, forward.form};
      for (const int32_t component : forward.components) later.components.push_back(find_later_call(side, component));
      std::ranges::sort(later.components);
      if (later.fused_module != no_node && later.components[0] != no_node) add_fusion(std::move(later));
    }
    add_fusion(std::move(forward));
  }

  void unpair_node(Side side, int32_t index) {
    const int32_t counterpart = std::exchange(links_.counterparts[side][index], no_node);
    if (counterpart != no_node && links_.counterparts[get_other_side(side)][counterpart] == index)
      links_.counterparts[get_other_side(side)][counterpart] = no_node;
  }

  void add_fusion(Fusion fusion) {
    const Side side = get_other_side(fusion.fused_side);
    int32_t primary_component = links_.counterparts[fusion.fused_side][fusion.fused_module];
    if (!std::ranges::contains(fusion.components, primary_component)) primary_component = fusion.components.back();
    unpair_node(fusion.fused_side, fusion.fused_module);
    for (const int32_t module : fusion.components) {
      unpair_node(side, module);
      links_.counterparts[side][module] = fusion.fused_module;
      links_.bases[side == target_side ? module : fusion.fused_module] = Basis::weights;
    }
    links_.counterparts[fusion.fused_side][fusion.fused_module] = primary_component;
    links_.fusions.push_back(std::move(fusion));
  }

  const std::array<Tree, 2>& trees_;
  NodeLinks& links_;
  std::array<FlatMap<uint64_t, int32_t>, 2> later_calls_;  // each module's recomputation and backward call
};

}  // namespace

void add_fusions(const std::array<Tree, 2>& trees, NodeLinks& links) {
  if (!links.weights.empty()) FusionFinder(trees, links).find_fusions();
}

}  // namespace rankdiff
