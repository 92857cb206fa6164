#pragma once

#include "analysis/classify/row_states.hpp"

namespace rankdiff {

// Counts what `same` rests on: the results that were compared, those that were not, and the smallest faults that would
// have been found. Marks as unconfirmed a loss that differs where no reduced gradient decides about it.
Counters count_row_coverage(const Match& match, const RowMeasurements& measurements, const LinkStates& states,
                            std::span<SlotVerdict> slots);

}  // namespace rankdiff
