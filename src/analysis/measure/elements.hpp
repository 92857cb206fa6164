#pragma once

#include "analysis/measure/operand_comparison.hpp"
#include "rankdiff/analysis/measure/measurement.hpp"

namespace rankdiff {

// Updates `outcome`, which came from the statistics, with the elementwise result `tensor`. Returns true if the elements
// differ only in their order.
bool apply_elementwise_outcome(const Match& match, const Link& link, const TensorOutcome& tensor,
                               const Tolerance& link_tolerance, bool is_padded, ComparisonOutcome& outcome);

}  // namespace rankdiff
