#pragma once

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/output_file.hpp"

namespace rankdiff {

// Writes the SQLite file for msprobe's TensorBoard plugin, with one graph per run, step and replica.
// The caller commits `file`.
void write_vis_db(const Result& result, OutputFile& file, bool with_overflow_levels);

}  // namespace rankdiff
