#pragma once

#include <array>
#include <boost/container/small_vector.hpp>

#include "rankdiff/core/status.hpp"
#include "rankdiff/graph/tree/merged_graph.hpp"

// Ranks with different values in a slot may hold shards, partial sums or diverged replicas, and the slot alone does not
// determine which. So Members lists every hypothesis for combining them, and the measurement selects one whose element
// count equals the other run's.
namespace rankdiff {

// All ranks' records of one slot of one run.
struct Operand {
  const Member* members = nullptr;
  Grid grid;
  // Number of slots that are concatenated along the outer axis. They are shards, whatever the slot's Role.
  uint32_t piece_count = 1;

  uint32_t get_piece_index(uint32_t cell) const {
    return cell % grid.get_members_per_micro_batch() / (grid.get_members_per_micro_batch() / piece_count);
  }
  bool exists() const { return members != nullptr; }
  std::span<const Member> get_members() const { return {members, exists() ? grid.size() : 0}; }
  const Member& get_first_member() const {
    const Member* member = members;
    while (member->value == nullptr) ++member;
    return *member;
  }
  const Value& get_value() const { return *get_first_member().value; }
  // Returns the sorted ranks that recorded the slot.
  std::vector<int> get_ranks() const;
  // Returns the members of micro-batch `index`, or an Operand that does not exist if no rank recorded it.
  Operand select_micro_batch(uint32_t index) const;
};

inline Operand create_operand(const SlotTable& table, const Node& node, const MergedSlot& slot) {
  return {table.get_members(slot).data(), table.get_grid(node)};
}

// Sorts and deduplicates `ranks`, and interns the list.
Symbol intern_rank_list(std::vector<int> ranks);

enum Axis : uint8_t { micro_batch_axis, outer_axis, inner_axis };
inline constexpr std::array<Axis, 3> all_axes = {micro_batch_axis, outer_axis, inner_axis};

// How the members along one axis are combined.
enum class CombineMode : uint8_t {
  distinct_shards,  // shards; identical members are replicas and count once
  all_shards,       // shards, including identical members
  replicas,         // replicas, even if they differ
  sum,              // partial sums
};

struct Hypothesis {
  std::array<CombineMode, 3> axes{};
  int cost = 0;  // lower is more likely
  double element_count = 0;

  bool uses_mode(CombineMode mode) const { return axes[0] == mode || axes[1] == mode || axes[2] == mode; }
};
using Hypotheses = boost::container::small_vector<Hypothesis, 8>;

// Prior knowledge of the axes along which a slot is a partial sum.
struct Role {
  bool sums_over_data = false;  // a parameter's gradient: partial over cp ranks and micro-batches
  bool sums_over_tp = false;    // declared partial, input of a reduction, or gradient of a replicated weight
};

// One slot's members, and which of them are identical along each axis.
class Members {
 public:
  explicit Members(const Operand& source);

  bool varies(Axis axis) const { return (varying_axes_ >> axis & 1) != 0; }
  bool varies() const { return varying_axes_ != 0; }
  bool is_complete() const { return is_complete_; }
  uint32_t get_index_along(uint32_t cell, Axis axis) const { return cell / strides_[axis] % sizes_[axis]; }
  uint32_t get_size_along(Axis axis) const { return sizes_[axis]; }  // within one piece
  uint32_t get_stride_along(Axis axis) const { return strides_[axis]; }
  // True if the member at `cell` contributes to the value combined as in `axes`. Among replicas that differ, the one at
  // index `replica` contributes, or the first if `replica` is -1.
  bool includes_member(uint32_t cell, const std::array<CombineMode, 3>& axes, int replica = -1) const;

  // Returns at least one hypothesis, sorted by increasing cost.
  Hypotheses enumerate_hypotheses(Role role) const;
  Placement get_placement_along(Axis axis, CombineMode mode) const;
  // Returns partial if any axis is partial, else sharded if any is sharded, else replicated.
  Placement get_placement(const std::array<CombineMode, 3>& axes) const;
  const Operand& get_operand() const { return operand_; }

 private:
  // Bit offsets in flags_, with one bit per axis: an earlier member exists; an earlier member is identical.
  static constexpr int has_earlier_bit = 0, is_duplicate_bit = 3;
  Operand operand_;
  std::array<uint32_t, 3> sizes_, strides_;
  boost::container::small_vector<uint8_t, 32> flags_;
  uint8_t varying_axes_ = 0, duplicate_axes_ = 0;
  bool is_complete_ = true;
};

}  // namespace rankdiff
