#pragma once

#include <functional>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/graph/tree/pairing.hpp"

namespace rankdiff {

// Pairs two call trees top-down, one list of siblings at a time. Modules are paired by name, in any order. The API
// calls between them are paired by sequence alignment. This suffices for the ranks of one run; Matcher extends it for
// two runs.
class TreePairer {
 public:
  TreePairer(const Tree& target, const Tree& golden);
  virtual ~TreePairer() = default;

  Pairing pair_trees();

 protected:
  using Siblings = std::array<std::vector<int32_t>, 2>;
  // Returns a node's key for pair_by_key, or 0 to skip the node.
  using KeyFunction = std::function<uint64_t(Side, int32_t)>;

  virtual Symbol get_path(Side side, int32_t index) const { return get_node(side, index).path; }
  // Pairs the siblings that are unpaired after pair_by_name. An override may replace a node in `lists` by its children.
  virtual void pair_remaining_siblings(Siblings& lists) { align_calls(lists); }
  // Decides whether two API calls at the same offset in two subtrees of identical structure may be paired.
  virtual bool may_be_same_call(int32_t /*target*/, int32_t /*golden*/) const { return true; }
  // Returns an API call's anchor for align_sequences, or 0 for none. Used only in long sibling lists.
  virtual uint64_t compute_anchor(Side /*side*/, int32_t /*index*/) const { return 0; }

  void append_children(Side side, int32_t parent, std::vector<int32_t>& list) const;
  // Pairs the k-th unpaired target node that has a given key with the k-th such golden node. Returns the indices of the
  // newly paired target nodes.
  std::vector<int32_t> pair_by_key(const Siblings& lists, const KeyFunction& get_key);
  void pair_by_name(const Siblings& lists);
  void align_calls(const Siblings& lists);
  // Scores the similarity of two API calls. An equal call site has the highest weight.
  int compute_affinity(int32_t target, int32_t golden) const;
  // Returns Max - Min of the first tensor in `section`, which is independent of its sharding; NaN if unknown.
  double compute_value_range(Side side, int32_t index, Section section) const;

  const MergedNode& get_node(Side side, int32_t index) const { return trees_[side].nodes[index]; }
  int32_t& get_counterpart(Side side, int32_t index) { return pairing_.counterparts[side][index]; }
  bool is_unpaired(Side side, int32_t index) const { return pairing_.counterparts[side][index] == no_node; }
  void pair_nodes(int32_t target, int32_t golden) {
    get_counterpart(target_side, target) = golden;
    get_counterpart(golden_side, golden) = target;
  }
  // Hashes the attributes that two nodes must share in order to be paired.
  static uint64_t compute_category_key(const Node& call) {
    return combine_hashes(call.get_kind(), call.name.backward, call.in_backward, call.is_repeat(), call.segment);
  }
  uint64_t compute_exact_key(Side side, int32_t index) const {
    const Node& call = get_node(side, index);
    return combine_hashes(compute_category_key(call), call.type, call.is_api() ? Symbol{} : get_path(side, index));
  }

  std::array<Tree, 2> trees_;
  Pairing pairing_;

 private:
  void pair_siblings(Siblings lists);
  bool pair_identical_subtrees(int32_t target, int32_t golden);
};

}  // namespace rankdiff
