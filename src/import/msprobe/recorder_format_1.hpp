#pragma once

#include "rankdiff/import/msprobe/rank_dump.hpp"
#include "rankdiff/import/native/trace.hpp"

namespace rankdiff {

// Converts a dump in recorder format 1, which imitates msprobe's files and keeps its rows in sketches.bin. Throws Error
// if that file is missing, foreign or too short.
Trace convert_format_1(const RankDump& dump, int rank, const Rules& rules);

}  // namespace rankdiff
