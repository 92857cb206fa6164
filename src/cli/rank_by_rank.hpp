#pragma once

#include "cli/job_options.hpp"

// Fallback for dumps whose layout cannot be inferred: process each rank separately, as msprobe does without merge
// flags.
namespace rankdiff {

// True if the user gave no layout options, and both runs have the same ranks.
bool can_run_rank_by_rank(const Job& job);

// Collective. Runs `job` separately on each rank directory of each step. Only the root process passes `temporary_file`,
// and it receives one combined result in which every rank is a replica.
Result run_rank_by_rank(const Job& job, const Arguments& arguments, Cluster& cluster, OutputFile* temporary_file);

}  // namespace rankdiff
