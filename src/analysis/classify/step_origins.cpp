#include <algorithm>

#include "analysis/classify/step_checks.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

struct OriginCandidate {
  Origin origin;
  int64_t work_item_row = 0;     // the first row of its work item, which identifies that
  bool needs_amendment = false;  // its row was written with another status or reason
};

OriginCandidate make_origin_candidate(const StepData& data, Origin origin, bool needs_amendment) {
  const int64_t work_item_row = std::ranges::upper_bound(data.first_rows, origin.node.row)[-1];
  return {std::move(origin), work_item_row, needs_amendment};
}

// A row has one origin. `finding` replaces the evidence of an existing one if its kind takes precedence.
void merge_step_finding(const StepData& data, Origin finding, std::vector<OriginCandidate>& candidates) {
  if (finding.side == golden_side) finding.ranks.clear();  // an origin lists ranks of the target only
  const auto existing = std::ranges::find(candidates, finding.node.row,
                                          [](const OriginCandidate& candidate) { return candidate.origin.node.row; });
  if (existing == candidates.end()) {
    candidates.push_back(make_origin_candidate(data, std::move(finding), true));
    return;
  }
  Origin& origin = existing->origin;
  if (!has_higher_reason_priority(finding.kind, origin.kind) || finding.side != origin.side) return;
  origin.kind = finding.kind;
  origin.explanation = std::move(finding.explanation);
  origin.diagnosis = finding.diagnosis;
  origin.violation = finding.violation;
  if (finding.ranks.size() < origin.ranks.size()) origin.ranks = std::move(finding.ranks);
  existing->needs_amendment = true;
}

// Within a work item, rows are in causal order. Among the first origins of all work items, moves to the front the
// earliest one that no other must precede.
void sort_origin_candidates(std::vector<OriginCandidate>& candidates, std::span<const Rendezvous> rendezvous) {
  std::ranges::stable_sort(candidates, {}, [](const OriginCandidate& candidate) {
    // As an unsigned number, after_micro_batches sorts last.
    return std::tuple(static_cast<uint32_t>(candidate.origin.node.micro_step), candidate.work_item_row,
                      candidate.origin.node.row);
  });
  // Only a weight that was wrong from the start of the step precedes the origin that a whole step's flow leads to.
  const auto is_first = [](const OriginCandidate& candidate) { return candidate.origin.is_first_in_step; };
  if (const auto first = std::ranges::find_if(candidates, is_first); first != candidates.end()) {
    const auto is_earlier_weight = [&](const OriginCandidate& candidate) {
      return candidate.needs_amendment &&
             (candidate.origin.kind == Reason::parameter || candidate.origin.diagnosis == Diagnosis::spike) &&
             candidate.origin.node.row <= first->origin.node.row;
    };
    const auto weight = std::ranges::find_if(candidates, is_earlier_weight);
    std::rotate(candidates.begin(), weight != candidates.end() ? weight : first,
                (weight != candidates.end() ? weight : first) + 1);
    return;
  }
  std::vector<Event> events;
  std::vector<size_t> candidate_indices;  // by event
  std::set<int64_t> seen_work_items;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Origin& origin = candidates[i].origin;
    if (!seen_work_items.insert(candidates[i].work_item_row).second || (i > 0 && origin.aggregates_micro_batches))
      continue;
    events.push_back({origin.ranks, origin.time});
    candidate_indices.push_back(i);
  }
  if (events.size() < 2) return;
  const std::vector<bool> is_preceded = find_preceded_events(events, rendezvous);
  const size_t first_event = std::ranges::find(is_preceded, false) - is_preceded.begin();
  if (first_event == is_preceded.size()) return;
  const auto first = candidates.begin() + static_cast<ptrdiff_t>(candidate_indices[first_event]);
  std::rotate(candidates.begin(), first, first + 1);
}

// Attributes `step_origin` to an optimizer update if it is a weight, or a call of the optimizer. Requires that no
// earlier step had an origin, so that the gradients agreed.
void attribute_to_update(const StepData& data, const StepContext& context, bool starts_in_optimizer,
                         StepOrigin& step_origin) {
  Origin& origin = step_origin.origin;
  if (origin.kind == Reason::parameter && !origin.aggregates_micro_batches && context.follows_compared_gradients()) {
    step_origin.update_evidence = UpdateEvidence::next_step_weights;
    step_origin.step = context.step - 1;
  } else {
    const auto weight = data.weight_names.find(origin.weight_fingerprint);
    if (weight == data.weight_names.end() || has_higher_reason_priority(origin.kind, Reason::update) ||
        !starts_in_optimizer)
      return;
    step_origin.update_evidence = UpdateEvidence::optimizer_call;
    step_origin.weight_slot = weight->second.slot;
    origin.node.module = weight->second.module;
  }
  origin.kind = Reason::update;
  origin.node.micro_step = after_micro_batches;
  origin.node.direction = Direction::backward;
}

}  // namespace

void resolve_origins(const StepData& data, const StepContext& context, const StepHistory& history,
                     std::vector<Origin> findings, StepResult& result) {
  std::vector<OriginCandidate> candidates;
  candidates.reserve(data.origins.size());
  for (const Origin& origin : data.origins) candidates.push_back(make_origin_candidate(data, origin, false));
  for (Origin& finding : findings) merge_step_finding(data, std::move(finding), candidates);
  if (candidates.empty()) return;
  sort_origin_candidates(candidates, data.rendezvous);

  // After a faulty step the weights differ, and so does every tensor. Only a scalar argument can be a new fault.
  const bool follows_fault = history.origin_count > history.spike_count;
  const bool starts_in_optimizer = candidates[0].origin.weight_fingerprint != 0;
  for (OriginCandidate& candidate : candidates) {
    StepOrigin step_origin{std::move(candidate.origin), context.step};
    if (!follows_fault) attribute_to_update(data, context, starts_in_optimizer, step_origin);
    const Origin& origin = step_origin.origin;
    const bool is_inherited =
        (follows_fault && (origin.kind != Reason::argument || origin.weight_fingerprint != 0)) ||
        (origin.aggregates_micro_batches && candidate.work_item_row != candidates[0].work_item_row);
    if (is_inherited || candidate.needs_amendment || step_origin.update_evidence != UpdateEvidence::none) {
      const NodeAmendment amendment{origin.node.row, Status::error, is_inherited ? Cause::inherited : Cause::origin,
                                    origin.kind, intern(format_ranges(origin.ranks))};
      result.amendments.push_back({origin.node, amendment, origin.ranks});
    }
    if (!is_inherited) result.origins.push_back(std::move(step_origin));
  }
}

}  // namespace rankdiff
