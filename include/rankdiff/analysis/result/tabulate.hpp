#pragma once

#include "rankdiff/analysis/classify/classification.hpp"
#include "rankdiff/analysis/result/summary.hpp"

namespace rankdiff {

// Returns the rows of one work item, for the result file.
Tables build_tables(const Match& match, const Measurements& measurements, const Classification& classification);

}  // namespace rankdiff
