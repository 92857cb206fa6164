#pragma once

#include <optional>

#include "rankdiff/analysis/result/tables.hpp"

namespace rankdiff {

// The quantities whose history is tracked in a run without a golden run.
enum class MonitoredKind : uint8_t { weight, output, loss, gradient };

// Returns the kind of `slot`, or nothing if it is not monitored. `node_slots` are all the slots of `node`. Of a
// parameter's gradients, only the one before clipping is monitored.
std::optional<MonitoredKind> find_monitored_kind(const NodeRow& node, const SlotRow& slot,
                                                 std::span<const SlotRow> node_slots);

}  // namespace rankdiff
