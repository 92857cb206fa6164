#pragma once

#include "analysis/measure/operand_comparison.hpp"
#include "rankdiff/analysis/align/match.hpp"

// A framework that overlaps gradient reduction with the backward pass divides a full bucket by the replica count and
// starts its in-place all-reduce before the bucket's last gradient is recorded.
namespace rankdiff {

// In a dump without collectives, this is true for every gradient of the last micro-batch.
bool may_be_in_reduction(const Match& match, const Link& link, Side side);

// True if `link` agrees after such a gradient is multiplied by its replica count (dp times cp).
bool agrees_before_division(const Match& match, const Link& link, const ToleranceOptions& options);

}  // namespace rankdiff
