#pragma once

#include <vector>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {

// Maps rank lists to dp replicas. Replicas that share experts are classified together, and their nodes store only the
// first one.
class ReplicaIndex {
 public:
  explicit ReplicaIndex(const ResultFile& result);

  // Returns the sorted dp indices of the target ranks in `ranks`. The reference is valid until the next call.
  const std::vector<int>& get_replicas(Symbol ranks);

 private:
  std::vector<RankRow> ranks_;  // target ranks, sorted by rank
  FlatMap<Symbol, std::vector<int>> cache_;
};

}  // namespace rankdiff
