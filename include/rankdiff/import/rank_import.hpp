#pragma once

#include <vector>

#include "rankdiff/core/rules.hpp"
#include "rankdiff/import/catalog.hpp"
#include "rankdiff/import/msprobe/rank_dump.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {

// Reads `directory` and its continuation steps, in any supported format. `chunks` holds the chunks of its dump.json if
// they have already been parsed. Errors name the file.
RankGraph import_rank(const RankDirectory& directory, const Rules& rules, std::vector<DumpChunk> chunks = {});

// Throws Error unless the two directories, which have these headers, were written by one recording.
void check_same_recording(const RankDirectory& first, const RecorderHeader& first_header, const RankDirectory& second,
                          const RecorderHeader& second_header);

}  // namespace rankdiff
