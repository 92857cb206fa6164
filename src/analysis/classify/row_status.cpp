#include <algorithm>

#include "analysis/classify/root_cause.hpp"

namespace rankdiff {
namespace {

void merge_worse_status(RowVerdict& row, Status status, Reason reason) {
  const bool is_more_specific =
      status == row.status && (row.reason == Reason::no_data || has_higher_reason_priority(reason, row.reason));
  if (!has_higher_status_priority(status, row.status) && !is_more_specific) return;
  row.status = status;
  row.reason = reason;
}

RowVerdict classify_call(const Match& match, std::span<const SlotVerdict> slots, int32_t index) {
  const RowLinks& links = match.row_links[index];
  RowVerdict row;
  if (match.input->has_golden() && (!match.rows[index].is_paired() || links.is_fused))
    row = {Status::unmatched, links.is_fused ? Reason::fused : Reason::no_partner};
  const SlotVerdict* unjudged_result = nullptr;
  bool has_judged_result = false;
  for (uint32_t i = links.first; i < links.end; ++i) {
    const SlotVerdict& slot = slots[i];
    if (slot.status != Status::unmatched) merge_worse_status(row, slot.status, slot.reason);
    if (slot.status == Status::unmatched && slot.is_suppressed && row.status == Status::unmatched)
      row.reason = slot.reason;
    if (slot.status == Status::error && is_empty(row.faulty_ranks) && slot.side == target_side)
      row.faulty_ranks = slot.faulty_ranks;
    if (!is_result(match.links[i].section) || !match.links[i].get_value().is_tensor()) continue;
    has_judged_result |= slot.status == Status::pass;
    if (slot.status == Status::unjudged &&
        (unjudged_result == nullptr || slot.is_suppressed || slot.reason == Reason::unconfirmed))
      unjudged_result = &slot;
  }
  // Matching inputs are not sufficient: if a result differs, or no result was compared, the call is unjudged.
  if (row.status == Status::pass && unjudged_result != nullptr &&
      (!has_judged_result || unjudged_result->is_suppressed || unjudged_result->reason == Reason::unconfirmed))
    row = {Status::unjudged, unjudged_result->reason};
  return row;
}

}  // namespace

std::vector<RowVerdict> classify_rows(const Match& match, std::span<const SlotVerdict> slots,
                                      std::span<const RootCause> root_causes) {
  std::vector<RowVerdict> rows(match.rows.size());
  for (int32_t row = 0; row < std::ssize(rows); ++row) {
    if (match.get_node(row) != nullptr) rows[row] = classify_call(match, slots, row);
  }
  for (const RootCause& root_cause : root_causes) {
    const bool has_target_ranks = root_cause.side == target_side;
    rows[root_cause.row] = {Status::error, root_cause.kind, Cause::origin,
                            has_target_ranks ? intern_rank_list(root_cause.ranks) : Symbol{}};
  }
  for (int32_t index = 0; index < std::ssize(rows); ++index) {
    RowVerdict& row = rows[index];
    if (match.get_node(index) == nullptr) {
      row = {Status::unmatched, Reason::no_partner};
      for (int32_t child = index + 1; child < match.rows[index].end; ++child)
        merge_worse_status(row, rows[child].status, rows[child].reason);
    }
    if (row.status == Status::error && row.cause == Cause::none) row.cause = Cause::inherited;
  }
  return rows;
}

}  // namespace rankdiff
