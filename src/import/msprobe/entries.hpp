#pragma once

#include "import/msprobe/json_chunks.hpp"
#include "rankdiff/import/msprobe/rank_dump.hpp"

namespace rankdiff {

// Reads one chunk of dump.json.
DumpChunk read_entries(json::object document);

}  // namespace rankdiff
