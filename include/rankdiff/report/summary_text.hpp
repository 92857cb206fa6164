#pragma once

#include <string>

#include "rankdiff/analysis/result/summary.hpp"

namespace rankdiff {

// Returns the verdict's reason in one sentence, with its coverage.
std::string format_headline(const Summary& summary);

// Returns the terminal summary: the verdict, the first divergence, the counts, and what was not compared.
std::string format_summary(const Summary& summary);
// Returns its first part: the verdict, and the first divergence or the inconclusive reasons.
std::string format_brief_summary(const Summary& summary);

// Returns, for example, "step 0, micro-step 1, forward pass".
std::string format_step_position(int step, int replica, int micro_step, Direction direction, bool has_replicas);

}  // namespace rankdiff
