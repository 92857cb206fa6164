#pragma once

#include <string>

#include "rankdiff/analysis/classify/classification.hpp"

namespace rankdiff {

// For a `root_cause` of kind `parameter`: how many weights differ, what they have in common, and the diagnosis.
std::string describe_weights(const Match& match, const RootCause& root_cause);

}  // namespace rankdiff
