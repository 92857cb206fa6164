#pragma once

#include "rankdiff/cli/command.hpp"
#include "rankdiff/runtime/job.hpp"

namespace rankdiff {

// Returns --tp, --pp and the other layout options. Each takes one value for all runs or one value per run.
std::vector<Option> get_layout_options();
std::optional<int64_t> get_per_run_size(const Arguments& arguments, std::string_view name, size_t run_index,
                                        size_t run_count, int64_t max_size);
std::vector<RunOptions> read_run_options(const Arguments& arguments, const std::vector<std::string>& paths);

// Collective. Runs `job` and writes `result`. Only the root process passes `result`, and must commit it afterwards.
Summary write_result(const Job& job, const Arguments& arguments, Cluster& cluster, Monitor& monitor,
                     OutputFile* result);

}  // namespace rankdiff
