#pragma once

#include "rankdiff/analysis/measure/row_measurement.hpp"

namespace rankdiff {

// For a run without a golden run: compares each activation or gradient that is not finite with itself, which gives
// its rows their samples and tokens.
void measure_non_finite_rows(const Match& match, const DumpDirectories& directories, RowMeasurements& measurements);

}  // namespace rankdiff
