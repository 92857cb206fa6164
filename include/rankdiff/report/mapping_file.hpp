#pragma once

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/output_file.hpp"

namespace rankdiff {

// Writes the matched module pairs whose paths differ, in the YAML format of --layer-mapping.
void write_mapping(const Result& result, OutputFile& file);

}  // namespace rankdiff
