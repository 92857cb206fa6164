#pragma once

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/output_file.hpp"

namespace rankdiff {

// Writes one CSV row per slot, with the columns of docs/exports.md. The caller commits `file`.
void write_slots_csv(const Result& result, OutputFile& file);

}  // namespace rankdiff
