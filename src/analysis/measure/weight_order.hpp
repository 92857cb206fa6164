#pragma once

#include <vector>

#include "rankdiff/analysis/measure/row_measurement.hpp"

namespace rankdiff {

// A linear layer is gated if its output is twice as wide as the next linear layer's input. Returns that width, keyed by
// the layer's path and also by its parent's path, for the API calls between the two layers.
FlatMap<Symbol, int64_t> find_gated_widths(const MergedGraph& graph);

// Returns the links of the gated layers' weights that agree only if the shards of `side` are contiguous, while the next
// linear layer's input is unrelated to the other run's. Each rank then lacks a slice of one of the two halves.
std::vector<uint32_t> find_misordered_gated_weights(const Match& match, const RowMeasurements& measurements, Side side);

// Returns the links of the weights that agree only in their statistics, while their module turns agreeing inputs into
// unrelated outputs. The module therefore does not expect another order of the elements.
std::vector<uint32_t> find_permuted_weights(const Match& match, const RowMeasurements& measurements);

}  // namespace rankdiff
