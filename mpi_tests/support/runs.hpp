#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff::test {

// The graph of one rank of a run in mpi_tests/data, in step 0.
RankGraph load_rank_graph(std::string_view run, int rank);

// Runs `compare`, or `merge` if `golden` is empty. A relative path names a run in mpi_tests/data.
// Throws the program's error output if it writes no result.
Result run_and_read_result(const std::filesystem::path& target, const std::filesystem::path& golden,
                           const std::vector<std::string>& options = {});

}  // namespace rankdiff::test
