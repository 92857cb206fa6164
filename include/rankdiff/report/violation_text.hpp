#pragma once

#include <string>

#include "rankdiff/analysis/classify/step.hpp"

namespace rankdiff {

// Returns one or two sentences with the values of the failed check; an empty string for ViolationCode::none.
std::string format_violation(const Violation& violation);

// Returns the origin's explanation, together with what the step's checks added to it.
std::string format_step_origin(const StepOrigin& step_origin);

}  // namespace rankdiff
