#pragma once

#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/runtime/runs.hpp"

namespace rankdiff {

DumpDirectories make_directory_resolver(const Runs& runs);

// Collective. Each process passes the jobs of the work items that it coordinates. All jobs are distributed by size, and
// each process gets the outcomes of its own jobs, in order. Only file names and metrics are sent, no tensor data.
std::vector<TensorOutcome> run_tensor_jobs(const std::vector<TensorJob>& jobs, const Runs& runs, Cluster& cluster);

}  // namespace rankdiff
