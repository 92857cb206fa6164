#include <algorithm>

#include "analysis/classify/step_checks.hpp"

namespace rankdiff {
namespace {

// Blames the ranks outside the majority, or all ranks if there is no majority.
Origin make_replica_mismatch(const std::vector<WeightVariant>& variants) {
  const auto get_rank_count = [](const WeightVariant& variant) { return variant.ranks.size(); };
  const WeightVariant& majority = *std::ranges::max_element(variants, {}, get_rank_count);
  const bool is_tie = std::ranges::count(variants, majority.ranks.size(), get_rank_count) > 1;
  const auto is_blamed = [&](const WeightVariant& variant) { return is_tie || &variant != &majority; };
  std::vector<int> blamed_ranks;
  for (const WeightVariant& variant : variants) {
    if (is_blamed(variant)) blamed_ranks.append_range(variant.ranks);
  }
  std::ranges::sort(blamed_ranks);
  // With a golden run, a work item has already found which variant is the wrong one.
  const auto error_variant = std::ranges::find_if(variants, [&](const WeightVariant& variant) {
    return is_blamed(variant) && variant.weight.node.status == Status::error;
  });
  const WeightVariant& first_minority = variants[&majority == variants.data() ? 1 : 0];
  const WeightVariant& faulty = error_variant != variants.end() ? *error_variant : first_minority;
  const WeightVariant& reference = &faulty == &majority ? first_minority : majority;
  const WeightReplica& weight = faulty.weight;
  return {.node = weight.node,
          .slot = weight.slot,
          .kind = Reason::replica_mismatch,
          .side = weight.side,
          .ranks = std::move(blamed_ranks),
          .violation = {.code = ViolationCode::replica_weights,
                        .slot = weight.slot,
                        .tensors = {make_snapshot(faulty.ranks[0], weight.value),
                                    make_snapshot(reference.ranks[0], reference.weight.value)}},
          .time = weight.time};
}

}  // namespace

std::vector<Origin> check_replica_weights(const StepData& data) {
  std::vector<Origin> findings;
  for (const std::vector<WeightVariant>& variants : data.weight_variants) {
    const auto has_same_shape = [&](const WeightVariant& variant) {
      return variant.weight.value.list == variants[0].weight.value.list;
    };
    if (variants.size() > 1 && std::ranges::all_of(variants, has_same_shape))
      findings.push_back(make_replica_mismatch(variants));
  }
  return findings;
}

// Drift is tolerated only if round-off can have caused it. It cannot while the runs have been bitwise equal, and
// afterwards it separates the weights gradually.
std::vector<Origin> check_weight_drift(const StepData& data, const StepContext& context, const StepHistory& history) {
  if (!context.follows_compared_gradients() || !data.first_drifted_weight) return {};
  const auto [last_error, second_last_error] = history.median_weight_errors;
  const double growth = data.median_weight_error / last_error, max_growth = context.thresholds.drift_jump_factor;
  // The error grows abruptly when round-off first appears, so the growth must also exceed that of the previous step.
  const bool is_jump = data.median_weight_error > 1 && last_error > 0 && growth > max_growth &&
                       growth > max_growth * last_error / second_last_error;
  if (!is_jump && !history.first_inexact_slot.empty()) return {};
  Origin origin = *data.first_drifted_weight;
  if (is_jump) origin.violation = {.code = ViolationCode::weight_drift_jump, .actual = growth};
  return {std::move(origin)};
}

std::vector<Origin> check_weight_continuity(const StepData& data, const StepContext& context,
                                            const StepHistory& history) {
  // Both distances are estimates from sketches.
  constexpr double estimate_margin = 2;
  std::vector<Origin> findings;
  for (const WeightDrift& drift : data.weight_drifts) {
    const double previous =
        context.has_previous_step ? get_or_default(history.weight_distances, drift.key, double{NAN}) : NAN;
    const double limit = std::isnan(previous) ? drift.drift_limit : estimate_margin * previous;
    if (drift.origin_index >= 0 && drift.before > limit + drift.rounding)
      findings.push_back(data.drifted_weights[drift.origin_index]);
  }
  return findings;
}

}  // namespace rankdiff
