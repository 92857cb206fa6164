#pragma once

#include "analysis/classify/row_states.hpp"

namespace rankdiff {

// Converts what the rows showed into the measurements that the result's tables are made from. A slot's error and
// tolerance are those of the test that came closest to failing.
Measurements tabulate_row_measurements(const Match& match, const RowMeasurements& measurements,
                                       const LinkStates& states, std::span<const RootCause> root_causes);

}  // namespace rankdiff
