#pragma once

#include <functional>

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"

namespace rankdiff {

// Returns the values that check_spikes tests, in causal order. `match` holds a whole step of one run.
std::vector<MonitoredValue> collect_monitored_values(const Match& match, const Tables& tables,
                                                     const std::function<NodeReference(int32_t)>& make_reference);

}  // namespace rankdiff
