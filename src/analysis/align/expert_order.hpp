#pragma once

#include "rankdiff/analysis/align/match.hpp"

namespace rankdiff {

// Pooled statistics do not depend on the order of the experts. If both runs have one matrix per expert, this compares
// the matrices by global expert index. Returns the target ranks that hold the matrix of a different expert.
std::vector<int> find_misplaced_experts(const Match& match, const Link& link);

}  // namespace rankdiff
