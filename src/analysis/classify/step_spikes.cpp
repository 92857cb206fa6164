// Tests the weights, the loss and the total gradient norm of one run against their own histories.
#include <algorithm>
#include <ranges>

#include "analysis/classify/step_checks.hpp"

namespace rankdiff {
namespace {

// A value of this step, and the range of the same value in the preceding steps.
struct HistoryTest {
  double value = NAN, min = NAN, max = NAN;
  double noise_factor = NAN;  // NaN if the history cannot support a limit

  bool rises_by(double factor) const { return value > max * factor * noise_factor; }
  bool falls_by(double factor) const { return value < min / (factor * noise_factor); }
};

// Tests `value` against `history`, then appends it. rankdiff_record/triggers.py applies the same rule in the job.
HistoryTest test_and_append(double value, int step, const Thresholds& thresholds, ValueHistory& history) {
  if (!std::isfinite(value)) return {};
  const auto is_long_enough = [&] {
    return !history.empty() && static_cast<double>(history.size()) >= thresholds.spike_min_steps;
  };
  // A history says nothing about a step that is further ahead than half of its own span.
  if (is_long_enough() && step - history.back().step > (history.back().step - history.front().step) / 2)
    history.clear();
  HistoryTest test{.value = value};
  if (is_long_enough()) {
    const auto [min, max] = std::ranges::minmax(history | std::views::transform(&HistoryEntry::value));
    // The range covers both noise and a trend. A short history underestimates it, hence the exponent.
    const double exponent = thresholds.spike_window / static_cast<double>(history.size());
    test = {value, min, max, min > 0 ? std::pow(max / min, exponent) : NAN};
  }
  history.push_back({step, value});
  if (static_cast<double>(history.size()) > thresholds.spike_window) history.erase(history.begin());
  return test;
}

struct TestedValue {
  const MonitoredValue* source = nullptr;
  HistoryTest test;
};

// `trigger` is the test that failed, and `blamed` the value whose node becomes the origin.
Origin make_spike_origin(ViolationCode code, const HistoryTest& trigger, const TestedValue& blamed) {
  const MonitoredValue& source = *blamed.source;
  return {.node = source.node,
          .slot = source.slot,
          .ranks = std::ranges::to<std::vector<int>>(get_list(source.ranks)),
          .diagnosis = Diagnosis::spike,
          .violation = {.code = code,
                        .slot = source.slot,
                        .tensors = {TensorSnapshot{.norm = blamed.test.value}, TensorSnapshot{.norm = blamed.test.max}},
                        .expected = trigger.value < trigger.min ? trigger.min : trigger.max,
                        .actual = trigger.value}};
}

}  // namespace

std::optional<Origin> check_spikes(const StepData& data, const StepContext& context, ValueHistories& histories) {
  const Thresholds& thresholds = context.thresholds;
  std::vector<TestedValue> values;
  double loss = 0, gradient_square_sum = 0;
  for (const MonitoredValue& source : data.monitored_values) {
    if (source.kind == MonitoredKind::loss) loss += source.value;
    if (source.kind == MonitoredKind::gradient) gradient_square_sum += source.value * source.value;
    const uint64_t key = combine_hashes(source.node.module, source.node.name, source.node.call, source.slot);
    values.push_back({&source, test_and_append(source.value, context.step, thresholds, histories.by_slot[key])});
  }
  const auto select_kind = [&](MonitoredKind kind) {
    return values | std::views::filter([kind](const TestedValue& value) { return value.source->kind == kind; });
  };
  auto losses = select_kind(MonitoredKind::loss), gradients = select_kind(MonitoredKind::gradient);
  const HistoryTest loss_test = test_and_append(losses.empty() ? NAN : loss, context.step, thresholds, histories.loss);
  const HistoryTest gradient_test = test_and_append(gradients.empty() ? NAN : std::sqrt(gradient_square_sum),
                                                    context.step, thresholds, histories.gradient_norm);

  for (const TestedValue& weight : select_kind(MonitoredKind::weight)) {
    if (weight.test.rises_by(thresholds.weight_spike_factor) || weight.test.falls_by(thresholds.weight_spike_factor))
      return make_spike_origin(ViolationCode::weight_spike, weight.test, weight);
  }
  // A proven fault in this step explains its loss and its gradients.
  if (!data.origins.empty()) return std::nullopt;
  const bool is_loss_spike = loss_test.rises_by(thresholds.loss_spike_factor);
  if (!is_loss_spike && !gradient_test.rises_by(thresholds.gradient_spike_factor)) return std::nullopt;
  const ViolationCode code = is_loss_spike ? ViolationCode::loss_spike : ViolationCode::gradient_spike;
  const HistoryTest& trigger = is_loss_spike ? loss_test : gradient_test;
  // Outputs and single gradients vary with the data, so they only locate a spike.
  for (const TestedValue& output : select_kind(MonitoredKind::output)) {
    if (output.test.rises_by(thresholds.loss_spike_factor)) return make_spike_origin(code, trigger, output);
  }
  if (is_loss_spike) return make_spike_origin(code, trigger, {losses.front().source, {}});
  // The first gradient of the backward pass that jumps, or else the largest one.
  const auto get_priority = [&](const TestedValue& gradient) {
    const bool jumps = gradient.test.rises_by(thresholds.gradient_spike_factor);
    return std::pair(jumps ? gradient.source->forward_row : -1, gradient.source->value);
  };
  return make_spike_origin(code, trigger, std::ranges::max(gradients, {}, get_priority));
}

}  // namespace rankdiff
