#pragma once

#include "rankdiff/analysis/align/match.hpp"

namespace rankdiff {

// Returns the ranks whose trace ends in this work item, although other ranks or the other run continue.
std::vector<int> find_stopped_ranks(const Match& match, Side side);

}  // namespace rankdiff
