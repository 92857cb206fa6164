#pragma once

#include <optional>

#include "rankdiff/analysis/measure/row_measurement.hpp"

namespace rankdiff {

// Finds one factor for each micro-batch of each run, such that the gradients of the samples that two micro-batches
// share agree. `errors` compares the unscaled gradients. Returns nothing if they do not tell. Whether the factors are
// right is for the reduced gradients to decide.
std::optional<BackwardScale> estimate_backward_scale(const RowErrors& errors, const Run& target, const Run& golden);

}  // namespace rankdiff
