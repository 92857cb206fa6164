#pragma once

#include "rankdiff/core/rules.hpp"
#include "rankdiff/import/msprobe/rank_dump.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {

// Builds the call tree, repairs its parents and splits it into passes.
RankGraph build_rank_graph(const RankDump& dump, int rank, const Rules& rules);

}  // namespace rankdiff
