#pragma once

#include "import/msprobe/json_chunks.hpp"
#include "rankdiff/trace/value.hpp"

namespace rankdiff {

// Reads an object whose `type` is a string. For any other object, returns false and resets its iterator.
// `opening_brace` points at the start of the object in the JSON text.
bool read_record(json::object& object, const char* opening_brace, Value& value);

// Reads a bare number, boolean or string. Returns false for `null`.
bool read_scalar(json::value& source, Value& value);

}  // namespace rankdiff
