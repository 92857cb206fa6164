#include "rankdiff/analysis/classify/row_classification.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "analysis/classify/root_cause.hpp"
#include "analysis/classify/row_coverage.hpp"
#include "analysis/classify/row_states.hpp"
#include "analysis/classify/row_tables.hpp"
#include "rankdiff/analysis/classify/diagnosis.hpp"
#include "rankdiff/analysis/measure/non_finite_rows.hpp"

namespace rankdiff {
namespace {

using Outcome = LinkState::Outcome;

// A mismatch that nothing refutes stands by itself, if it began here and is the same quantity in both runs.
bool is_confirmed(const Match& match, const RowMeasurements& measurements, const LinkStates& states, uint32_t index) {
  const LinkState& state = states.links[index];
  if (!state.fails() || state.is_proof || state.is_contained) return state.fails() && state.is_proof;
  const Link& link = match.links[index];
  if (state.pattern == FaultPattern::one_run_only)
    return !link.operands[target_side].exists() && match.get_run(target_side).graph.has_modules &&
           !match.get_run(target_side).graph.is_partial;
  const RowErrors& errors = measurements.links[index]->errors;
  const auto is_open = [&](uint32_t input) { return !states.links[input].is_contained; };
  return std::ranges::none_of(state.failed_inputs, is_open) && link.get_value().is_float_tensor() &&
         errors.pairing != RowPairing::none &&
         (errors.relative_l2 < match.input->rules->row_limits.unrelated_error || link.section == Section::gradient);
}

// Follows the failed inputs back to the earliest. Marks the links on the way as errors.
uint32_t trace_first_wrong_value(const Match& match, LinkStates& states, std::span<const uint32_t> positions,
                                 uint32_t link) {
  for (;;) {
    LinkState& state = states.links[link];
    state.is_proof = true;
    state.is_contained = false;
    auto candidates = state.failed_inputs | std::views::filter([&](uint32_t input) {
                        return states.links[input].fails() &&
                               (!states.links[input].is_contained || match.links[input].row == match.links[link].row) &&
                               positions[input] < positions[link];
                      });
    if (state.is_independent || candidates.empty()) return link;
    link = std::ranges::min(candidates, {}, [&](uint32_t input) { return positions[input]; });
  }
}

// The gradient of an output that the module also uses itself, as attention weights are, comes from inside. So if the
// first inner call to fail had good inputs, that call is the cause. Returns its link, or else `link`.
uint32_t find_inner_cause(const Match& match, const LinkStates& states, std::span<const uint32_t> positions,
                          uint32_t link) {
  const int32_t row = match.links[link].row;
  const auto has_passed = [&](const Link& other) {
    return other.section == Section::input && states.links[match.get_index(other)].outcome == Outcome::passes;
  };
  if (match.links[link].section != Section::input || !match.get_node(row)->name.backward ||
      std::ranges::none_of(match.get_links(row), has_passed))
    return link;
  for (const uint32_t inner : std::span(states.order).subspan(positions[link])) {
    const LinkState& state = states.links[inner];
    if (match.links[inner].row <= row || match.links[inner].row >= match.rows[row].end || !state.fails()) continue;
    // An inner call may have returned that very output.
    if (match.links[inner].section == Section::input &&
        are_identical(match.links[inner].get_value(), match.links[link].get_value()))
      continue;
    return match.links[inner].section == Section::output && state.is_proof && state.failed_inputs.empty() ? inner
                                                                                                          : link;
  }
  return link;
}

SlotVerdict make_slot_verdict(const Link& link, const LinkState& state, bool follows_error) {
  if (state.outcome == Outcome::passes)
    return {.status = Status::pass, .reason = state.reason, .is_suppressed = state.is_suppressed};
  if (!state.fails()) {
    const bool is_unmatched = state.reason == Reason::no_partner || state.reason == Reason::fused;
    return {.status = is_unmatched ? Status::unmatched : Status::unjudged,
            .reason = state.reason,
            .is_suppressed = state.is_suppressed};
  }
  if (state.is_contained && !link.is_paired())
    return {.status = Status::unmatched, .reason = Reason::fused, .is_suppressed = true};
  if (state.is_contained) return {.status = Status::unjudged, .reason = Reason::contained, .is_suppressed = true};
  if (follows_error && (link.is_paired() || state.is_proof))
    return {Status::error, state.reason, state.side, false, intern_rank_list(state.ranks), state.violation};
  return link.is_paired() ? SlotVerdict{Status::unjudged, Reason::unconfirmed} : SlotVerdict{};
}

void find_root_causes(const Match& match, const RowMeasurements& measurements, LinkStates& states,
                      Classification& classification) {
  std::vector<uint32_t> positions(match.links.size());
  for (const auto& [position, link] : std::views::enumerate(states.order)) positions[link] = position;
  const auto confirmed = std::ranges::find_if(
      states.order, [&](uint32_t link) { return is_confirmed(match, measurements, states, link); });
  uint32_t first_error = UINT32_MAX;
  if (confirmed != states.order.end()) {
    uint32_t link =
        find_inner_cause(match, states, positions, trace_first_wrong_value(match, states, positions, *confirmed));
    // Ranks that never added their parts compute on with wrong values.
    if (const uint32_t partial_sum = states.links[link].partial_sum; partial_sum != no_link &&
                                                                     states.links[link].reason == Reason::value &&
                                                                     !is_parameter_shaped(match.links[link].section)) {
      link = partial_sum;
      while (states.links[link].partial_sum != no_link && positions[states.links[link].partial_sum] < positions[link])
        link = states.links[link].partial_sum;
      states.links[link] = {.outcome = Outcome::fails, .reason = Reason::missing_reduction, .is_proof = true};
    }
    first_error = positions[link];
    classification.root_causes.push_back(describe_root_cause(match, measurements, states, link));
  }
  constexpr size_t max_root_cause_count = 256;
  for (const uint32_t link : states.order) {
    const LinkState& state = states.links[link];
    auto& root_causes = classification.root_causes;
    if (state.fails() && state.is_independent && positions[link] > first_error &&
        root_causes.size() < max_root_cause_count &&
        !std::ranges::contains(root_causes, match.links[link].row, &RootCause::row))
      root_causes.push_back(describe_root_cause(match, measurements, states, link));
  }
  for (const Link& link : match.links)
    classification.slots.push_back(
        make_slot_verdict(link, states.links[match.get_index(link)], positions[match.get_index(link)] >= first_error));
}

double get_distance(const RowErrors& errors) {
  double sum = 0;
  for (const RowError& row : errors.rows) sum += row.is_finite() ? row.difference : 0;
  return std::sqrt(sum * errors.energy_unit);
}

void measure_weight_distances(const Match& match, const RowMeasurements& measurements, const LinkStates& states,
                              RowClassification& result) {
  const Rules& rules = *match.input->rules;
  const bool has_update = std::ranges::all_of(match.input->get_sides(),
                                              [&](Side side) { return match.get_run(side).properties.has_update; });
  const bool has_gradients = std::ranges::contains(match.links, Section::gradient, &Link::section);
  const auto get_key = [&](const Link& link) {
    const bool is_buffer = link.section == Section::buffer || link.section == Section::updated_buffer;
    return combine_hashes(is_buffer,
                          compute_weight_key(match.get_node(link, target_side),
                                             match.get_run(target_side).get_slot(link.locations[target_side].slot)));
  };
  FlatMap<uint64_t, size_t> indices;
  for (const uint32_t index : states.order) {
    const Link& link = match.links[index];
    const RowMeasurement& measurement = *measurements.links[index];
    if (!link.is_paired() || !link.get_value().is_float_tensor() || measurement.errors.pairing == RowPairing::none)
      continue;
    const double distance = get_distance(measurement.errors);
    const bool is_by_statistics = measurement.errors.pairing == RowPairing::by_statistics;
    if (link.section == Section::update || link.section == Section::updated_buffer) {
      const auto entry = indices.find(
          get_key(link.weight != no_link && match.links[link.weight].is_paired() ? match.links[link.weight] : link));
      if (entry == indices.end()) continue;
      WeightDistance& weight = result.weight_distances[entry->second];
      weight.after = is_by_statistics ? NAN : weight.after + distance;
      // A master copy may differ by less than a unit in the last place of the weight, and yet round differently.
      if (std::ranges::any_of(link.operands, [&](const Operand& operand) {
            return operand.get_value().dtype != match.links[weight.link].get_value().dtype;
          }))
        weight.rounding = std::max(weight.rounding, get_epsilon(match.links[weight.link].get_value().dtype) *
                                                        measurement.statistics[golden_side].stats.norm);
    }
    if ((link.section != Section::parameter && link.section != Section::buffer) ||
        states.links[index].outcome != Outcome::passes ||
        !indices.try_emplace(get_key(link), result.weight_distances.size()).second)
      continue;
    const double norm = std::sqrt(measurement.errors.energy_unit * static_cast<double>(measurement.errors.rows.size()));
    const bool is_matrix = link.get_value().get_shape().size() > 1;
    const double drift = rules.round_off.drift_per_step * match.input->step *
                         std::max(measurements.epsilon, rules.row_limits.accumulation * get_epsilon(DType::float32));
    // A vector that starts at zero may be all drift.
    result.weight_distances.push_back({index, distance,
                                       is_by_statistics || (has_gradients && !has_update) ? NAN : distance,
                                       states.links[index].test.get_outcome(RowTest::l2).limit * norm,
                                       is_matrix ? std::min(drift, rules.row_limits.max_drift) * norm : INFINITY});
    if (states.links[index].reason != Reason::drift) continue;
    RootCause& root_cause = result.drifted_weights.emplace_back(
        RootCause{match.links[index].row, index, index, index, true, false, Reason::parameter});
    root_cause.details.rows = {.relative_l2 = measurement.errors.relative_l2};
  }
}

}  // namespace

RowClassification classify_by_rows(const Match& match, std::span<const Audit> audits,
                                   const DumpDirectories& directories) {
  RowMeasurements measurements = measure_rows(match, directories);
  LinkStates states = test_links(match, measurements);
  if (!match.input->has_golden()) measure_non_finite_rows(match, directories, measurements);
  add_self_checks(match, measurements, audits, directories, states);
  RowClassification result;
  Classification& classification = result.classification;
  find_root_causes(match, measurements, states, classification);
  accept_known_differences(
      match, [&](uint32_t link) { return states.links[link].violation != nullptr; }, classification);
  result.counters = count_row_coverage(match, measurements, states, classification.slots);
  classification.rows = classify_rows(match, classification.slots, classification.root_causes);
  result.measurements = tabulate_row_measurements(match, measurements, states, classification.root_causes);
  for (RootCause& root_cause : classification.root_causes) diagnose_row_fault(match, result.measurements, root_cause);
  measure_weight_distances(match, measurements, states, result);
  return result;
}

}  // namespace rankdiff
