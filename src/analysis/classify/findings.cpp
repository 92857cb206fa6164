#include "analysis/classify/findings.hpp"

#include <algorithm>

#include "rankdiff/trace/stack.hpp"

namespace rankdiff {
namespace {
using enum Confidence;

Confidence get_higher_confidence(Confidence a, Confidence b) {
  constexpr std::array order = {proven, end_result, marginal, presumed, suspected, possible, hint, none};
  return std::ranges::find(order, a) < std::ranges::find(order, b) ? a : b;
}

// A wrong floating-point argument, such as an epsilon or a scale, is a fault even if round-off hides its effect.
// Integers and flags are often offsets, sizes and switches that depend on the parallel layout.
Confidence get_argument_confidence(const ClassificationContext& context, const Link& link) {
  const Value &target = link.operands[target_side].get_value(), &golden = link.operands[golden_side].get_value();
  if (!context.get_node(link).is_api() || context.get_node(link).communicates || link.section != Section::input ||
      target.is_tensor() || golden.is_tensor() || !context.has_agreeing_inputs(link.row))
    return possible;
  const bool is_same_code = context.is_same_code(link.row);
  const bool is_same_function = context.get_node(link).name.stem == context.match.get_node(link, golden_side).name.stem;
  if (target.kind == ValueKind::real && golden.kind == ValueKind::real)
    return is_same_code || (is_same_function && context.has_agreeing_outputs(link.row)) ? proven : possible;
  return is_same_code && context.has_equal_layouts && context.has_agreeing_outputs(link.row) ? marginal : possible;
}

// Different parallel layouts compute the same result with different API calls, so a mismatch in one proves little.
Confidence get_api_call_confidence(const ClassificationContext& context, const Link& link) {
  const MergedNode& node = context.get_node(link);
  if (context.is_end_result(link)) return context.get_measurement(link).is_marginal ? marginal : end_result;
  if (link.section == Section::gradient) return context.get_measurement(link).is_marginal ? marginal : proven;
  // The optimizer state of a matrix follows from gradients that agreed. A vector's gradient may be pure round-off.
  if (node.in_optimizer && context.match.row_links[link.row].basis == Basis::order &&
      context.input.has_same_sharding() && link.get_value().is_float_tensor() &&
      link.get_value().get_shape().size() > 1 && !context.get_measurement(link).is_marginal &&
      !context.get_measurement(link).differs_in_size())
    return proven;
  if (!context.has_equal_layouts || link.section != Section::output || !link.get_value().is_float_tensor() ||
      node.communicates || context.get_measurement(link).is_marginal || !context.is_same_code(link.row) ||
      !context.has_agreeing_inputs(link.row))
    return possible;
  // In a dump without modules, or after the backward pass, no later module can confirm the mismatch.
  return context.is_flat || context.match.get_run(target_side).is_after_micro_batches() ? proven : suspected;
}

Confidence get_module_confidence(const ClassificationContext& context, const Link& link) {
  const Measurement& measurement = context.get_measurement(link);
  const Confidence confirmed_confidence = measurement.is_marginal ? marginal : proven;
  // If some shards or the values of later calls are missing, the module may have been paired incorrectly.
  const auto lacks_evidence = [&](Side side) {
    const auto& run = context.match.get_run(side);
    return (run.graph.is_partial && !Members(link.operands[side]).is_complete()) ||
           (run.properties.has_truncated_values && (link.section == Section::input || link.section == Section::output));
  };
  if (context.match.is_different_code_base && std::ranges::any_of(context.input.get_sides(), lacks_evidence))
    return possible;
  if (measurement.reason == Reason::checksum || measurement.has_misplaced_experts) return proven;
  if (link.section == Section::gradient) return confirmed_confidence;
  if (measurement.is_wrongly_interleaved) return possible;
  if (!link.get_value().is_float_tensor() || measurement.agrees_as_partial_sums || measurement.may_be_rerouted)
    return possible;
  if (link.section == Section::parameter) {
    // After an update, weights near zero have the relative error of their gradients, but hardly affect the output.
    const bool may_drift = context.input.step > 0 && measurement.error > measurement.tolerance;
    const bool may_be_padded = measurement.differs_in_size() && !context.has_equal_layouts;
    const bool is_same_weight = context.match.row_links[link.row].has_same_slot_names && !link.is_pooled;
    return may_drift || measurement.is_reordered ? possible
           : is_same_weight && !may_be_padded    ? confirmed_confidence
                                                 : presumed;
  }
  // An expert's token count depends on the layout, and other code may use masks and tables of different sizes.
  const bool may_differ_in_size =
      context.get_node(link).in_experts || context.match.get_node(link, golden_side).in_experts ||
      (!context.has_equal_layouts && (!context.get_node(link).name.backward || context.match.is_different_code_base));
  const bool is_sharded_differently = measurement.is_reordered || (measurement.differs_in_size() && may_differ_in_size);
  if (!is_sharded_differently && context.is_equivalent_module(link.row)) return confirmed_confidence;
  return !context.is_end_result(link) ? possible : measurement.is_marginal ? marginal : end_result;
}

Finding make_measurement_finding(const ClassificationContext& context, const Link& link) {
  const Measurement& measurement = context.get_measurement(link);
  if (!measurement.differs()) return {};
  const bool are_tensors =
      std::ranges::all_of(link.operands, [](const Operand& operand) { return operand.get_value().is_tensor(); });
  const Confidence confidence = context.input.rules->is_exact     ? proven
                                : !are_tensors                    ? get_argument_confidence(context, link)
                                : context.get_node(link).is_api() ? get_api_call_confidence(context, link)
                                                                  : get_module_confidence(context, link);
  const bool is_run_constant = !are_tensors || link.section == Section::parameter;
  return {confidence, measurement.reason,      measurement.side, confidence == proven && is_run_constant,
          false,      measurement.faulty_ranks};
}

// If both optimizers make a call from the same source line, they run the same code. If one of them makes that call on
// more weights than the other and changes them, their parameter groups or settings differ.
void add_unmatched_update_findings(const ClassificationContext& context, std::vector<Finding>& findings) {
  const Match& match = context.match;
  if (!context.input.has_golden() || !match.get_run(target_side).is_after_micro_batches() ||
      !context.input.has_same_sharding() ||
      context.input.get_layout(target_side).pp != context.input.get_layout(golden_side).pp ||
      context.input.get_layout(target_side).ep != context.input.get_layout(golden_side).ep)
    return;
  struct NodeReference {
    std::array<int, 2> call_counts{};
    std::vector<const Link*> unmatched_links;
  };
  FlatMap<uint64_t, NodeReference> sites;
  for (const Link& link : match.links) {
    const Link& weight = match.get_links(link.row)[0];
    if (!context.get_node(link).in_optimizer || link.section != Section::output || !weight.get_value().requires_grad ||
        !link.get_value().is_float_tensor() || weight.get_value().list != link.get_value().list)
      continue;
    for (const Side side : context.input.get_sides()) {
      if (!link.operands[side].exists()) continue;
      const Node& call = match.get_node(link, side);
      NodeReference& site = sites[combine_hashes(call.name.stem, intern(get_call_site(call.stack)))];
      ++site.call_counts[side];
      if (!link.is_paired() && !link.is_ignored && !are_identical(link.get_value(), weight.get_value()))
        site.unmatched_links.push_back(&link);
    }
  }
  const auto is_shared = [](const auto& entry) { return std::ranges::min(entry.second.call_counts) > 0; };
  if (std::ranges::none_of(sites, is_shared)) return;
  for (const auto& [key, site] : sites) {
    for (const Link* link : site.unmatched_links) {
      if (site.call_counts[link->get_side()] > site.call_counts[get_other_side(link->get_side())])
        findings[match.get_index(*link)] = {proven, Reason::update, link->get_side(), true};
    }
  }
}

// Merges `audit_finding` into `finding`, which keeps the kind with the higher precedence and the ranks of that kind.
void merge_audit_finding(const AuditFinding& audit_finding, Side side, const Link& link, Finding& finding) {
  using Weight = AuditFinding::Severity;
  if (link.is_ignored || (audit_finding.severity == Weight::hint && link.is_paired() &&
                          (audit_finding.kind != Reason::non_finite || !finding.exists())))
    return;
  const Confidence confidence = audit_finding.severity == Weight::hint      ? hint
                                : audit_finding.severity == Weight::suspect ? presumed
                                                                            : proven;
  const bool keeps_kind = finding.confidence != none && !has_higher_reason_priority(audit_finding.kind, finding.kind);
  finding.confidence = get_higher_confidence(finding.confidence, confidence);
  finding.is_independent_fault |= audit_finding.severity == Weight::independent_error;
  finding.is_from_audit = true;
  if (keeps_kind) return;
  finding.kind = audit_finding.kind;
  finding.side = side;
  finding.violation = audit_finding.violation.exists() ? &audit_finding.violation : nullptr;
  // The comparison with the other run may have narrowed the ranks further.
  if (side == golden_side || is_empty(finding.faulty_ranks) ||
      get_list(finding.faulty_ranks).size() >= audit_finding.ranks.size())
    finding.faulty_ranks = intern_rank_list(audit_finding.ranks);
}

}  // namespace

std::vector<Finding> collect_findings(const ClassificationContext& context, std::span<const Audit> audits) {
  const Match& match = context.match;
  std::vector<Finding> findings(match.links.size());
  for (const Link& link : match.links) findings[match.get_index(link)] = make_measurement_finding(context, link);
  for (const Side side : context.input.get_sides()) {
    for (const AuditFinding& audit_finding : audits[side].findings) {
      const uint32_t link = match.link_by_slot[side][audit_finding.slot];
      if (link != no_link) merge_audit_finding(audit_finding, side, match.links[link], findings[link]);
    }
  }
  add_unmatched_update_findings(context, findings);
  // The finding for a module that only one run has is attached to its first weight.
  // Indexed by Side: the run has an unmatched module without recorded values, which may be the missing counterpart.
  std::array<bool, 2> may_hide_counterpart{};
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    if (context.lacks_counterpart(row) && match.get_links(row).empty())
      may_hide_counterpart[match.rows[row].target == no_node] = true;
  }
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    if (!context.lacks_counterpart(row) || may_hide_counterpart[match.rows[row].target != no_node]) continue;
    const auto links = match.get_links(row);
    const auto weight = std::ranges::find(links, Section::parameter, &Link::section);
    if (weight != links.end() && !weight->is_ignored && !weight->is_paired() &&
        !findings[match.get_index(*weight)].exists())
      findings[match.get_index(*weight)] = {presumed, Reason::structure, weight->get_side()};
  }
  return findings;
}

}  // namespace rankdiff
