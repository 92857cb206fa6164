#pragma once

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/align/token_pairs.hpp"
#include "rankdiff/analysis/measure/tensor_job.hpp"

namespace rankdiff {

// Reads each run's token ids, masks and positions, by call. Returns empty vectors if the ids were not saved, or if the
// work item has a backward pass, because weight gradients mix all tokens.
std::array<std::vector<TokenBatch>, 2> read_token_inputs(const Match& match, const DumpDirectories& directories);

// True if the statistics show that a run pads its rows and that the two runs have different token counts.
bool has_different_padding(const Match& match);

}  // namespace rankdiff
