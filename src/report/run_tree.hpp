#pragma once

#include <functional>

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/trace/node.hpp"

// Rebuilds one run's call tree from a result. msprobe's formats need one tree per run with unique names, whereas a
// result interleaves both runs' trees and repeats names.
namespace rankdiff {

// The node rows of one step and one target replica, sorted by micro-step.
struct ReplicaRows {
  int32_t step = 0, replica = 0, first_rank = 0;
  std::vector<uint32_t> rows;
};
std::vector<ReplicaRows> group_rows_by_replica(const Tables& tables);

inline std::span<const SlotRow> get_slots(const Tables& tables, const NodeRow& node) {
  return std::span(tables.slots).subspan(node.first_slot, node.slot_count);
}

// Returns the first rank of a list such as "4-7", or 0 if `ranks` is empty.
int get_first_rank(Symbol ranks);

// One run's calls in preorder under the root `DefaultModel`, with unique names. A call with a duplicate name gets a
// counter above all recorded ones, and its backward call gets the same counter.
class RunTree {
 public:
  struct Call {
    CallName name;
    int32_t parent = no_node, end = 0;
    // The call's first row, and the one with the highest precision index. They can differ if the other run repeats the
    // call. Both are no_row for the root.
    int64_t row = no_row, worst_row = no_row;
  };
  // Returns the name stem to use for a call.
  using StemMapper = std::function<Symbol(const CallName&, const NodeSide&)>;

  RunTree(const Tables& tables, const ReplicaRows& replica, Side side, const StemMapper& map_stem);

  const std::vector<Call>& get_calls() const { return calls_; }
  // Returns the index into the calls, or no_node if this run lacks the call of `row`.
  int32_t find_call(int64_t row) const { return get_or_default(call_by_row_, row, no_node); }

 private:
  void collect_calls(const Tables& tables, const ReplicaRows& replica, Side side);
  void sort_in_preorder(const Tables& tables, Side side);
  void assign_unique_names(const Tables& tables, Side side, const StemMapper& map_stem);

  std::vector<Call> calls_;
  FlatMap<int64_t, int32_t> call_by_row_;
};

}  // namespace rankdiff
