#pragma once

#include <string>

#include "rankdiff/analysis/classify/classification.hpp"

namespace rankdiff {

// Words the kind and the diagnosis of `root_cause` in a few sentences, with the values that differ.
std::string format_explanation(const Match& match, const Measurements& measurements,
                               const Classification& classification, const RootCause& root_cause);

}  // namespace rankdiff
