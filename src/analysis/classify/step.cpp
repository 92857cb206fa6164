#include "rankdiff/analysis/classify/step.hpp"

#include <algorithm>
#include <utility>

#include "analysis/classify/step_checks.hpp"
#include "rankdiff/analysis/measure/merged_statistics.hpp"

namespace rankdiff {
namespace {

void add_weight_variant(const WeightReplica& weight, StepData& data) {
  const auto [entry, is_new] = data.weight_indices.try_emplace(
      combine_hashes(weight.side, weight.node.module, weight.slot, weight.shard), data.weight_variants.size());
  if (is_new) data.weight_variants.emplace_back();
  std::vector<WeightVariant>& variants = data.weight_variants[entry->second];
  auto equal_variant = std::ranges::find_if(variants, [&](const WeightVariant& variant) {
    return do_replicas_agree(variant.weight.value, weight.value, true);
  });
  if (equal_variant == variants.end()) equal_variant = variants.insert(equal_variant, {weight});
  equal_variant->ranks.append_range(get_list(weight.ranks));
}

StepHistory advance_history(StepHistory history, const StepData& data, int step, int64_t new_origin_count) {
  history.origin_count += new_origin_count;
  history.median_weight_errors = {data.median_weight_error, history.median_weight_errors[0]};
  history.weight_distances.clear();
  for (const WeightDrift& drift : data.weight_drifts) history.weight_distances[drift.key] = drift.after;
  if (history.first_inexact_slot.empty()) {
    history.first_inexact_step = step;
    history.first_inexact_slot = data.first_inexact_slot;
  }
  return history;
}

}  // namespace

StepData::StepData(std::span<const int> rank_counts) {
  for (const int rank_count : rank_counts) collective_logs.emplace_back(rank_count);
}

void StepData::add_report(WorkItemReport report, int64_t first_row) {
  first_rows.push_back(first_row);
  for (Origin& origin : report.origins) origins.emplace_back(std::move(origin)).node.row += first_row;
  for (auto& [message, node, side] : report.pending_messages) {
    message.node = static_cast<int32_t>(message_nodes.size());
    message_nodes.emplace_back(node).row += first_row;
    collective_logs[side].add_message(message);
  }
  for (WeightReplica& weight : report.weights) {
    weight.node.row += first_row;
    add_weight_variant(weight, *this);
  }
  for (const MonitoredValue& value : report.monitored_values)
    monitored_values.emplace_back(value).node.row += first_row;
  for (const NamedWeight& name : report.weight_names) weight_names.try_emplace(name.fingerprint, name);
  for (Origin& origin : report.scale_origin) {
    origin.node.row += first_row;
    gradient_scales.push_back({report.gradient_scale, std::move(origin)});
  }
  if (!first_drifted_weight && !report.first_drifted_weight.empty())
    first_drifted_weight.emplace(std::move(report.first_drifted_weight[0])).node.row += first_row;
  if (!report.weight_drifts.empty()) {
    weight_drifts = std::move(report.weight_drifts);
    drifted_weights = std::move(report.drifted_weights);
    for (Origin& origin : drifted_weights) origin.node.row += first_row;
  }
  if (std::isnan(median_weight_error)) median_weight_error = report.median_weight_error;
  if (first_inexact_slot.empty()) first_inexact_slot = std::move(report.first_inexact_slot);
  rendezvous.append_range(report.rendezvous);
  stopped_ranks.insert_range(report.stopped_ranks);
  unnumbered_ranks.insert_range(report.unnumbered_ranks);
}

const RankProfile* StepRun::find_profile(int rank) const {
  const auto entry = std::ranges::lower_bound(ranks, rank, {}, &StepRank::rank);
  return entry != ranks.end() && entry->rank == rank ? entry->profile : nullptr;
}

StepResult classify_step(const StepData& data, const StepContext& context, const StepHistory& history) {
  // Of two findings of the same kind on one row, the earlier one is kept.
  std::vector<Origin> findings = check_gradient_scale(data);
  std::set<RankOfSide> stopped_ranks = data.stopped_ranks;
  for (size_t run = 0; run < context.runs.size(); ++run) {
    find_incomplete_ranks(context.runs[run], static_cast<Side>(run), stopped_ranks);
    findings.append_range(check_collectives(data, context, static_cast<Side>(run), stopped_ranks));
  }
  findings.append_range(check_replica_weights(data));
  findings.append_range(check_weight_drift(data, context, history));

  findings.append_range(check_weight_continuity(data, context, history));
  StepHistory next_history = history;
  // The values of a step that some rank did not finish are not comparable with those of other steps.
  if (stopped_ranks.empty() && history.origin_count == history.spike_count) {
    if (std::optional<Origin> spike = check_spikes(data, context, next_history.values))
      findings.push_back(std::move(*spike));
  }
  StepResult result;
  resolve_origins(data, context, history, std::move(findings), result);
  for (const auto& [side, rank] : stopped_ranks) {
    const RankProfile* profile = context.runs[side].find_profile(rank);
    result.stopped_ranks.push_back({side, context.step, rank, profile != nullptr ? profile->last_call : ""});
  }
  result.gaps = find_step_gaps(data, context);
  if (!data.gradient_scales.empty()) result.gradient_scale = data.gradient_scales[0].scale;
  for (const StepOrigin& each : result.origins) next_history.spike_count += each.origin.diagnosis == Diagnosis::spike;
  result.history = advance_history(std::move(next_history), data, context.step, std::ssize(result.origins));
  return result;
}

void count_amendment(const RowAmendment& amendment, Counters& counters) {
  --counters.nodes[std::to_underlying(amendment.before.status)];
  ++counters.nodes[std::to_underlying(amendment.after.status)];
  if (amendment.before.status == Status::unjudged)
    --counters.unjudged_nodes[std::to_underlying(amendment.before.reason)];
}

}  // namespace rankdiff
