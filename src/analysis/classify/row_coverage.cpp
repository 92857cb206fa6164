#include "analysis/classify/row_coverage.hpp"

#include <algorithm>
#include <ranges>

namespace rankdiff {
namespace {

bool is_too_wide(const LinkState& state, const RowLimits& limits) {
  return state.outcome == LinkState::Outcome::passes && std::isfinite(state.test.get_outcome(RowTest::l2).limit) &&
         std::min(state.test.get_outcome(RowTest::l2).limit, state.test.get_outcome(RowTest::slope).limit) >
             limits.max_limit &&
         state.test.get_outcome(RowTest::l2).value > 0;
}

bool has_equal_hyperparameters(const Match& match, const LinkStates& states, int32_t row) {
  auto settings = match.get_links(row) | std::views::filter([](const Link& link) {
                    return link.section == Section::setting && link.is_paired();
                  });
  return !settings.empty() && std::ranges::all_of(settings, [&](const Link& link) {
    return states.links[match.get_index(link)].outcome == LinkState::Outcome::passes;
  });
}

void count_sensitivity(const Match& match, const Link& link, const RowErrors& errors, const LinkState& state,
                       Sensitivity& sensitivity) {
  if (link.section != Section::output || state.outcome != LinkState::Outcome::passes ||
      !is_module_call(match, link.row) || !link.get_value().is_float_tensor() ||
      std::ranges::any_of(std::views::iota(link.row + 1, match.rows[link.row].end),
                          [&](int32_t row) { return is_module_call(match, row); }) ||
      link.get_value().is_constant() || !std::isfinite(state.test.get_outcome(RowTest::l2).limit))
    return;
  const size_t direction = match.get_node(link.row)->name.backward;
  // A fault of this size exceeds the limit whichever sign the measured noise has. It also raises the standard error.
  const auto get_size = [&](RowTest test) {
    return state.test.get_outcome(test).limit + state.test.get_outcome(test).value;
  };
  sensitivity.scale[direction].add_sample(std::min(get_size(RowTest::slope), get_size(RowTest::l2)));
  if (errors.pairing != RowPairing::by_token) return;
  // A sketch has eight numbers, and one in twenty underestimates a row's error by more than this factor.
  constexpr double estimate_margin = 1.7;
  sensitivity.token[direction].add_sample(estimate_margin * state.test.typical_row_limit);
}

}  // namespace

Counters count_row_coverage(const Match& match, const RowMeasurements& measurements, const LinkStates& states,
                            std::span<SlotVerdict> slots) {
  const RowLimits& limits = match.input->rules->row_limits;
  Counters counters{.run_epsilons = measurements.run_epsilons};
  bool has_compared_outcome = false, has_compared_output = false;
  for (const Link& link : match.links) {
    const bool is_compared = is_judged(slots[match.get_index(link)].status);
    has_compared_outcome |= is_compared && is_derived_from_weight(link.section) && link.section != Section::gradient;
    has_compared_output |=
        is_compared && states.links[match.get_index(link)].is_terminal && link.section == Section::output;
  }
  FlatSet<uint64_t> compared_contents;
  for (const Link& link : match.links) {
    for (const Side side : match.input->get_sides()) {
      if (link.is_paired() && link.section > Section::setting)
        compared_contents.insert(hash_contents(link.operands[side].get_value()));
    }
  }
  for (const Link& link : match.links) {
    const LinkState& state = states.links[match.get_index(link)];
    SlotVerdict& slot = slots[match.get_index(link)];
    const bool differs_by_batching =
        slot.reason == Reason::batch_dependent && slot.is_suppressed && !state.test.passes();
    if (differs_by_batching && !has_compared_outcome && (state.is_terminal || match.get_node(link.row)->is_api()))
      slot = {Status::unjudged, Reason::unconfirmed};
    counters.unmeasured_slots += slot.reason == Reason::not_measured;
    count_sensitivity(match, link, measurements.links[match.get_index(link)]->errors, state, counters.sensitivity);
    if (link.is_ignored || link.is_placeholder || slot.reason == Reason::accepted ||
        slot.reason == Reason::shared_overflow)
      continue;
    const bool is_covered = slot.is_suppressed || (is_judged(slot.status) && !is_too_wide(state, limits));
    for (const Side side : match.input->get_sides()) {
      if (!link.operands[side].exists()) continue;
      Coverage& coverage = counters.coverage[side];
      // A tied weight is listed under each module that owns it. Two code bases may return different extras.
      const bool is_copy = !link.is_paired() && compared_contents.contains(hash_contents(link.get_value()));
      const bool is_result_of_model =
          link.section == Section::output && state.is_terminal && link.get_value().kind != ValueKind::text;
      if (is_result_of_model && (link.is_paired() || slot.reason == Reason::not_measured)) {
        coverage.outputs.add_items(
            is_judged(slot.status) || slot.is_suppressed ||
            (has_compared_output && match.is_different_code_base && slot.reason != Reason::not_measured));
      } else if ((link.section == Section::final_gradient || link.section == Section::update ||
                  link.section == Section::updated_buffer) &&
                 !is_copy) {
        // Format 1 has no buffers, and has the gradients of a step with an update only before clipping.
        const bool is_noisy = !is_covered && is_too_wide(state, limits) &&
                              (link.section == Section::update ? has_equal_hyperparameters(match, states, link.row)
                                                               : link.get_value().get_shape().size() == 1);
        counters.noisy_values += is_noisy && side == golden_side;
        if (is_noisy) continue;
        if (link.section == Section::update) coverage.updates.add_items(is_covered);
        if (link.section == Section::final_gradient && (link.is_paired() || !has_compared_outcome))
          coverage.gradients.add_items(is_covered);
        if (link.section == Section::updated_buffer && link.is_paired()) coverage.weights.add_items(is_covered);
      }
    }
  }
  for (const SamplePairs& samples : measurements.samples) {
    counters.unmatched_tokens = std::max(counters.unmatched_tokens, samples.unmatched_count);
    counters.unmatched_end_tokens = std::max(counters.unmatched_end_tokens, samples.unmatched_trailing_count);
  }
  return counters;
}

}  // namespace rankdiff
