#pragma once

#include <string>

#include "rankdiff/analysis/classify/classification.hpp"

namespace rankdiff {

// Words a root cause that has RowEvidence: what differs, what that looks like, and what to check.
std::string format_row_explanation(const Match& match, const Measurements& measurements, const RootCause& root_cause);

}  // namespace rankdiff
