#pragma once

#include <optional>
#include <vector>

#include "rankdiff/runtime/job.hpp"
#include "rankdiff/shapes/observations.hpp"

namespace rankdiff {

struct ShapeJob {
  Job job;                                               // only the first selected step of each run is read
  std::vector<std::optional<int64_t>> sequence_lengths;  // sequence length per run; nullopt to infer it
  bool checks_last = false, only_modules = false;
};

// Collective. Reads the runs and matches their calls. Only the root process receives the observations.
ShapeObservations read_run_shapes(const ShapeJob& job, Cluster& cluster);

}  // namespace rankdiff
