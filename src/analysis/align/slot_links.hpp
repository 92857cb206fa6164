#pragma once

#include "rankdiff/analysis/align/match.hpp"

namespace rankdiff {

// True for the sections whose slot names two calls share if they are the same module.
inline bool is_part_of_interface(Section section) {
  return section != Section::input && section != Section::buffer && section != Section::setting;
}

// Slots of the two runs that form one link, although they are in different rows or have to be pooled.
struct Bundle {
  std::array<std::vector<SlotOfNode>, 2> pieces;
  bool is_flat_gradient = false;
};

// Returns bundles for regrouped weights, for the tensors that are derived from them, and for the inputs and outputs of
// fused modules.
std::vector<Bundle> create_bundles(const Match& match);

// Combines the slots in `pieces` into one operand. `match` owns its members.
Operand pool_operands(const Run& run, std::span<const SlotOfNode> pieces, Match& match);

// `operand` holds a gradient's running sums over several micro-batches. Keeps only each rank's last sum, which includes
// the earlier ones.
Operand keep_last_running_sums(const Operand& operand, Match& match);

// If a run keeps its gradients in flat buffers, msprobe records no individual gradient, but it records each buffer as
// the input of its reduce-scatter. Bundles each buffer with the other run's gradients of the same modules.
void bundle_flat_gradients(const Match& match, std::vector<Bundle>& bundles);

// Handles a module that returns its bias for the caller to add, while the other run's module has already added it. Only
// the Means are comparable then, so the bias's Mean is subtracted from the other run's output.
void compensate_returned_bias(int32_t row, Match& match);

// Creates the links of `match`, whose rows must already be set.
void link_slots(Match& match);

}  // namespace rankdiff
