#pragma once

#include <optional>

#include "rankdiff/import/native/trace.hpp"

namespace rankdiff {

// Returns the pass of each call, or nothing for a call that gets no node.
std::vector<std::optional<Pass>> assign_call_passes(const Trace& trace);

}  // namespace rankdiff
