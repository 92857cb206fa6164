#pragma once

#include <array>
#include <optional>

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/tensor/assembly.hpp"

namespace rankdiff {

// Order of the parts of a fused layer (q, k and v, or gate and up). `concatenated_side` stores each part contiguously.
// The other side splits each part into `group_count` groups and interleaves them: q0 k0 v0 q1 k1 v1.
struct Interleaving {
  Side concatenated_side = target_side;
  int dimension = 0;
  Extents part_sizes;
  int64_t group_count = 1;

  // Reorders sides[concatenated_side] into the interleaved order.
  void reorder_sides(std::array<Assembly, 2>& sides) const;
};

// If only one run's module interleaves the weight or output of `link`, returns its group count, which is the number of
// key heads of the following attention module. Returns 0 if the dump does not show it.
int64_t infer_attention_group_count(const Match& match, const Link& link);

// Returns an interleaving under which the two `sides` are nearly equal, if there is one.
std::optional<Interleaving> find_interleaving(const std::array<Assembly, 2>& sides);

}  // namespace rankdiff
