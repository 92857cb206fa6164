#include "rankdiff/analysis/classify/work_item.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "analysis/classify/monitoring.hpp"
#include "rankdiff/analysis/audit/stopped_ranks.hpp"
#include "rankdiff/analysis/classify/coverage.hpp"
#include "rankdiff/analysis/classify/diagnosis.hpp"
#include "rankdiff/analysis/classify/row_classification.hpp"
#include "rankdiff/analysis/classify/rule_usage.hpp"
#include "rankdiff/analysis/classify/updates.hpp"
#include "rankdiff/analysis/result/tabulate.hpp"

namespace rankdiff {
namespace {

NodeReference make_node_reference(const Tables& tables, int32_t row) {
  const NodeRow& node = tables.nodes[row];
  return {row,
          node.module,
          node.get_displayed_side().name,
          node.source,
          node.get_displayed_side().call,
          node.replica,
          node.micro_step,
          node.direction,
          node.status,
          node.cause,
          node.reason};
}

// Returns the time of the leaf call on `rank` that is nearest to the start (or the end) of `row`. The row's own time
// is unusable, because a module that spans pipeline stages has only the time of its first stage.
uint32_t find_nearest_call_time(const Match& match, int32_t row, bool at_end, int rank) {
  const auto row_count = static_cast<int32_t>(match.rows.size());
  for (int32_t index = at_end ? match.rows[row].end - 1 : row; index >= 0 && index < row_count;
       index += at_end ? -1 : 1) {
    const MergedNode* node = match.get_node(index, target_side);
    if (node != nullptr && node->end == match.rows[index].target + 1 &&
        std::ranges::binary_search(get_list(node->ranks), rank))
      return node->time;
  }
  return 0;
}

std::vector<int> find_target_ranks(const Match& match, const RootCause& root_cause) {
  if (root_cause.side == target_side && !root_cause.ranks.empty()) return root_cause.ranks;
  // Otherwise use the ranks of the last target node at or before the root cause's row.
  for (int32_t row = root_cause.row; row >= 0; --row) {
    if (const MergedNode* node = match.get_node(row, target_side))
      return std::ranges::to<std::vector<int>>(get_list(node->ranks));
  }
  return {};
}

Origin make_origin(const Match& match, const Measurements& measurements, const ClassifiedWorkItem& work_item,
                   const RootCause& root_cause, const RootCauseFormatter& format_root_cause) {
  const Link* link = root_cause.link != no_link ? &match.links[root_cause.link] : nullptr;
  const bool is_unmatched_module = root_cause.kind == Reason::structure &&
                                   (link == nullptr || (!link->is_paired() && link->section == Section::parameter));
  Origin origin{.node = make_node_reference(work_item.tables, root_cause.row),
                .slot = is_unmatched_module ? Symbol{} : link->name,
                .kind = root_cause.kind,
                .side = is_unmatched_module || root_cause.kind == Reason::update ? target_side : root_cause.side,
                .ranks = find_target_ranks(match, root_cause),
                .explanation = format_root_cause(match, measurements, work_item.classification, root_cause),
                .diagnosis = root_cause.diagnosis};
  const MicroBatchKey key =
      match.get_run(target_side)
          .micro_batch_keys[link != nullptr ? measurements[root_cause.first_mismatch].micro_batch_index : 0];
  origin.node.replica = key.replica;
  origin.node.micro_step = key.micro_batch;
  origin.aggregates_micro_batches = key.micro_batch == after_micro_batches && origin.kind != Reason::argument;
  if (link != nullptr) {
    const MergedNode& node = *match.get_node(link->row);
    // A top-level module is not responsible for its own inputs.
    if (link->row == root_cause.row && link->section == Section::input && node.is_module()) origin.node.module = {};
    const bool accumulates_gradients =
        node.is_api() && node.in_backward && !node.name.backward && !root_cause.is_independent_fault;
    origin.aggregates_micro_batches |= link->section == Section::gradient || accumulates_gradients;
  }
  // A factor on all gradients is not one module's, and a buffer at the end of a step is not the previous step's.
  if (const std::optional<RowEvidence>& rows = root_cause.details.rows) {
    if (rows->pattern >= FaultPattern::loss_factor) origin.node.module = {};
    if (link->section > Section::setting) origin.node.micro_step = after_micro_batches;
    origin.aggregates_micro_batches = link->section == Section::updated_buffer;
    origin.is_first_in_step = &root_cause == work_item.classification.root_causes.data();
  }
  origin.weight_fingerprint = find_updated_weight(match, root_cause.row);
  if (origin.weight_fingerprint != 0) origin.update_term = find_update_term(match, root_cause.row);
  if (!origin.ranks.empty())
    origin.time = find_nearest_call_time(match, link != nullptr ? link->row : root_cause.row,
                                         link != nullptr && is_result(link->section), origin.ranks[0]);
  return origin;
}

std::string format_link_name(const Match& match, uint32_t link_index) {
  const Link& link = match.links[link_index];
  return fmt::format("{} of {}", get_text(link.name), format_name(match.get_node(link.row)->name));
}

// Reports the first weight that was suppressed as drift. The step's check decides whether it is an origin.
void report_drift(const Match& match, const Measurements& measurements, const RootCauseFormatter& format_root_cause,
                  ClassifiedWorkItem& work_item) {
  const auto& slots = work_item.classification.slots;
  const auto first_drift = std::ranges::find(slots, Reason::drift, &SlotVerdict::reason);
  if (first_drift == slots.end() || match.get_run(target_side).is_after_micro_batches()) return;
  const auto link = static_cast<uint32_t>(first_drift - slots.begin());
  RootCause root_cause{.row = match.links[link].row,
                       .link = link,
                       .first_mismatch = link,
                       .confirming_mismatch = link,
                       .is_independent_fault = true,
                       .kind = Reason::parameter};
  const DiagnosisResult diagnosis = diagnose_root_cause(match, measurements, slots, root_cause);
  root_cause.diagnosis = diagnosis.code;
  root_cause.details = diagnosis.details;
  work_item.report.first_drifted_weight.push_back(
      make_origin(match, measurements, work_item, root_cause, format_root_cause));
}

void report_gradient_scale(const Match& match, const Measurements& measurements, ClassifiedWorkItem& work_item) {
  work_item.report.gradient_scale = measurements.gradient_scale;
  if (measurements.scale_link == no_link) return;
  const Link& link = match.links[measurements.scale_link];
  Origin origin{.node = make_node_reference(work_item.tables, link.row),
                .slot = link.name,
                .kind = Reason::scale,
                .ranks = link.operands[target_side].get_ranks()};
  origin.time = find_nearest_call_time(match, link.row, false, origin.ranks[0]);
  work_item.report.scale_origin.push_back(std::move(origin));
}

void report_messages(const Match& match, Side side, ClassifiedWorkItem& work_item) {
  WorkItemReport& report = work_item.report;
  const auto add_rendezvous = [&](const Message& message) {
    report.rendezvous.push_back({message.rank, message.time, message.channel, message.sequence, message.operation});
  };
  for (const Message& message : match.get_run(side).graph.messages) {
    if (side == target_side && message.is_point_to_point()) add_rendezvous(message);
  }
  for (const Message& message : work_item.audits[side].pending_messages) {
    const int32_t row = match.row_by_node[side][message.node];
    report.pending_messages.push_back({message, make_node_reference(work_item.tables, row), side});
    if (side == target_side && !message.is_point_to_point()) add_rendezvous(message);
  }
}

// Weights do not change within a step, so only the first micro-batch of each replica reports them.
void report_weights(const Match& match, const Tables& tables, Side side, std::vector<WeightReplica>& weights) {
  const Run& run = match.get_run(side);
  const Layout& layout = *run.layout;
  if (layout.rank_count == layout.pp * std::min(layout.tp, layout.etp) ||
      !std::ranges::contains(run.micro_batch_keys, 0, &MicroBatchKey::micro_batch))
    return;
  for (const auto& [node_index, node] : std::views::enumerate(run.graph.nodes)) {
    if (!node.is_module() || node.in_backward || node.is_repeat()) continue;
    // After a truncated stage, two replicas may assign different numbers to the same layer.
    if (node.position > 0 && run.graph.is_partial && layout.dp > 1) continue;
    const int32_t row = match.row_by_node[side][node_index];
    const uint32_t inner_size = run.graph.table.get_grid(node).inner;
    for (const MergedSlot& slot : run.graph.table.get_slots(node)) {
      if (slot.section != Section::parameter) continue;
      const Value& first_value = run.graph.table.get_first_value(slot);
      const bool is_ignored = std::ranges::any_of(
          match.get_links(row), [&](const Link& link) { return link.name == slot.name && link.is_ignored; });
      // A device mesh that is larger than the tp group shards the weight over the replicas too.
      const bool is_sharded_over_data =
          first_value.declared_sharded && get_list(first_value.detail).size() > inner_size + 1;
      if (is_ignored || is_sharded_over_data || !first_value.is_tensor() || first_value.known_fields == 0) continue;
      const size_t first_index = weights.size();
      std::vector<std::vector<int>> ranks_by_value;
      const auto members = run.graph.table.get_members(slot);
      for (uint32_t cell = 0; cell < members.size(); ++cell) {
        const auto [value, rank] = members[cell];
        if (value == nullptr) continue;
        const auto shard =
            static_cast<int32_t>(cell % inner_size + (node.in_experts ? inner_size * layout.get_expert_rank(rank) : 0));
        const auto distinct_values = std::span(weights).subspan(first_index);
        const auto is_same_value = [&](const WeightReplica& weight) {
          return weight.shard == shard && are_identical(weight.value, *value);
        };
        const size_t value_index = std::ranges::find_if(distinct_values, is_same_value) - distinct_values.begin();
        if (value_index == distinct_values.size()) {
          weights.push_back({*value, make_node_reference(tables, row), slot.name, {}, shard, node.time, side});
          weights.back().node.module = node.path;
          ranks_by_value.emplace_back();
        }
        ranks_by_value[value_index].push_back(rank);
      }
      for (size_t i = 0; i < ranks_by_value.size(); ++i)
        weights[first_index + i].ranks = intern_rank_list(ranks_by_value[i]);
    }
  }
}

ClassifiedWorkItem audit_runs(const Match& match) {
  ClassifiedWorkItem work_item;
  for (const Side side : match.input->get_sides()) work_item.audits.push_back(audit_run(match.get_run(side)));
  return work_item;
}

// Fills the tables and the report of a work item whose links are classified.
void report_classification(const Match& match, const Measurements& measurements,
                           const RootCauseFormatter& format_root_cause, ClassifiedWorkItem& work_item) {
  const Classification& classification = work_item.classification;
  work_item.tables = build_tables(match, measurements, classification);
  WorkItemReport& report = work_item.report;
  report.counters = count_work_item(match, measurements, classification);
  report.used_rules = classification.used_rules;
  report_rule_usage(match, report);
  report.reroutings = measurements.reroutings;
  report.first_tensor_error = measurements.elements.error_message;
  for (const RootCause& root_cause : classification.root_causes)
    report.origins.push_back(make_origin(match, measurements, work_item, root_cause, format_root_cause));
  if (const auto slot = std::ranges::find_if(classification.slots, is_unexplained); slot != classification.slots.end())
    report.first_unexplained_slot = format_link_name(match, slot - classification.slots.begin());
  if (const uint32_t link = find_first_inexact_link(match, measurements); link != no_link)
    report.first_inexact_slot = format_link_name(match, link);
  for (const Side side : match.input->get_sides()) {
    report_messages(match, side, work_item);
    for (const int rank : match.get_run(side).graph.unnumbered_ranks) report.unnumbered_ranks.push_back({side, rank});
    for (const int rank : find_stopped_ranks(match, side)) report.stopped_ranks.push_back({side, rank});
  }
}

}  // namespace

ClassifiedWorkItem classify_work_item(const Match& match, const Measurements& measurements,
                                      const RootCauseFormatter& format_root_cause) {
  ClassifiedWorkItem work_item = audit_runs(match);
  work_item.classification = classify_links(match, measurements, work_item.audits);
  report_classification(match, measurements, format_root_cause, work_item);
  WorkItemReport& report = work_item.report;
  report.weight_names = collect_weight_names(match);
  if (match.get_run(target_side).micro_batch_keys[0].micro_batch == 0)
    report.median_weight_error = compute_median_weight_error(match, measurements);
  report_drift(match, measurements, format_root_cause, work_item);
  report_gradient_scale(match, measurements, work_item);
  for (const Side side : match.input->get_sides()) report_weights(match, work_item.tables, side, report.weights);
  return work_item;
}

ClassifiedWorkItem classify_sketched_step(const Match& match, const DumpDirectories& directories,
                                          const RootCauseFormatter& format_root_cause) {
  ClassifiedWorkItem work_item = audit_runs(match);
  RowClassification rows = classify_by_rows(match, work_item.audits, directories);
  work_item.classification = std::move(rows.classification);
  report_classification(match, rows.measurements, format_root_cause, work_item);
  WorkItemReport& report = work_item.report;
  // The rows count each output of the model, which includes the one that the last module stands for.
  for (auto&& [coverage, row_coverage] : std::views::zip(report.counters.coverage, rows.counters.coverage)) {
    if (row_coverage.outputs.recorded_count > 0 && !coverage.outputs.is_below(1)) coverage.outputs = {};
  }
  report.counters += rows.counters;
  if (!match.input->has_golden()) {
    report.monitored_values = collect_monitored_values(
        match, work_item.tables, [&](int32_t row) { return make_node_reference(work_item.tables, row); });
  }
  auto drifted = rows.drifted_weights.begin();
  for (const WeightDistance& distance : rows.weight_distances) {
    const Link& link = match.links[distance.link];
    const auto hash_text = [](Symbol text) { return std::hash<std::string_view>()(get_text(text)); };
    report.weight_drifts.push_back({combine_hashes(hash_text(match.get_node(link.row)->path), hash_text(link.name)),
                                    distance.before, distance.after, distance.rounding, distance.drift_limit});
    if (drifted == rows.drifted_weights.end() || drifted->link != distance.link) continue;
    report.weight_drifts.back().origin_index = static_cast<int32_t>(report.drifted_weights.size());
    report.drifted_weights.push_back(make_origin(match, rows.measurements, work_item, *drifted++, format_root_cause));
  }
  return work_item;
}

}  // namespace rankdiff
