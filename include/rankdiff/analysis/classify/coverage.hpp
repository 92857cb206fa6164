#pragma once

#include "rankdiff/analysis/classify/classification.hpp"
#include "rankdiff/analysis/result/summary.hpp"

namespace rankdiff {

// True if the slot differs, but is neither a proven error nor suppressed.
inline bool is_unexplained(const SlotVerdict& slot) {
  return slot.status == Status::warning || slot.reason == Reason::unconfirmed;
}

// Returns why the node in `row` has no counterpart; UnmatchedReason::none if it has one, or has no slots.
UnmatchedReason classify_absence(const Match& match, const Classification& classification, int32_t row);

// Returns the work item's contribution to the summary's counters, including the coverage that `same` requires.
Counters count_work_item(const Match& match, const Measurements& measurements, const Classification& classification);

}  // namespace rankdiff
