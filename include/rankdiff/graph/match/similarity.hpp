#pragma once

#include "rankdiff/graph/tree/merged_graph.hpp"

namespace rankdiff {

// Max, Min and element count of one or more tensors, which are invariant under sharding, reordering and fusion. They
// are sufficient to recognise the tensors in another run, but not to decide whether they are correct.
struct Similarity {
  double max = -INFINITY, min = INFINITY;
  // The element count is a range, because identical shards are indistinguishable from replicas.
  double min_elements = 0, max_elements = 0;
  double dtype_epsilon = 0;

  Similarity& operator+=(const Similarity& other);
  bool is_empty() const { return max_elements == 0; }
  bool has_same_size(const Similarity& other) const {
    return min_elements <= other.max_elements && other.min_elements <= max_elements;
  }
  bool has_similar_values(const Similarity& other) const;
  // Exact equality, as between weights before any update. In a low-precision dtype, only this test distinguishes two
  // different weights.
  bool has_equal_extremes(const Similarity& other) const { return max == other.max && min == other.min; }
  bool is_constant() const { return !(min < max); }
};

// Returns an empty Similarity if `slot` is null.
Similarity compute_similarity(const SlotTable& table, const Node& node, const MergedSlot* slot);

}  // namespace rankdiff
