#pragma once

#include "rankdiff/import/native/trace.hpp"

namespace rankdiff {

// Sets `header`, `step` and `rank` of `trace` from the JSON of the array `header`. Throws Error if it is invalid.
void parse_trace_header(std::string_view json_text, Trace& trace);

}  // namespace rankdiff
