#pragma once

#include "rankdiff/analysis/measure/evidence.hpp"

namespace rankdiff {

// The statistics of a tensor, merged over ranks. Shards merge exactly. For partial sums, only the Mean and bounds on
// the Norm are known.
struct MergedStatistics {
  Statistics stats;
  double element_count = 0;
  float min_norm = 0, max_norm = INFINITY;
  float mean_magnitude = 0;      // the sum of the partial sums' absolute Means, each of which was rounded
  float max_shard_elements = 0;  // the element count of the largest recorded tensor
  std::array<CombineMode, 3> axes{};
  Placement placement = Placement::absent, tp_placement = Placement::absent;
  uint8_t known_fields = 0;
  bool is_sum = false;  // `stats.norm` is then an estimate that assumes uncorrelated partial sums

  void join(const MergedStatistics& shard, Axis axis);
  void add(const MergedStatistics& part);
  bool has_field(KnownField field) const { return (known_fields & field) != 0; }
};
static_assert(MergeableEvidence<MergedStatistics>);

MergedStatistics read_value_statistics(const Value& value);

// Where replicas differ, uses those at index `replica`. If `use_increments` is set, a gradient's statistics are those
// of what this micro-batch added to its running sum.
MergedStatistics merge_member_statistics(const Members& members, const Hypothesis& hypothesis, int replica = -1,
                                         bool use_increments = false);

// Merges a slot with the placement that is most likely from its own run alone.
MergedStatistics merge_with_likeliest_placement(const Operand& operand, Role role);

// `scale` is the expected ratio of `target` to `golden`.
Deviation compute_deviation(const MergedStatistics& target, const MergedStatistics& golden, double scale,
                            const Tolerance& link_tolerance);

// True if two ranks' replicas of one tensor agree, allowing for non-deterministic kernels.
bool do_replicas_agree(const Value& first, const Value& second, bool is_weight);

}  // namespace rankdiff
