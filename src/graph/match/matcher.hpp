#pragma once

#include <optional>

#include "graph/match/aliases.hpp"
#include "rankdiff/graph/match/node_links.hpp"
#include "rankdiff/graph/match/similarity.hpp"
#include "rankdiff/graph/tree/pairer.hpp"

namespace rankdiff {

// Pairs the calls of two runs: first by name, which is cheap, and then the remaining ones by weights and values.
class Matcher : private TreePairer {
 public:
  Matcher(const Tree& target, const Tree& golden, const Rules& rules);
  // If `is_other_framework` is true, API calls are also paired by value across modules, since their nesting differs.
  NodeLinks match_nodes(bool is_other_framework);

 private:
  // The properties of a forward module call that do not depend on its name.
  struct ModuleTraits {
    Similarity weights, input, output;  // `weights` includes those of all submodules
    Similarity largest_child_weights;   // `weights` of the child with the most elements
    uint64_t interface = 0;             // hash of the names of its tensor slots
    Symbol first_weight_shape{};
    bool has_direct_weights = false, has_submodules = false;
  };

  // Why a module is considered a nesting level that the other run lacks.
  enum class NestingEvidence : uint8_t {
    none,
    oversized,              // it has more weight elements than any module of the other run
    child_has_counterpart,  // its largest child has the size of a container module of the other run
  };

  // matcher.cpp
  Symbol get_path(Side side, int32_t index) const override;
  void pair_remaining_siblings(Siblings& lists) override;
  bool may_be_same_call(int32_t target, int32_t golden) const override;
  uint64_t compute_anchor(Side side, int32_t index) const override;
  void pair_nodes(int32_t target, int32_t golden, Basis basis);
  bool expose_children_of_called_modules(Siblings& lists) const;

  // module_pairing.cpp: modules that are named or nested differently in the two runs
  void infer_module_pairs(Siblings& lists);
  // Returns empty lists unless both sides have unpaired forward modules.
  Siblings get_unpaired_forward_modules(const Siblings& lists) const;
  void infer_forward_module_pairs(const Siblings& lists);
  void pair_indexed_modules(const Siblings& modules);
  void pair_by_weights(const Siblings& modules);
  void align_modules(const Siblings& lists);
  std::pair<int, Basis> compute_module_affinity(int32_t target, int32_t golden) const;
  bool flatten_outer_wrappers(Siblings& lists) const;
  bool flatten_unfinished_modules(Siblings& lists) const;
  bool flatten_extra_nesting(Siblings& lists) const;
  NestingEvidence find_nesting_evidence(Side side, int32_t index, std::span<const int32_t> other_modules) const;
  bool flatten_modules(Side side, std::vector<int32_t>& list, const std::function<bool(int32_t)>& is_selected) const;
  bool is_unpaired_module(Side side, int32_t index) const;
  const ModuleTraits& get_traits(Side side, int32_t index) const;

  // calls_by_value.cpp
  bool has_same_weight_order(const Siblings& lists) const;
  void pair_optimizer_calls(const Siblings& lists);
  void pair_calls_by_value(const Siblings& lists);

  Aliases aliases_;
  // Target path to (golden path, basis). Backward calls record no weights, so they reuse the forward pairing.
  FlatMap<Symbol, std::pair<Symbol, Basis>> inferred_paths_;
  std::vector<Basis> bases_;
  mutable std::array<std::vector<ModuleTraits>, 2> traits_;
};

// Groups the weights that have no slot of the same name in the paired module.
std::vector<WeightGroup> group_weights(const std::array<Tree, 2>& trees, const Pairing& pairing, const Rules& rules);

// Pairs each fused module with all the modules that hold its weights in the other run.
void add_fusions(const std::array<Tree, 2>& trees, NodeLinks& links);

// Pairs a repeated call (such as a recomputation) that only one run makes with the counterpart of its original call.
void pair_repeats(const std::array<Tree, 2>& trees, NodeLinks& links);

// Pairs the updates, and the gradients that are nested differently in the two trees, as their modules are paired.
void pair_weight_nodes(const std::array<Tree, 2>& trees, NodeLinks& links);

}  // namespace rankdiff
