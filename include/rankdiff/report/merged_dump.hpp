#pragma once

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/report/output_directory.hpp"

namespace rankdiff {

// Writes the merged target run as msprobe's dump.json, construct.json and stack.json, with one rank per replica. The
// caller commits `directory`. Fails if `result` is a comparison that pooled the target's values.
void write_merged_dump(const Result& result, const DumpDirectory& directory);

}  // namespace rankdiff
