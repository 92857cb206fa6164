#include "analysis/classify/row_link_tester.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace rankdiff {
namespace {

using Outcome = LinkState::Outcome;

double get_link_epsilon(const Link& link) {
  double epsilon = 0;
  for (const Operand& operand : link.operands)
    epsilon = std::max(epsilon, operand.exists() ? get_epsilon(operand.get_value().dtype) : 0);
  return epsilon;
}

bool has_different_dtypes(const Link& link) {
  return link.is_paired() &&
         link.operands[target_side].get_value().dtype != link.operands[golden_side].get_value().dtype;
}

const Link* find_first_float_output(const Match& match, int32_t row) {
  const auto links = match.get_links(row);
  const auto link = std::ranges::find_if(links, [](const Link& candidate) {
    return candidate.section == Section::output && candidate.is_paired() && candidate.get_value().is_float_tensor();
  });
  return link != links.end() ? &*link : nullptr;
}

void suppress(LinkState& state, Reason reason) {
  state.outcome = Outcome::untested;
  state.reason = reason;
  state.is_suppressed = true;
}

void set_failed(LinkState& state, Reason kind, FaultPattern pattern) {
  state.outcome = Outcome::fails;
  state.reason = kind;
  state.pattern = pattern;
  state.is_suppressed = false;
}

}  // namespace

void Inputs::add_failed_link(uint32_t link) {
  constexpr size_t max_link_count = 16;
  if (failed_links.size() < max_link_count && !std::ranges::contains(failed_links, link)) failed_links.push_back(link);
}

void Inputs::merge(const Inputs& other) {
  merge_errors(other);
  for (const uint32_t link : other.failed_links) add_failed_link(link);
  if (other.partial_sum != no_link) partial_sum = other.partial_sum;
}

LinkTester::LinkTester(const Match& match, const RowMeasurements& measurements, std::span<const PeerGains> peer_gains,
                       LinkStates& states)
    : match_(match),
      measurements_(measurements),
      limits_(match.input->rules->row_limits),
      peer_gains_(peer_gains),
      states_(states),
      tolerance_rules_(match.input->rules->tolerances, match.input->step) {
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    const Link* output =
        is_module_call(match, row) && !match.get_node(row)->in_backward ? find_first_float_output(match, row) : nullptr;
    if (output == nullptr) continue;
    auto& [module_count, different_count] = dtype_counts_[match.get_node(row)->type];
    ++module_count;
    different_count += has_different_dtypes(*output);
  }
  // The chance that any of the slopes exceeds its limit by accident does not grow with their number.
  constexpr double reference_link_count = 2000;
  limits_.slope_sigmas =
      std::sqrt(std::pow(limits_.slope_sigmas, 2) +
                2 * std::log(std::max(1.0, static_cast<double>(match.links.size()) / reference_link_count)));
  is_training_ = std::ranges::any_of(
      match.links, [](const Link& link) { return is_derived_from_weight(link.section) && link.is_paired(); });
}

void LinkTester::compare_scalars(const Link& link, LinkState& state) const {
  const auto get_hashes = [&](Side side) {
    std::vector<uint64_t> hashes;
    for (const Member& member : link.operands[side].get_members()) {
      if (member.value != nullptr)
        hashes.push_back(combine_hashes(std::bit_cast<uint64_t>(member.value->stats.max), member.value->detail,
                                        member.value->is_tensor()));
    }
    std::ranges::sort(hashes);
    hashes.erase(std::ranges::unique(hashes).begin(), hashes.end());
    return hashes;
  };
  if (get_hashes(target_side) != get_hashes(golden_side)) return suppress(state, Reason::setting);
  state.outcome = Outcome::passes;
  state.reason = Reason::equal;
}

LinkState* LinkTester::begin_test(const Link& link) {
  states_.order.push_back(match_.get_index(link));
  LinkState& state = get_state(link);
  const auto is_unmeasured = [](const Operand& operand) {
    return operand.exists() && operand.get_value().kind == ValueKind::unmeasured;
  };
  if (link.is_ignored) {
    state.reason = Reason::ignored;
  } else if (std::ranges::any_of(link.operands, is_unmeasured)) {
    state.reason = Reason::not_measured;
  } else if (!match_.input->has_golden()) {
    state.outcome = link.get_value().is_tensor() ? Outcome::passes : Outcome::untested;
    state.reason = link.get_value().is_tensor() ? Reason::consistent : Reason::no_statistics;
  } else if (!link.is_paired()) {
    state.reason = link.is_placeholder ? Reason::fused : Reason::no_partner;
  } else if (!link.operands[target_side].get_value().is_tensor() ||
             !link.operands[golden_side].get_value().is_tensor()) {
    compare_scalars(link, state);
  } else if (const RowMeasurement& measurement = get_measurement(link);
             measurement.errors.pairing != RowPairing::none) {
    return &state;
  } else if (measurement.statistics[target_side].element_count + measurement.statistics[golden_side].element_count ==
             0) {
    state.outcome = Outcome::passes;
    state.reason = Reason::equal;
  } else {
    state.reason = measurement.depends_on_batching ? Reason::batch_dependent : Reason::sizes_differ;
  }
  return nullptr;
}

std::optional<ErrorProfile> LinkTester::finish_test(const Link& link, RowTestResult test, const Inputs& inputs) {
  const RowMeasurement& measurement = get_measurement(link);
  const RowErrors& errors = measurement.errors;
  const Rules& rules = *match_.input->rules;
  RowTestResult::Outcome& l2 = test.outcomes[std::to_underlying(RowTest::l2)];
  const SlotRule* rule = tolerance_rules_.find(*match_.get_node(link.row), link.name);
  if (rule != nullptr || rules.is_exact) {
    test.outcomes = {{{errors.relative_l2 + std::sqrt(errors.unmatched_energy), rules.is_exact ? 0 : rule->tolerance}}};
    test.limit_source = LimitSource::rule;
  } else if (const double baseline_limit = rules.round_off.baseline_factor * measurement.baseline_error;
             baseline_limit > l2.limit) {
    for (RowTestResult::Outcome& outcome : test.outcomes | std::views::drop(1))
      outcome.limit *= baseline_limit / l2.limit;
    test.typical_row_limit *= baseline_limit / l2.limit;
    l2.limit = baseline_limit;
    test.limit_source = LimitSource::baseline;
  }
  LinkState& state = get_state(link);
  ErrorProfile profile = std::exchange(test.profile, {});
  state.test = std::move(test);
  state.failed_inputs = inputs.failed_links;
  state.partial_sum = inputs.partial_sum;
  const bool is_reordered = errors.is_by_norms || errors.pairing == RowPairing::by_statistics;
  if (errors.non_finite_counts[target_side] + errors.non_finite_counts[golden_side] > 0) {
    // An overflow in a scaled backward pass only skips the step. The self-checks decide whether both runs had one.
    suppress(state, Reason::shared_overflow);
    return inputs.profile;
  }
  if (!state.test.passes()) {
    set_failed(state, Reason::value, link.get_value().is_float_tensor() ? FaultPattern::noise : FaultPattern::integers);
    return inputs.profile;
  }
  state.outcome = Outcome::passes;
  state.reason = errors.pairing == RowPairing::by_statistics ? Reason::within_tolerance
                 : is_reordered                              ? Reason::reordered
                                                             : Reason::sketches_agree;
  // Norms alone show only a small part of an error.
  if (is_reordered) profile.merge(inputs.profile);
  if (is_reordered) profile.l2 = profile.total_l2 = std::max(profile.total_l2, make_computation(link, 0).rounding);
  return profile;
}

Computation LinkTester::make_computation(const Link& link, double gain) const {
  const bool is_fp8 = get_link_epsilon(link) > get_epsilon(DType::bfloat16);
  const double epsilon = std::max(measurements_.epsilon, is_fp8 ? 0 : get_link_epsilon(link));
  return {.gain = gain,
          .slope_gain = limits_.slope_gain,
          .rounding = std::max(limits_.rounding * epsilon, limits_.accumulation * get_epsilon(DType::float32)),
          .epsilon = epsilon,
          .storage_error = is_fp8 ? get_link_epsilon(link) : 0};
}

// The fraction of the elements that round-off moves across a jump is about the forward error, and at least one element.
double LinkTester::compute_flip_error(const Link& link, double forward_error) const {
  const double element_count = std::max(get_measurement(link).statistics[golden_side].element_count, 1.0);
  return forward_error > 0 ? limits_.flip_factor * std::sqrt(forward_error + 1 / element_count) : 0;
}

RowTestResult LinkTester::test_tensor(const Link& link, const Inputs& inputs, const Site& site) const {
  const RowMeasurement& measurement = get_measurement(link);
  Computation computation = make_computation(link, site.is_linear     ? limits_.linear_gain
                                                   : site.is_backward ? limits_.backward_gain
                                                                      : limits_.forward_gain);
  const double noise = std::hypot(inputs.profile.l2, computation.rounding);
  if (!link.get_value().is_float_tensor()) {
    const Rules& rules = *match_.input->rules;
    const bool describes_tokens =
        rules.token_masks.matches(get_text(link.name)) || rules.token_positions.matches(get_text(link.name));
    const bool may_select = link.section == Section::output ? site.traits.has_float_input || site.follows_children
                                                            : site.follows_children && !describes_tokens;
    return test_selection(measurement, inputs.profile, may_select ? noise : 0, limits_);
  }
  if (site.is_from_outside)
    computation = {.gain = 2,
                   .rounding = std::max(get_link_epsilon(link), limits_.accumulation * get_epsilon(DType::float32)),
                   .epsilon = 4 * get_link_epsilon(link)};
  if (site.is_linear) {
    computation.slope_gain = 1;
    computation.mixes_rows = measurement.errors.pairing != RowPairing::by_token;
  }
  if (site.is_backward && site.is_non_smooth) computation.flip_error = compute_flip_error(link, inputs.forward_error);
  computation.outlier_count = inputs.profile.unmatched_count;
  if (site.has_hidden_selection && computation.outlier_count == 0 && inputs.profile.l2 > 0)
    computation.outlier_count =
        static_cast<int64_t>(2 * limits_.tie_factor * noise * static_cast<double>(measurement.errors.rows.size()));
  // Statistics and single numbers are sums, which may cancel.
  if (measurement.errors.rows.size() == 1) computation.gain = limits_.backward_gain;
  computation.row_gain = limits_.row_factor * computation.gain;
  computation.has_cancelling_rows = site.is_backward;
  // A product with a large activation makes a small, noisy gradient a large one. Only its own input row tells that.
  const bool has_identified_rows =
      measurement.errors.pairing == RowPairing::by_token || measurement.errors.pairing == RowPairing::by_sample;
  if (site.is_backward && !site.is_linear && !has_identified_rows) computation.row_gain = INFINITY;
  if (!peer_gains_.empty()) apply_peer_gains(peer_gains_[match_.get_index(link)], limits_, site.is_linear, computation);
  // One token's gradient may lie near the null space of a weight.
  if (site.is_backward && site.is_linear)
    computation.row_gain =
        std::max(computation.row_gain, limits_.peer_range * limits_.row_factor * limits_.linear_gain);
  // A module's own backward code may cancel in one layer alone, as a saturated softmax does. That leaves the slope.
  if (site.is_backward && site.follows_children && !site.is_linear) {
    computation.gain =
        std::max(computation.gain, std::min(limits_.peer_range * limits_.backward_gain, limits_.max_drift / noise));
    computation.row_gain = std::max(computation.row_gain, limits_.row_factor * computation.gain);
  }
  return test_rows(measurement, inputs.profile, computation, limits_);
}

// Returns true if `link` is the input that identifies the samples, and the runs' samples differ.
bool LinkTester::check_samples(const Link& link) {
  const SamplePairs* samples = get_measurement(link).samples;
  if (samples == nullptr || samples->data_link == no_link ||
      &get_measurement(link) != measurements_.links[samples->data_link].get())
    return false;
  // In inference, a sample that only one run takes leaves the others as they are. A missing rank takes its samples
  // with it.
  if (samples->unmatched_count == 0 || !is_training_ || match_.get_run(target_side).graph.is_partial ||
      match_.get_run(golden_side).graph.is_partial) {
    if (samples->different_count == 0 || !get_state(link).fails()) return false;
  }
  set_failed(get_state(link), Reason::input, FaultPattern::samples);
  return true;
}

// Runs of different precisions differ in most modules of a class. A single such module is a fault.
void LinkTester::check_dtype(const Link& link, const Site& site) {
  if (site.is_backward || !site.traits.is_same_code || !has_different_dtypes(link) ||
      find_first_float_output(match_, link.row) != &link)
    return;
  const auto [module_count, different_count] = dtype_counts_.at(match_.get_node(link.row)->type);
  const auto is_cause = [](const Link& other) {
    return other.section == Section::input && other.get_value().is_float_tensor() && has_different_dtypes(other);
  };
  const bool are_most_equal =
      2 * different_count <= module_count && match_.get_run(target_side).properties.max_epsilon > 0;
  if (!are_most_equal || !site.traits.has_weights ||
      (std::ranges::any_of(match_.get_links(link.row), is_cause) && different_count > 1))
    return;
  set_failed(get_state(link), Reason::dtype, FaultPattern::noise);
  get_state(link).is_proof = true;
}

// Decides about a result that has no errors to test.
void LinkTester::settle_untested(const Link& link, const Site& site) {
  LinkState& state = get_state(link);
  const RowMeasurement& measurement = get_measurement(link);
  const bool is_unaligned = state.reason == Reason::sizes_differ || state.reason == Reason::batch_dependent;
  const bool has_same_batches =
      measurement.samples != nullptr && measurement.samples->is_in_order && match_.input->has_equal_layouts();
  if (is_unaligned && site.is_model_output && site.traits.is_same_code && has_same_batches) {
    set_failed(state, Reason::structure, FaultPattern::shape);
  } else if (state.reason == Reason::setting && site.is_model_output && has_same_batches) {
    set_failed(state, Reason::value, FaultPattern::integers);
  } else if (is_unaligned) {
    state.is_suppressed = !site.is_model_output || is_training_;
  }
}

std::optional<ErrorProfile> LinkTester::test_computed_value(const Link& link, const Inputs& inputs, const Site& site) {
  const uint32_t index = match_.get_index(link);
  const RowMeasurement& measurement = get_measurement(link);
  LinkState& state = get_state(link);
  std::optional<ErrorProfile> profile;
  if (begin_test(link) == nullptr) {
    settle_untested(link, site);
    check_samples(link);
    state.failed_inputs = inputs.failed_links;
  } else if (const auto first = first_links_.find(&measurement); first != first_links_.end()) {
    state = states_.links[first->second.link];
    state.failed_inputs.assign(state.fails(), first->second.link);
    state.is_proof = false;
    profile = first->second.profile;
  } else {
    profile = finish_test(link, test_tensor(link, inputs, site), inputs);
    const bool has_token_rows =
        measurement.errors.pairing == RowPairing::by_token || measurement.errors.pairing == RowPairing::by_value;
    const bool is_loss =
        is_training_ && link.get_value().is_float_tensor() && link.get_value().get_element_count() == 1;
    if (check_samples(link)) {
      state.is_proof = true;
    } else if (state.fails() && (measurement.depends_on_batching ||
                                 (is_loss && state.failed_inputs.empty() && !match_.input->rules->is_exact &&
                                  (site.is_model_output || site.is_backward)))) {
      // How a loss is normalized is decided by its outcome.
      suppress(state, Reason::batch_dependent);
      state.is_suppressed = is_training_ || !site.is_model_output;
      profile.reset();
    } else if (state.fails() && !has_token_rows && measurement.samples->has_padding &&
               link.get_value().get_shape().size() > 2 && inputs.failed_links.empty()) {
      suppress(state, Reason::padding);
      profile.reset();
    } else if (state.fails() && link.section == Section::output && site.traits.is_same_code) {
      // A module that has weights is part of the model, whatever becomes of its output.
      state.is_proof = site.traits.has_weights || state.failed_inputs.empty();
    }
    first_links_[&measurement] = {index, profile};
  }
  if (link.section == Section::output && state.outcome == Outcome::passes) check_dtype(link, site);
  state.is_terminal = site.is_model_output;
  state.is_proof |= state.fails() && (state.is_terminal || match_.input->rules->is_exact);
  state.is_contained &= !state.is_proof;
  return profile;
}

std::optional<ErrorProfile> LinkTester::test_stored_value(const Link& link, const CallTraits& traits) {
  LinkState& state = get_state(link);
  const bool is_weight = link.section == Section::parameter;
  if (begin_test(link) == nullptr) {
    const bool is_missing =
        state.reason == Reason::no_partner && match_.input->has_golden() && !match_.get_node(link.row)->in_experts;
    if (is_weight && (is_missing || state.reason == Reason::sizes_differ))
      set_failed(state, Reason::structure, is_missing ? FaultPattern::one_run_only : FaultPattern::shape);
    state.is_suppressed |= state.reason == Reason::sizes_differ;
    return std::nullopt;
  }
  const RowMeasurement& measurement = get_measurement(link);
  RowTestResult test;
  if (link.get_value().is_float_tensor()) {
    // Equal weights differ only by the round-off of their sketches, or by a cast.
    const double epsilon = has_different_dtypes(link) ? get_link_epsilon(link) : 0;
    Computation computation = {.gain = 1,
                               .row_gain = limits_.row_factor,
                               .rounding = std::max(epsilon, limits_.accumulation * get_epsilon(DType::float32)),
                               .epsilon = epsilon,
                               .extra_slope = epsilon};
    test = test_rows(measurement, {}, computation, limits_);
    // A vector that starts at zero is small against what it is added to.
    if (is_weight && link.get_value().get_shape().size() == 1) {
      computation.reference_norm = traits.output_rms * std::sqrt(measurement.statistics[golden_side].element_count);
      if (std::isfinite(computation.reference_norm))
        test.profile = test_rows(measurement, {}, computation, limits_).profile;
    }
    test.profile.worst_row = test.profile.worst_foreign_row = 0;
  } else {
    test = test_selection(measurement, {}, 0, limits_);
  }
  ErrorProfile measured = test.profile;
  std::optional<ErrorProfile> profile = finish_test(link, std::move(test), {});
  if (!state.fails()) return measurement.errors.pairing == RowPairing::by_statistics ? measured : profile;
  // After an update the values have drifted. The step's check compares that with what the update explains.
  const bool follows_update = match_.input->step > 0 || match_.get_node(link.row)->segment > 0;
  if (follows_update && !match_.input->rules->is_exact && link.get_value().is_float_tensor() &&
      (traits.is_same_code || measurement.errors.relative_l2 < limits_.max_drift ||
       link.get_value().get_shape().size() == 1)) {
    state.outcome = Outcome::passes;
    state.reason = Reason::drift;
    state.is_suppressed = true;
    return measured;
  }
  state.reason = Reason::parameter;
  state.is_proof = state.is_independent = traits.is_same_code || match_.get_node(link.row)->is_uncalled;
  return profile;
}

void LinkTester::test_side_value(const Link& link) {
  const MergedNode& node = *match_.get_node(link.row);
  LinkState& state = get_state(link);
  if (begin_test(link) == nullptr) {
    const bool is_checked_alone =
        (node.communicates || node.is_recomputed) && state.reason != Reason::ignored && link.get_value().is_tensor();
    if (is_checked_alone && link.is_paired()) {
      state.outcome = Outcome::passes;
      state.reason = Reason::consistent;
    }
    state.is_suppressed |= state.reason == Reason::sizes_differ || state.reason == Reason::batch_dependent;
    return;
  }
  // The loss that a backward pass starts from may be scaled in any way that the reduced gradients bear out.
  Computation computation = make_computation(link, limits_.backward_gain);
  finish_test(link, test_rows(get_measurement(link), {}, computation, limits_), {});
  if (state.fails() && !match_.input->rules->is_exact) suppress(state, Reason::batch_dependent);
}

void LinkTester::contain_failure(uint32_t link, double consumer_error) {
  LinkState& state = states_.links[link];
  const RowErrors& errors = measurements_.links[link]->errors;
  const bool has_size = errors.pairing != RowPairing::none && match_.links[link].get_value().is_float_tensor();
  if (!state.fails() || state.is_proof ||
      (has_size &&
       consumer_error > limits_.contained_ratio * (errors.relative_l2 + std::sqrt(errors.unmatched_energy))))
    return;
  state.is_contained = true;
  if (const auto first = first_links_.find(measurements_.links[link].get());
      first != first_links_.end() && !states_.links[first->second.link].is_proof)
    states_.links[first->second.link].is_contained = true;
}

bool LinkTester::is_undeclared_partial_sum(uint32_t link) const {
  const RowMeasurement& measurement = *measurements_.links[link];
  return states_.links[link].outcome == Outcome::passes && match_.links[link].is_paired() &&
         !match_.links[link].get_value().declared_partial && measurement.arrangements[target_side].inner == Join::sum &&
         measurement.arrangements[golden_side].inner != Join::sum;
}

uint32_t LinkTester::find_partial_sum(uint32_t link) const {
  if (is_parameter_shaped(match_.links[link].section) || !is_undeclared_partial_sum(link)) return no_link;
  const auto first = first_links_.find(measurements_.links[link].get());
  return first != first_links_.end() ? first->second.link : link;
}

}  // namespace rankdiff
