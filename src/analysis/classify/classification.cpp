#include "rankdiff/analysis/classify/classification.hpp"

#include <algorithm>

#include "analysis/classify/root_cause.hpp"
#include "analysis/classify/suppressions.hpp"
#include "rankdiff/analysis/classify/diagnosis.hpp"

namespace rankdiff {
namespace {
using Stage = Suppression::Stage;

SlotVerdict make_measured_verdict(const Measurement& measurement) {
  using enum Measurement::Result;
  return {measurement.result == agrees     ? Status::pass
          : measurement.result == unpaired ? Status::unmatched
                                           : Status::unjudged,
          measurement.reason};
}

SlotVerdict make_suppressed_verdict(const Suppression& suppression) {
  return {.status = suppression.status, .reason = suppression.reason, .is_suppressed = true};
}

SlotVerdict make_finding_verdict(Status status, const Finding& finding) {
  return {status, finding.kind, finding.side, false, finding.faulty_ranks, finding.violation};
}

// Removes the findings that are suppressed regardless of their consumers, and sets their `slots`.
void apply_immediate_suppressions(const ClassificationContext& context, std::vector<Finding>& findings,
                                  std::vector<SlotVerdict>& slots) {
  for (size_t i = 0; i < findings.size(); ++i) {
    const Suppression* suppression =
        findings[i].exists() ? find_suppression(Stage::immediate, context, context.match.links[i], findings[i])
                             : nullptr;
    if (suppression == nullptr) continue;
    slots[i] = make_suppressed_verdict(*suppression);
    findings[i] = {};
  }
}

SlotVerdict classify_finding(const ClassificationContext& context, const Link& link, const Finding& finding,
                             const ConsumerStatus& consumer_status) {
  // Unreduced partial sums make the consumers' replicas differ, even if each replica is within tolerance.
  const bool has_diverging_replicas =
      context.get_measurement(link).agrees_as_partial_sums && consumer_status.has_inexact_replicas;
  switch (is_persistent_mismatch(context, consumer_status) || has_diverging_replicas
              ? Decision::error
              : decide_finding(finding.confidence, consumer_status)) {
    case Decision::error:
      return make_finding_verdict(Status::error, finding);
    case Decision::warning:
      return make_finding_verdict(Status::warning, finding);
    case Decision::contained:
      return make_suppressed_verdict(*find_suppression(Stage::if_consumers_agree, context, link, finding));
    case Decision::unconfirmed:
      break;
  }
  const Suppression* suppression = find_suppression(Stage::if_no_consumer_differs, context, link, finding);
  return suppression != nullptr ? make_suppressed_verdict(*suppression)
                                : SlotVerdict{Status::unjudged, Reason::unconfirmed};
}

// Without values, a fused module cannot be distinguished from a missing one, so only the structure is compared.
std::vector<RootCause> find_structure_root_cause(const ClassificationContext& context) {
  const Match& match = context.match;
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    if (!context.lacks_counterpart(row) || match.get_node(row)->in_experts) continue;
    const MergedNode* node = match.get_node(row);
    const auto descendants =
        std::span(node + 1, node->end - std::max(match.rows[row].target, match.rows[row].golden) - 1);
    if (std::ranges::none_of(descendants, &Node::is_module)) return {{.row = row, .kind = Reason::structure}};
  }
  return {};
}

// Errors after the first are inherited, except for independent faults: weights, constants and collectives.
std::vector<RootCause> find_root_causes(const ClassificationContext& context, std::span<const Finding> findings,
                                        std::span<const ConsumerStatus> consumer_status,
                                        std::vector<SlotVerdict>& slots) {
  const Match& match = context.match;
  std::vector<uint32_t> errors, path;
  match.visit_in_causal_order([&](uint32_t link) {
    if (slots[link].status == Status::error) errors.push_back(link);
  });
  if (errors.empty()) return {};
  const auto is_confirming_mismatch = [&](uint32_t link) {
    return !consumer_status[link].differs || findings[link].confidence == Confidence::proven;
  };
  const auto confirming_mismatch = std::ranges::find_if(errors, is_confirming_mismatch);
  std::vector<RootCause> root_causes = {trace_root_cause(
      context, findings, confirming_mismatch != errors.end() ? *confirming_mismatch : errors.back(), path)};
  const auto is_before_root_cause = [&](uint32_t link) { return match.is_before(link, root_causes[0].link); };
  // The target's flow does not pass through a module that only the golden run has, so tracing back cannot find one.
  const auto first_unmatched = std::ranges::find_if(
      errors, [&](uint32_t link) { return !match.links[link].is_paired() && !findings[link].is_from_audit; });
  if (first_unmatched != errors.end() && is_before_root_cause(*first_unmatched))
    root_causes[0] = {match.links[*first_unmatched].row, *first_unmatched, *first_unmatched, *first_unmatched};
  for (const uint32_t link : path) slots[link] = make_finding_verdict(Status::error, findings[link]);
  for (const uint32_t link : errors) {
    const int32_t row = match.links[link].row;
    if (is_before_root_cause(link) && row != root_causes[0].row) {
      // This mismatch precedes the root cause and is not on its path, so the later fault did not confirm it.
      slots[link] = {Status::unjudged, Reason::unconfirmed};
    } else if (findings[link].is_independent_fault && row != root_causes.back().row && row != root_causes[0].row) {
      root_causes.push_back({row, link, link, link, true});
    }
  }
  for (RootCause& root_cause : root_causes) resolve_kind_and_ranks(context, findings, root_cause);
  return root_causes;
}

// Once the ranks have diverged, their sum may match by chance. Only a root cause keeps the kind `missing_reduction`.
void downgrade_inherited_reasons(const Match& match, Classification& classification) {
  for (const Link& link : match.links) {
    Reason& reason = classification.slots[match.get_index(link)].reason;
    const auto is_at_link_row = [&](const RootCause& root_cause) { return root_cause.row == link.row; };
    if (reason == Reason::missing_reduction && std::ranges::none_of(classification.root_causes, is_at_link_row))
      reason = Reason::replica_mismatch;
  }
}

}  // namespace

Classification classify_links(const Match& match, const Measurements& measurements, std::span<const Audit> audits) {
  const ClassificationContext context(match, measurements);
  Classification classification{std::vector<SlotVerdict>(match.links.size())};
  std::ranges::transform(measurements.links, classification.slots.begin(), make_measured_verdict);
  std::vector<Finding> findings = collect_findings(context, audits);
  if (!context.input.rules->is_exact) apply_immediate_suppressions(context, findings, classification.slots);
  const std::vector<ConsumerStatus> consumer_status = propagate_consumer_status(context, findings);
  for (size_t i = 0; i < findings.size(); ++i) {
    if (findings[i].exists())
      classification.slots[i] = classify_finding(context, match.links[i], findings[i], consumer_status[i]);
  }
  const bool lacks_values = std::ranges::any_of(
      context.input.get_sides(), [&](Side side) { return match.get_run(side).properties.records_no_values; });
  classification.root_causes = find_root_causes(context, findings, consumer_status, classification.slots);
  if (classification.root_causes.empty() && lacks_values)
    classification.root_causes = find_structure_root_cause(context);
  accept_known_differences(match, [&](uint32_t link) { return findings[link].is_from_audit; }, classification);
  downgrade_inherited_reasons(match, classification);
  classification.rows = classify_rows(match, classification.slots, classification.root_causes);
  for (RootCause& root_cause : classification.root_causes) {
    const DiagnosisResult diagnosis = diagnose_root_cause(match, measurements, classification.slots, root_cause);
    root_cause.diagnosis = diagnosis.code;
    root_cause.details = diagnosis.details;
  }
  return classification;
}

}  // namespace rankdiff
