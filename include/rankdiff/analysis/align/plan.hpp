#pragma once

#include <vector>

#include "rankdiff/graph/merge/merge.hpp"
#include "rankdiff/trace/run_properties.hpp"

namespace rankdiff {

// Describes one run's micro-batches in one step, as recorded by its first available replica.
struct MicroBatchInfo {
  const Layout* layout = nullptr;
  int micro_batch_count = 0;
  int64_t element_count = 0;   // element count of one micro-batch's first input; 0 if unknown
  std::vector<double> means;   // Mean of the first module's output, by micro-batch
  std::vector<int64_t> sizes;  // element count of each micro-batch's first input, if there is no backward pass
  RunProperties properties;
  bool saved_tensors = false, is_padded = false;
  bool is_truncated = false;  // a rank stopped early, so micro_batch_count may be too low
  int replica = 0;            // the replica that recorded these values

  int64_t get_total_count() const { return int64_t{layout->dp} * micro_batch_count; }
};

// By run: the micro-batches that are compared together. There are several if replicas share experts or if another run's
// micro-batches are larger. A run may have none.
using WorkItemKeys = std::vector<std::vector<MicroBatchKey>>;

struct StepPlan {
  std::vector<WorkItemKeys> work_items;  // sorted by replica, then by micro-batch
  std::vector<int> short_runs;           // indices of the runs that have fewer micro-batches than another run
};

// Raises the micro_batch_count of each truncated run until it covers as much data as the largest run.
void extend_truncated_runs(std::vector<MicroBatchInfo>& runs);

// Runs with sketches pair their samples by identity, in any micro-batch and replica, so a step is one work item.
StepPlan plan_sketched_step(const std::vector<MicroBatchInfo>& runs);

StepPlan plan_step(const std::vector<MicroBatchInfo>& runs);

}  // namespace rankdiff
