#include "analysis/measure/operand_comparison.hpp"

#include <algorithm>

namespace rankdiff {
namespace {
using Kind = ComparisonOutcome::Kind;

Kind get_outcome_kind(const Deviation& deviation) { return deviation.is_measured ? Kind::measured : Kind::unmeasured; }

bool have_equal_sizes(const Operand& target, const Operand& golden) {
  if (target.grid != golden.grid) return false;
  bool has_pair = false;
  for (uint32_t cell = 0; cell < target.grid.size(); ++cell) {
    const Value *target_item = target.members[cell].value, *golden_item = golden.members[cell].value;
    if (target_item == nullptr || golden_item == nullptr) continue;
    if (target_item->list != golden_item->list && target_item->get_element_count() != golden_item->get_element_count())
      return false;
    has_pair = true;
  }
  return has_pair;
}

// Compares each rank with its counterpart. This needs no placement, and identifies the faulty ranks.
void compare_by_rank(const Operand& target, const Operand& golden, const ToleranceOptions& options,
                     ComparisonOutcome& outcome) {
  bool all_checksums_agree = true, checksums_differ = false;
  const Value *previous_target = nullptr, *previous_golden = nullptr;
  bool is_faulty = false;
  for (uint32_t cell = 0; cell < target.grid.size(); ++cell) {
    const Value *target_item = target.members[cell].value, *golden_item = golden.members[cell].value;
    if (target_item == nullptr || golden_item == nullptr) continue;
    if (previous_target == nullptr || !are_identical(*target_item, *previous_target) ||
        !are_identical(*golden_item, *previous_golden)) {
      const bool has_checksums = target_item->has_field(known_checksum) && golden_item->has_field(known_checksum) &&
                                 target_item->dtype == golden_item->dtype;
      const bool has_different_checksum = has_checksums && target_item->checksum != golden_item->checksum;
      all_checksums_agree = all_checksums_agree && has_checksums && !has_different_checksum && options.scale == 1;
      Deviation deviation = compute_deviation(read_value_statistics(*target_item), read_value_statistics(*golden_item),
                                              options.scale, options.tolerance);
      if (target_item->detail != golden_item->detail && !is_floating(target_item->dtype) && !target_item->is_dtensor &&
          !golden_item->is_dtensor)
        deviation.error = std::max(deviation.error, 0x1p-53);
      if (deviation.is_measured &&
          (!outcome.deviation.is_measured || deviation.get_error_ratio() > outcome.deviation.get_error_ratio()))
        outcome.deviation = deviation;
      checksums_differ |= has_different_checksum && options.require_equal_checksums;
      is_faulty = (has_different_checksum && options.require_equal_checksums) ||
                  (deviation.is_measured && !deviation.is_within_tolerance());
    }
    if (is_faulty) outcome.faulty_ranks.push_back(target.members[cell].rank);
    previous_target = target_item;
    previous_golden = golden_item;
  }
  outcome.kind = checksums_differ ? Kind::different_checksums : get_outcome_kind(outcome.deviation);
  // An xor checksum detects neither a permutation nor a repeated change, so any statistics must agree too.
  if (all_checksums_agree && outcome.faulty_ranks.empty()) outcome.kind = Kind::same_checksums;
}

class PooledComparison {
 public:
  PooledComparison(const Operand& target, const Members& targets, const Members& goldens,
                   const ToleranceOptions& options)
      : target_(target), targets_(targets), goldens_(goldens), options_(options) {}

  ComparisonOutcome compare() const {
    struct Candidate {
      const Hypothesis *target, *golden;
      int get_cost() const { return target->cost + golden->cost; }
    };
    const Hypotheses target_hypotheses = targets_.enumerate_hypotheses(options_.roles[target_side]),
                     golden_hypotheses = goldens_.enumerate_hypotheses(options_.roles[golden_side]);
    boost::container::small_vector<Candidate, 16> candidates;
    for (const Hypothesis& target_item : target_hypotheses) {
      for (const Hypothesis& golden_item : golden_hypotheses) {
        const Candidate candidate = {&target_item, &golden_item};
        if (target_item.element_count == golden_item.element_count)
          candidates.insert(std::ranges::upper_bound(candidates, candidate.get_cost(), {}, &Candidate::get_cost),
                            candidate);
      }
    }
    if (candidates.empty()) {
      ComparisonOutcome outcome = try_placements(target_hypotheses[0], golden_hypotheses[0]);
      outcome.kind = Kind::sizes_differ;
      outcome.faulty_ranks.clear();
      return outcome;
    }
    ComparisonOutcome first = try_placements(*candidates[0].target, *candidates[0].golden);
    if (!first.deviation.is_measured || first.deviation.is_within_tolerance()) return first;
    // If some replicas match the golden run, the members are not partial sums.
    const bool may_be_partial_sums =
        (candidates[0].target->uses_mode(CombineMode::replicas) && first.faulty_ranks.empty()) ||
        candidates[0].golden->uses_mode(CombineMode::replicas);
    if (!may_be_partial_sums && first.faulty_ranks.empty()) find_ranks_with_outlier(first);
    if (!options_.accept_any_placement && !may_be_partial_sums) return first;
    for (const Candidate& next : std::span(candidates.data(), candidates.size()).subspan(1)) {
      const bool is_target_sum = next.target->uses_mode(CombineMode::sum),
                 is_golden_sum = next.golden->uses_mode(CombineMode::sum);
      if (!options_.accept_any_placement && !is_target_sum && !is_golden_sum) continue;
      ComparisonOutcome outcome = try_placements(*next.target, *next.golden);
      if (!outcome.deviation.is_within_tolerance() ||
          (!may_be_partial_sums && first.replicas_differ && !first.faulty_ranks.empty()))
        continue;
      if (!options_.accept_any_placement && is_target_sum != is_golden_sum) outcome.kind = Kind::unreduced;
      // Accept a partial sum that the most likely placement did not predict only if the Mean is informative.
      const bool is_new_sum = is_target_sum != candidates[0].target->uses_mode(CombineMode::sum) ||
                              is_golden_sum != candidates[0].golden->uses_mode(CombineMode::sum);
      if (options_.accept_any_placement && is_new_sum && (is_target_sum || is_golden_sum) &&
          !outcome.deviation.is_mean_informative)
        outcome.kind = Kind::unmeasured;
      return outcome;
    }
    return first;
  }

 private:
  ComparisonOutcome try_placements(const Hypothesis& target_hypothesis, const Hypothesis& golden_hypothesis) const {
    ComparisonOutcome outcome{
        .statistics = {merge_member_statistics(targets_, target_hypothesis, -1, options_.use_increments),
                       merge_member_statistics(goldens_, golden_hypothesis, -1, options_.use_increments)}};
    outcome.deviation = compute_deviation(outcome.statistics[target_side], outcome.statistics[golden_side],
                                          options_.scale, options_.tolerance);
    if (target_hypothesis.uses_mode(CombineMode::replicas)) check_each_replica(target_hypothesis, outcome);
    outcome.kind = get_outcome_kind(outcome.deviation);
    return outcome;
  }

  // A fault in all shards moves both Max and Min. If only one moved outward, the shards that hold it are faulty.
  void find_ranks_with_outlier(ComparisonOutcome& outcome) const {
    const Statistics &target_stats = outcome.statistics[target_side].stats,
                     &golden_stats = outcome.statistics[golden_side].stats;
    if ((outcome.statistics[target_side].known_fields & outcome.statistics[golden_side].known_fields &
         known_extremes) == 0)
      return;
    const double tolerance = options_.tolerance.relative[extremes_measure] *
                             std::max(std::abs(golden_stats.max), std::abs(golden_stats.min));
    const double max_increase = target_stats.max / options_.scale - golden_stats.max,
                 min_decrease = golden_stats.min - target_stats.min / options_.scale;
    constexpr double min_outlier_ratio = 1000;
    if (!(std::max(max_increase, min_decrease) >
          min_outlier_ratio * std::min(std::abs(max_increase), std::abs(min_decrease))))
      return;
    if (std::min(std::abs(max_increase), std::abs(min_decrease)) > tolerance) return;
    for (const auto& [value, rank] : target_.get_members()) {
      if (value == nullptr) continue;
      if (value->stats.max / options_.scale > golden_stats.max + tolerance ||
          value->stats.min / options_.scale < golden_stats.min - tolerance)
        outcome.faulty_ranks.push_back(rank);
    }
  }

  // Compares each of the differing replicas with the golden run, to find the faulty ones.
  void check_each_replica(const Hypothesis& target_hypothesis, ComparisonOutcome& outcome) const {
    const auto axis = static_cast<Axis>(
        target_hypothesis.axes.rend() -
        std::find(target_hypothesis.axes.rbegin(), target_hypothesis.axes.rend(), CombineMode::replicas) - 1);
    outcome.replicas_differ = true;
    std::vector<bool> is_replica_faulty(targets_.get_size_along(axis));
    int correct_replica = -1;
    for (int replica = 0; replica < std::ssize(is_replica_faulty); ++replica) {
      const MergedStatistics merged =
          merge_member_statistics(targets_, target_hypothesis, replica, options_.use_increments);
      const Deviation deviation =
          compute_deviation(merged, outcome.statistics[golden_side], options_.scale, options_.tolerance);
      if (!deviation.is_measured) continue;
      is_replica_faulty[replica] = !deviation.is_within_tolerance();
      if (deviation.is_within_tolerance()) correct_replica = replica;
      if (deviation.get_error_ratio() <= outcome.deviation.get_error_ratio()) continue;
      outcome.deviation = deviation;
      outcome.statistics[target_side] = merged;
    }
    for (uint32_t cell = 0; correct_replica >= 0 && cell < target_.grid.size(); ++cell) {
      const uint32_t index = targets_.get_index_along(cell, axis);
      const Member &member = target_.members[cell],
                   &reference = target_.members[cell + (correct_replica - index) * targets_.get_stride_along(axis)];
      if (is_replica_faulty[index] && member.value != nullptr &&
          (reference.value == nullptr || !are_identical(*member.value, *reference.value)))
        outcome.faulty_ranks.push_back(member.rank);
    }
  }

  const Operand& target_;
  const Members &targets_, &goldens_;
  const ToleranceOptions& options_;
};

ComparisonOutcome compare_merged_micro_batches(const Operand& target, const Operand& golden,
                                               const ToleranceOptions& options) {
  ComparisonOutcome outcome;
  if (target.grid.size() == 1 && golden.grid.size() == 1 && !options.use_increments) {
    outcome.statistics = {read_value_statistics(target.get_value()), read_value_statistics(golden.get_value())};
    compare_by_rank(target, golden, options, outcome);
    if (outcome.statistics[target_side].element_count != outcome.statistics[golden_side].element_count)
      outcome.kind = Kind::sizes_differ;
    return outcome;
  }
  const Members targets(target), goldens(golden);
  const auto merge_both_independently = [&] {
    outcome.statistics = {
        merge_member_statistics(targets, targets.enumerate_hypotheses(options.roles[target_side])[0]),
        merge_member_statistics(goldens, goldens.enumerate_hypotheses(options.roles[golden_side])[0])};
  };
  const bool is_by_rank = options.compare_by_rank && !options.use_increments && have_equal_sizes(target, golden);
  const bool has_all_members = options.may_lack_members || (targets.is_complete() && goldens.is_complete());
  // If only one run's ranks disagree, they hold partial sums or faulty replicas. Merging them distinguishes the two.
  const bool have_same_variation = targets.varies(inner_axis) == goldens.varies(inner_axis);
  if (is_by_rank) {
    compare_by_rank(target, golden, options, outcome);
    if (have_same_variation || !has_all_members || outcome.faulty_ranks.empty()) {
      merge_both_independently();
      outcome.is_rank_by_rank = true;
      return outcome;
    }
  } else if (!has_all_members) {
    // A full-sized tensor on one rank is a replica or a partial sum. Only a replica can represent the missing ranks.
    merge_both_independently();
    const auto may_sum = [](const Role& role) { return role.sums_over_data || role.sums_over_tp; };
    const bool is_replica =
        outcome.statistics[target_side].element_count == outcome.statistics[golden_side].element_count &&
        (targets.is_complete() || goldens.is_complete()) && !options.accept_any_placement &&
        std::ranges::none_of(options.roles, may_sum);
    outcome.kind = Kind::ranks_missing;
    if (!is_replica) return outcome;
    ComparisonOutcome pooled = PooledComparison(target, targets, goldens, options).compare();
    // Shards of two different splits may have the same size by coincidence.
    const bool is_conclusive = pooled.get_severity() <= 1 || target.grid.size() == 1 || golden.grid.size() == 1;
    return is_conclusive ? pooled : outcome;
  }
  ComparisonOutcome pooled = PooledComparison(target, targets, goldens, options).compare();
  if (outcome.kind != Kind::different_checksums || pooled.get_severity() > 1 || pooled.statistics[target_side].is_sum ||
      pooled.statistics[golden_side].is_sum)
    return pooled;
  outcome.statistics = pooled.statistics;
  outcome.replicas_differ = pooled.replicas_differ;
  return outcome;
}

}  // namespace

double ComparisonOutcome::get_severity() const {
  constexpr double max_severity = 100, exact = -1, unknown = -2;
  switch (kind) {
    case Kind::measured:
      return deviation.get_error_ratio();
    case Kind::different_checksums:
      return std::max(deviation.get_error_ratio(), max_severity);
    case Kind::unreduced:
    case Kind::sizes_differ:
      return max_severity;
    case Kind::same_checksums:
      return exact;
    default:
      return unknown;
  }
}

ComparisonOutcome compare_operands(const Operand& target, const Operand& golden, const ToleranceOptions& options) {
  if (target.grid.micro_batch_count == 1 || target.grid.micro_batch_count != golden.grid.micro_batch_count)
    return compare_merged_micro_batches(target, golden, options);
  ComparisonOutcome worst;
  std::vector<int> faulty_ranks;
  bool has_pair = false;
  for (uint32_t micro_batch_index = 0; micro_batch_index < target.grid.micro_batch_count; ++micro_batch_index) {
    const Operand target_operand = target.select_micro_batch(micro_batch_index),
                  golden_operand = golden.select_micro_batch(micro_batch_index);
    if (!target_operand.exists() || !golden_operand.exists()) continue;
    ComparisonOutcome outcome = compare_merged_micro_batches(target_operand, golden_operand, options);
    outcome.micro_batch_index = micro_batch_index;
    if (outcome.get_severity() > 1) {
      if (outcome.faulty_ranks.empty()) outcome.faulty_ranks = target_operand.get_ranks();
      faulty_ranks.insert(faulty_ranks.end(), outcome.faulty_ranks.begin(), outcome.faulty_ranks.end());
    }
    if (!std::exchange(has_pair, true) || outcome.get_severity() > worst.get_severity()) worst = std::move(outcome);
  }
  if (!has_pair)
    worst = {Kind::ranks_missing,
             {merge_with_likeliest_placement(target, options.roles[target_side]),
              merge_with_likeliest_placement(golden, options.roles[golden_side])}};
  worst.faulty_ranks = std::move(faulty_ranks);
  return worst;
}

}  // namespace rankdiff
