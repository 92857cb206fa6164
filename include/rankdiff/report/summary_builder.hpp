#pragma once

#include "rankdiff/analysis/classify/step.hpp"
#include "rankdiff/analysis/classify/verdict.hpp"

// Formats the results of the step and verdict classifications, and stores them in the summary.
namespace rankdiff {

void record_step_result(Summary& summary, const StepResult& result);

// Sets the verdict and the headline. Throws an Error if nothing could be compared.
void record_verdict(Summary& summary, const VerdictResult& result);

}  // namespace rankdiff
