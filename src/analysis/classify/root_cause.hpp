#pragma once

#include "analysis/classify/consumer_status.hpp"

namespace rankdiff {

// Follows the link `confirming_mismatch` backward along the flow, to the first call that produced a wrong value from
// correct inputs. Appends the links with findings on that path to `path`.
RootCause trace_root_cause(const ClassificationContext& context, std::span<const Finding> findings,
                           uint32_t confirming_mismatch, std::vector<uint32_t>& path);

// The link at which the error jumped above `level` times the tolerance, and stayed there up to `first_mismatch`.
struct Onset {
  uint32_t link = no_link;
  double level = INFINITY;
};
Onset find_onset(const ClassificationContext& context, std::span<const Finding> findings, uint32_t first_mismatch);

// Sets the kind, side, ranks and scale factor of `root_cause`.
void resolve_kind_and_ranks(const ClassificationContext& context, std::span<const Finding> findings,
                            RootCause& root_cause);

// Removes the root causes that match an `accept` rule, and suppresses the mismatches that follow from them.
void accept_known_differences(const Match& match, const std::function<bool(uint32_t)>& is_from_audit,
                              Classification& classification);

// Derives the status of each row from the statuses of its slots.
std::vector<RowVerdict> classify_rows(const Match& match, std::span<const SlotVerdict> slots,
                                      std::span<const RootCause> root_causes);

}  // namespace rankdiff
