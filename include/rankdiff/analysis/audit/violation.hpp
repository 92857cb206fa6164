#pragma once

#include <array>
#include <cmath>

#include "rankdiff/trace/value.hpp"

namespace rankdiff {

// Which consistency check failed. Each comment lists the members of Violation that the code sets.
enum class ViolationCode : uint8_t {
  none,
  gradient_shape,           // slot; tensors = {gradient, weight}
  tp_mismatch_in_layer,     // slot, tensors: the same slot is replicated in other layers
  tp_mismatch_in_norm,      // slot, tensors: a norm's weight must be replicated
  tp_mismatch_after_input,  // slot, tensors: the layer's input is replicated
  transfer_mismatch,        // tensors = {sent, received}
  collective_arguments,     // operation, group_ranks
  collective_results,       // operation, group_ranks, faulty_ranks
  collective_mean,          // operation, group_ranks, expected, actual
  collective_max,           // operation, group_ranks, expected, actual
  collective_skipped,       // operation, faulty_ranks; tensors[0].rank made the call
  replica_weights,          // slot; tensors = {faulty replica, another replica}
  gradient_scale_change,    // expected (the first micro-batch's factor), actual
  weight_drift_jump,        // actual: the median weight error divided by that of the previous step
  // The spikes set slot, actual, and expected: the nearest value of the history. The last two also set the norm of
  // tensors = {the slot now, its largest earlier value}, unless the slot is the loss.
  weight_spike,
  loss_spike,
  gradient_spike,
};

// The statistics of a tensor on one rank that a message quotes.
struct TensorSnapshot {
  int32_t rank = 0;
  Symbol shape{};
  double max = NAN, norm = NAN;
};

inline TensorSnapshot make_snapshot(int rank, const Value& value) {
  return {rank, value.list, value.stats.max, value.stats.norm};
}

// A failed consistency check and the values that show it. report/violation_text.hpp formats it.
struct Violation {
  ViolationCode code = ViolationCode::none;
  Operation operation = Operation::barrier;
  Symbol slot{};
  Symbol group_ranks{}, faulty_ranks{};  // interned lists
  std::array<TensorSnapshot, 2> tensors;
  double expected = NAN, actual = NAN;

  bool exists() const { return code != ViolationCode::none; }
  void visit_symbols(auto&& visit) {
    visit(slot), visit(group_ranks), visit(faulty_ranks), visit(tensors[0].shape), visit(tensors[1].shape);
  }
};

}  // namespace rankdiff
