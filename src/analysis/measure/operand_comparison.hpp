#pragma once

#include "rankdiff/analysis/measure/merged_statistics.hpp"

namespace rankdiff {

// How to compare the two runs' operands of one link.
struct ToleranceOptions {
  std::array<Role, 2> roles;
  Tolerance tolerance;
  double scale = 1;
  bool compare_by_rank = false;  // the runs are sharded identically, so each rank is compared with its counterpart
  bool require_equal_checksums = false;  // the ranks' checksums must also be equal
  bool use_increments = false;           // the running sums cover different micro-batches, so compare their increments
  bool accept_any_placement = false;     // accept any placement that matches
  bool may_lack_members = false;
};

struct ComparisonOutcome {
  enum class Kind : uint8_t {
    measured,
    same_checksums,
    different_checksums,
    unreduced,
    sizes_differ,
    ranks_missing,
    unmeasured
  };

  Kind kind = Kind::unmeasured;
  std::array<MergedStatistics, 2> statistics;
  Deviation deviation;
  std::vector<int> faulty_ranks;  // empty for all ranks
  bool replicas_differ = false;   // in the target
  bool is_rank_by_rank = false;
  uint16_t micro_batch_index = 0;

  // Orders outcomes from best to worst. A value above 1 is a mismatch.
  double get_severity() const;
};

// Compares each micro-batch separately if both operands have the same count, and otherwise merges all micro-batches.
ComparisonOutcome compare_operands(const Operand& target, const Operand& golden, const ToleranceOptions& options);

}  // namespace rankdiff
