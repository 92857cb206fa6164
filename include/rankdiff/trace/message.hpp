#pragma once

#include "rankdiff/core/status.hpp"
#include "rankdiff/trace/value.hpp"

namespace rankdiff {

enum class Reduction : uint8_t { sum, average, max, min, other };

// One rank's side of a communication. Messages with equal channel, operation family and sequence belong together.
struct Message {
  Value sent, received;  // a list of tensors is pooled; an unrecorded value has no statistics
  int32_t node = 0, rank = 0;
  uint32_t time = 0;
  // The group's ranks, or sender and receiver. Empty for the default group.
  Symbol channel{};
  uint32_t sequence = 0;
  int32_t root = -1;
  Operation operation = Operation::barrier;
  Reduction reduction = Reduction::sum;
  bool is_deferred = false;  // the operation runs after it is recorded, as known from its call site
  bool is_coalescible = false, is_asynchronous = false;

  void visit_symbols(auto&& visit) { sent.visit_symbols(visit), received.visit_symbols(visit), visit(channel); }
  bool is_point_to_point() const { return operation == Operation::send || operation == Operation::receive; }
  bool is_reduction() const {
    return operation == Operation::all_reduce || operation == Operation::reduce ||
           operation == Operation::reduce_scatter;
  }
  Operation get_operation_family() const { return is_point_to_point() ? Operation::send : operation; }
};

}  // namespace rankdiff
