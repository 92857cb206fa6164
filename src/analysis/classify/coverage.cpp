#include "rankdiff/analysis/classify/coverage.hpp"

#include <algorithm>

namespace rankdiff {
namespace {

class CoverageCounter {
 public:
  CoverageCounter(const Match& match, const Measurements& measurements, const Classification& classification)
      : match_(match), input_(*match.input), measurements_(measurements), classification_(classification) {}

  Counters compute_counters() {
    for (int32_t row = 0; row < std::ssize(match_.rows); ++row) count_row(row);
    for (const Link& link : match_.links) count_link(link);
    for (const Side side : input_.get_sides()) {
      count_weights(side);
      count_calls(side);
      count_outputs(side);
    }
    counters_.tensors_compared = std::ssize(measurements_.elements.compared);
    for (const auto& [link, outcome] : measurements_.elements.compared)
      counters_.tensors_estimated += outcome.is_estimate();
    counters_.tensors_unreadable = measurements_.elements.unreadable_count;
    if (const auto& tokens = measurements_.elements.token_coverage) {
      counters_.unmatched_end_tokens = tokens->unmatched_trailing_count;
      counters_.unmatched_tokens = tokens->unmatched_count;
    }
    return counters_;
  }

 private:
  const SlotVerdict& get_slot_verdict(const Link& link) const { return classification_.slots[match_.get_index(link)]; }
  const Link* find_slot_link(Side side, const MergedSlot& slot) const {
    const uint32_t index = match_.link_by_slot[side][match_.get_run(side).graph.table.get_index(slot)];
    return index == no_link ? nullptr : &match_.links[index];
  }
  bool is_covered(const Link& link) const {
    return is_judged(get_slot_verdict(link).status) ||
           (get_slot_verdict(link).is_suppressed && get_slot_verdict(link).reason != Reason::ranks_missing &&
            get_slot_verdict(link).reason != Reason::sliced &&
            (get_slot_verdict(link).reason != Reason::padding || measurements_.elements.token_coverage));
  }

  void count_row(int32_t row) {
    const RowVerdict& row_verdict = classification_.rows[row];
    ++counters_.nodes[static_cast<int>(row_verdict.status)];
    counters_.nodes_paired += match_.rows[row].is_paired();
    if (row_verdict.status == Status::unjudged) ++counters_.unjudged_nodes[static_cast<int>(row_verdict.reason)];
    if (const UnmatchedReason absence = classify_absence(match_, classification_, row);
        absence != UnmatchedReason::none)
      ++counters_.unmatched_nodes[static_cast<int>(absence)];
    if (!match_.rows[row].is_paired()) return;
    const MergedNode &target = *match_.get_node(row, target_side), &golden = *match_.get_node(row, golden_side);
    const bool are_graphs_complete = !target.is_uncalled && !golden.is_uncalled &&
                                     !match_.get_run(target_side).graph.is_partial &&
                                     !match_.get_run(golden_side).graph.is_partial;
    if (are_graphs_complete && target.is_module() && !target.in_backward && !golden.in_backward)
      counters_.one_sided_calls += (target.slot_count == 0) != (golden.slot_count == 0) || has_values_in_one_run(row);
  }

  // True if only one run has statistics for a tensor of this call, and none of its tensors was compared. One such
  // tensor alone proves nothing: the result of a pending collective has no statistics.
  bool has_values_in_one_run(int32_t row) const {
    const auto links = match_.get_links(row);
    const auto is_compared = [&](const Link& candidate) {
      return candidate.get_value().is_float_tensor() && is_covered(candidate);
    };
    return std::ranges::any_of(links, has_statistics_in_one_run) && std::ranges::none_of(links, is_compared);
  }

  // True if both runs recorded this tensor, but only one has its statistics.
  static bool has_statistics_in_one_run(const Link& link) {
    const auto has_values = [&](Side side) { return link.operands[side].get_value().known_fields != 0; };
    return link.is_paired() && !link.is_ignored && link.get_value().is_float_tensor() &&
           link.get_value().get_element_count() > 0 && link.operands[golden_side].get_value().is_tensor() &&
           link.operands[golden_side].get_value().get_element_count() > 0 &&
           has_values(target_side) != has_values(golden_side);
  }

  void count_log_probabilities(const TensorOutcome& outcome) {
    for (const TokenError& token : outcome.tokens) {
      if (!std::isfinite(token.log_probability_difference)) continue;
      ++counters_.scored_positions;
      counters_.log_probability_sum += token.log_probability_difference;
      counters_.log_probability_max = std::max<double>(counters_.log_probability_max, token.log_probability_difference);
    }
  }

  void count_link(const Link& link) {
    const SlotVerdict& slot_verdict = get_slot_verdict(link);
    counters_.slots_judged += is_judged(slot_verdict.status);
    if (const TensorOutcome* outcome = measurements_.elements.find(match_.get_index(link)))
      count_log_probabilities(*outcome);
    counters_.suppressed_slots[static_cast<int>(slot_verdict.reason)] += slot_verdict.is_suppressed;
    counters_.unexplained_slots += is_unexplained(slot_verdict);
    const MergedNode& node = *match_.get_node(link.row);
    counters_.ignored_module_slots += link.is_ignored && link.get_value().is_float_tensor() && !node.is_api();
  }

  // The hook of a weight in a flat buffer is called without a gradient, so its node has no slots.
  bool is_gradient_hidden(Side side, const Link& link) const {
    const MergedNode* node = match_.get_node(link.row, side);
    return node != nullptr && node->get_kind() == NodeKind::gradient && node->slot_count == 0;
  }

  void count_weights(Side side) {
    const MergedGraph& graph = match_.get_run(side).graph;
    Coverage& coverage = counters_.coverage[side];
    FlatSet<uint64_t> covered_fingerprints;  // a tied weight is compared only once
    for (const MergedNode& node : graph.nodes) {
      if (node.is_api() || node.is_recomputed) continue;
      bool is_fused = false;
      for (const MergedSlot& slot : graph.table.get_slots(node)) {
        const Link* link = slot.section == Section::parameter || slot.section == Section::gradient
                               ? find_slot_link(side, slot)
                               : nullptr;
        if (link == nullptr || link->is_ignored || get_slot_verdict(*link).reason == Reason::shared_overflow ||
            get_slot_verdict(*link).reason == Reason::accepted ||
            (link->is_paired() && link->get_value().known_fields == 0 && !has_statistics_in_one_run(*link)))
          continue;
        if (slot.section == Section::parameter) {
          is_fused |= get_slot_verdict(*link).is_suppressed && !link->is_paired();
          const uint64_t weight_fingerprint = compute_fingerprint(graph.table.get_first_value(slot));
          if (is_covered(*link)) covered_fingerprints.insert(weight_fingerprint);
          coverage.weights.add_items(
              is_fused || is_covered(*link) ||
              (is_distinctive(link->get_value()) && covered_fingerprints.contains(weight_fingerprint)));
        } else if (input_.has_golden() && !link->is_paired() && is_gradient_hidden(get_other_side(side), *link)) {
          ++counters_.hidden_gradients;
        } else {
          coverage.gradients.add_items(is_covered(*link));
        }
      }
    }
  }

  void count_calls(Side side) {
    const MergedGraph& graph = match_.get_run(side).graph;
    for (int32_t index = 0; index < std::ssize(graph.nodes); ++index) {
      const MergedNode& node = graph.nodes[index];
      bool is_recorded = false, is_any_covered = false;
      for (const MergedSlot& slot : graph.table.get_slots(node)) {
        const Link* link = find_slot_link(side, slot);
        if (link == nullptr || !graph.table.get_first_value(slot).is_float_tensor()) continue;
        if (side == golden_side && node.is_module() && match_.nodes.counterparts[side][index] != no_node) {
          counters_.module_slots_paired += node.call_count;
          counters_.module_slots_judged +=
              is_judged(get_slot_verdict(*link).status) && link->is_paired() ? node.call_count : 0;
        }
        is_recorded |=
            is_result(slot.section) && !link->is_ignored && graph.table.get_first_value(slot).known_fields != 0;
        is_any_covered |= is_result(slot.section) && is_covered(*link);
      }
      if (side == golden_side && node.is_module() && node.is_listed &&
          match_.nodes.counterparts[side][index] != no_node)
        counters_.golden_modules_matched += node.call_count;
      if (!is_recorded || node.communicates || node.is_recomputed) continue;
      if (node.in_optimizer) counters_.coverage[side].optimizer_calls.add_items(is_any_covered);
      if (!match_.get_run(side).is_after_micro_batches()) counters_.coverage[side].calls.add_items(is_any_covered);
    }
  }

  // The model's output is covered if an output of the last module with weights, of a later module, or the loss was
  // compared.
  void count_outputs(Side side) {
    const Run& run = match_.get_run(side);
    const auto& nodes = run.graph.nodes;
    const auto has_outputs = [&](const MergedNode& node) {
      return node.is_module() && !node.in_backward &&
             run.graph.table.find_first_float_slot(node, Section::output) != nullptr;
    };
    auto last_module = std::find_if(nodes.rbegin(), nodes.rend(), [&](const MergedNode& node) {
      return has_outputs(node) && run.graph.table.has_section(node, Section::parameter);
    });
    if (last_module == nodes.rend()) last_module = std::find_if(nodes.rbegin(), nodes.rend(), has_outputs);
    if (last_module == nodes.rend()) return;
    bool is_required = false, is_any_compared = false;
    const auto inspect_output = [&](const MergedSlot& slot) {
      const Link* link = find_slot_link(side, slot);
      if (link == nullptr || slot.section != Section::output || !link->get_value().is_float_tensor()) return;
      is_required |= !link->is_ignored && get_slot_verdict(*link).reason != Reason::accepted;
      is_any_compared |=
          is_judged(get_slot_verdict(*link).status) || get_slot_verdict(*link).reason == Reason::last_token;
    };
    for (const MergedNode& node : nodes) {
      if (node.end >= last_module->end && has_outputs(node))
        std::ranges::for_each(run.graph.table.get_slots(node), inspect_output);
    }
    if (run.loss.exists()) inspect_output(run.get_slot(run.loss.value));
    if (is_required) counters_.coverage[side].outputs.add_items(is_any_compared);
  }

  const Match& match_;
  const ComparisonInput& input_;
  const Measurements& measurements_;
  const Classification& classification_;
  Counters counters_;
};

}  // namespace

UnmatchedReason classify_absence(const Match& match, const Classification& classification, int32_t row) {
  if (classification.rows[row].status != Status::unmatched || match.get_links(row).empty())
    return UnmatchedReason::none;
  const MergedNode& node = *match.get_node(row);
  const MergedGraph& other = match.get_run(match.rows[row].target == no_node ? target_side : golden_side).graph;
  if (classification.rows[row].reason == Reason::fused) return UnmatchedReason::fused;
  if (other.is_partial || (other.nodes.empty() && !match.get_run(target_side).is_after_micro_batches()))
    return UnmatchedReason::other_ranks;
  if (node.in_optimizer) return UnmatchedReason::optimizer;
  if (node.communicates) return UnmatchedReason::communication;
  if (!node.is_api()) return other.has_modules ? UnmatchedReason::other_modules : UnmatchedReason::other_level;
  return other.has_api_calls ? UnmatchedReason::other_calls : UnmatchedReason::other_level;
}

Counters count_work_item(const Match& match, const Measurements& measurements, const Classification& classification) {
  return CoverageCounter(match, measurements, classification).compute_counters();
}

}  // namespace rankdiff
