#pragma once

#include <vector>

#include "rankdiff/graph/merge/merge.hpp"
#include "rankdiff/runtime/job.hpp"

namespace rankdiff {

// One micro-batch of each replica in an expert-parallel group.
struct GatheredBatch {
  std::vector<MicroBatchKey> micro_batch_keys;
  std::vector<Slice> slices;
};

struct GatheredRun {
  Layout layout;
  int step = 0;
  std::vector<std::string> notes;
  std::vector<GatheredBatch> batches;  // only on the root process
};

// Collective. Gathers the first step and first expert group of run `run_index` on the root process. Micro-batches with
// the same shapes as their predecessor are skipped.
GatheredRun gather_run(const Job& job, size_t run_index, Cluster& cluster);

}  // namespace rankdiff
