#include "analysis/classify/suppressions.hpp"

#include <algorithm>

#include "rankdiff/analysis/classify/parallel_size.hpp"
namespace rankdiff {
namespace {

// True if code that scales by a parallel size would differ by `factor` between the runs.
bool is_parallel_size_ratio(const ClassificationContext& context, double factor) {
  const Layout &target = context.input.get_layout(target_side), &golden = context.input.get_layout(golden_side);
  std::vector<double> ratios =
      compute_explained_scales(context.match.get_run(target_side), context.match.get_run(golden_side));
  for (const auto size : {&Layout::tp, &Layout::ep}) ratios.push_back(static_cast<double>(target.*size) / golden.*size);
  return match_parallel_size(factor, ratios, argument_factor_tolerance).has_value();
}

bool is_scalar_pair(const Link& link) {
  return std::ranges::all_of(link.operands, [](const Operand& item) {
    return item.exists() && !item.get_value().is_tensor() && item.get_value().has_field(known_extremes);
  });
}

// True if `link` is a scalar that differs by the ratio of the runs' parallel sizes, or one that only one run has and
// that equals its dp or cp size or the reciprocal.
bool is_parallel_size_argument(const ClassificationContext& context, const Link& link) {
  if (is_scalar_pair(link)) {
    return context.get_measurement(link).differs() &&
           is_parallel_size_ratio(context, link.operands[target_side].get_value().stats.max /
                                               link.operands[golden_side].get_value().stats.max);
  }
  const Run& run = context.match.get_run(link.get_side());
  const double number = link.get_value().stats.max;
  const std::array sizes = {static_cast<double>(run.layout->dp), static_cast<double>(run.layout->cp)};
  return !link.is_paired() && !link.get_value().is_tensor() && number != 1 &&
         match_parallel_size(number, sizes, argument_factor_tolerance).has_value();
}

bool is_scaled_by_layout(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  if (!context.get_measurement(link).fits_layout_factor || !context.get_node(link).is_api() ||
      context.match.is_loss(link))
    return false;
  // Search the preceding API calls, back to the nearest module, for a collective or a parallel size.
  for (int32_t row = link.row;
       row >= 0 && (context.match.get_node(row) == nullptr || context.match.get_node(row)->is_api()); --row) {
    if (row == link.row && link.section == Section::input) continue;
    if (context.match.get_node(row) != nullptr && context.match.get_node(row)->communicates) return true;
    if (std::ranges::any_of(context.match.get_links(row),
                            [&](const Link& item) { return is_parallel_size_argument(context, item); }))
      return true;
  }
  return false;
}

bool is_layout_argument(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  const auto shows_effect = [&](const Link& item) {
    const Measurement& measurement = context.get_measurement(item);
    return item.section == Section::output &&
           (measurement.differs() || measurement.scale != 1 || measurement.reason == Reason::mean_agrees);
  };
  return is_scalar_pair(link) && !context.get_node(link).in_optimizer && is_parallel_size_argument(context, link) &&
         std::ranges::any_of(context.match.get_links(link.row), shows_effect);
}

bool is_non_tensor_setting(const ClassificationContext& /*facts*/, const Link& link, const Finding& finding) {
  const auto is_real = [](const Operand& item) {
    return item.get_value().kind == ValueKind::real || item.get_value().is_float_tensor();
  };
  return finding.confidence == Confidence::possible && link.is_paired() &&
         !std::ranges::all_of(link.operands, is_real) &&
         (!link.get_value().is_tensor() || !link.operands[golden_side].get_value().is_tensor());
}

bool has_weight_layout(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  if (link.weight == no_link) return false;
  const Measurement &measurement = context.get_measurement(link), &weight = context.measurements[link.weight];
  const auto has_weight_size = [&](Side side) {
    return measurement.statistics[side].element_count == weight.statistics[side].element_count;
  };
  if (measurement.differs_in_size())
    return weight.differs_in_size() && has_weight_size(target_side) && has_weight_size(golden_side);
  const TensorOutcome *gradient_outcome = context.measurements.elements.find(context.match.get_index(link)),
                      *weight_outcome = context.measurements.elements.find(link.weight);
  // A constant bias, such as all zeros, agrees in any element order.
  if (measurement.is_reordered && gradient_outcome->group_count > 0 &&
      context.match.links[link.weight].get_value().is_constant())
    return true;
  return measurement.is_reordered && weight.is_reordered &&
         gradient_outcome->fits_other_tp_order == weight_outcome->fits_other_tp_order &&
         gradient_outcome->group_count == weight_outcome->group_count;
}

// If a pipeline stage is missing, the gradient of a weight that is tied across two stages lacks its other part.
bool is_partial_tied_gradient(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  const std::string_view path = get_text(context.get_node(link).path);
  const bool is_in_layer = std::ranges::any_of(
      split(path, '.'), [](std::string_view component) { return parse_integer(component).has_value(); });
  if (link.section != Section::gradient || link.get_value().get_shape().size() < 2 || is_in_layer ||
      context.has_equal_layouts)
    return false;
  return std::ranges::any_of(context.input.runs, [](const Run& run) {
    return run.layout->pp > 1 &&
           (run.graph.is_partial || run.graph.may_have_unrecorded_tied_weight || run.properties.has_truncated_values);
  });
}

bool is_layout_dependent_buffer(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  // In a merged dump, sizes that no other run confirmed are only inferred.
  const bool is_merged =
      std::ranges::any_of(context.input.runs, [](const Run& run) { return run.layout->merged_cp > 0; });
  if (is_merged && context.get_measurement(link).differs_in_size() &&
      (context.get_node(link).is_api() || context.get_node(link).in_backward))
    return true;
  return context.get_measurement(link).differs_in_size() && context.get_node(link).is_api() &&
         !context.is_end_result(link) && (!context.has_equal_layouts || !context.is_same_code(link.row));
}

bool is_before_reduction(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  if (!context.match.get_run(target_side).is_after_micro_batches() || context.has_equal_layouts ||
      context.get_node(link).in_optimizer)
    return false;
  return std::ranges::any_of(context.input.get_sides(), [&](Side side) {
    const auto is_later_message = [&](const Message& message) { return message.node >= link.locations[side].node; };
    return std::ranges::any_of(context.match.get_run(side).graph.messages, is_later_message);
  });
}

bool is_shared_overflow(const ClassificationContext& context, const Link& link, const Finding& finding) {
  const auto is_non_finite = [](const MergedStatistics& item) {
    return item.has_field(known_extremes) && !std::isfinite(item.stats.max - item.stats.min);
  };
  return (finding.kind == Reason::non_finite ||
          std::ranges::any_of(context.get_measurement(link).statistics, is_non_finite)) &&
         link.section != Section::parameter && context.has_shared_overflow();
}

// A gradient that is read during its bucket's all-reduce is undefined. Suppress the mismatch unless it is a constant
// factor other than the division by the replica count.
bool is_read_during_reduction(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  const Measurement& measurement = context.get_measurement(link);
  if (!measurement.may_be_in_reduction || measurement.differs_in_size() ||
      !(measurement.is_divided || std::isnan(context.compute_constant_factor(link))))
    return false;
  if (std::ranges::all_of(context.input.get_sides(),
                          [&](Side side) { return context.match.get_run(side).graph.has_api_calls; }))
    return true;
  return context.other_buckets_show_reduction(link);
}

// msprobe's `slice` option truncates tensors. Replicas that both runs truncate in the same way can still be compared.
bool is_truncated_by_slice(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  if (!link.is_paired() || !link.get_value().is_tensor()) return false;
  const bool is_target_sliced = context.match.get_run(target_side).properties.is_sliced;
  if (is_target_sliced != context.match.get_run(golden_side).properties.is_sliced) return true;
  const auto is_split = [](const Operand& item) { return Members(item).varies(); };
  return is_target_sliced && !context.input.has_same_sharding() &&
         (context.get_measurement(link).differs_in_size() || std::ranges::any_of(link.operands, is_split));
}

// The root process revokes this suppression if all values that the gradients depend on were identical.
bool is_within_drift_tolerance(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  return context.get_measurement(link).error <= context.get_measurement(link).drift_tolerance;
}

bool is_last_token_only(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  const Measurement& measurement = context.get_measurement(link);
  if (!measurement.differs_in_size() || !context.is_in_head(link) || !link.get_value().is_float_tensor()) return false;
  const Side smaller_side =
      measurement.statistics[target_side].element_count < measurement.statistics[golden_side].element_count
          ? target_side
          : golden_side;
  const auto smaller_shape = link.operands[smaller_side].get_value().get_shape(),
             larger_shape = link.operands[get_other_side(smaller_side)].get_value().get_shape();
  const Statistics &smaller_stats = measurement.statistics[smaller_side].stats,
                   &larger_stats = measurement.statistics[get_other_side(smaller_side)].stats;
  constexpr double rounding_count = 4, accumulation_count = 64;
  const double tolerance = (rounding_count * context.match.get_run(smaller_side).properties.max_epsilon +
                            accumulation_count * get_epsilon(DType::float32)) *
                           std::max(larger_stats.max, -larger_stats.min);
  const bool has_one_token = smaller_shape.size() < larger_shape.size() || std::ranges::contains(smaller_shape, 1);
  return !smaller_shape.empty() && !larger_shape.empty() && has_one_token &&
         smaller_stats.max <= larger_stats.max + tolerance && smaller_stats.min >= larger_stats.min - tolerance &&
         smaller_stats.norm <= larger_stats.norm;
}

bool may_include_padding(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  return context.get_measurement(link).may_hold_padding;
}

bool has_different_module_boundary(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  const auto agrees_at_producer = [&](Side side) {
    const Flow& flow = context.match.get_run(side).flow;
    for (Flow::Vertex vertex = flow.get_vertex(link.locations[side].slot);
         (vertex = flow.get_producer(vertex)) != Flow::no_vertex;) {
      const uint32_t producer_link = context.match.link_by_slot[side][flow.get_slot(vertex)];
      if (producer_link != no_link && context.is_informative(context.match.links[producer_link])) return true;
    }
    return false;
  };
  if (!context.match.is_different_code_base || !link.is_paired() || !context.get_node(link).is_module() ||
      !context.get_measurement(link).differs_in_size())
    return false;
  // One model may return its logits, and the other the loss that it computes from them.
  if (is_empty(context.get_node(link).path) && context.get_node(link).name.backward)
    return link.section == Section::input;
  return link.section == Section::output &&
         (is_empty(context.get_node(link).path) ? std::ranges::any_of(context.input.get_sides(), agrees_at_producer)
                                                : std::ranges::all_of(context.input.get_sides(), agrees_at_producer));
}

bool is_fused_module(const ClassificationContext& /*facts*/, const Link& link, const Finding& finding) {
  return !link.is_paired() && !finding.is_from_audit;
}

bool is_reduced_later(const ClassificationContext& context, const Link& link, const Finding& finding) {
  return context.get_measurement(link).agrees_as_partial_sums && finding.kind == Reason::missing_reduction;
}

bool is_reordered_only(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  return context.get_measurement(link).is_reordered;
}

bool may_be_rerouted_token(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  return context.get_measurement(link).may_be_rerouted;
}

bool is_contained(const ClassificationContext& /*facts*/, const Link& /*link*/, const Finding& /*claim*/) {
  return true;
}

// A hook adds a gradient that agrees to its replica's running sum, which depends on the dp size.
bool is_replica_running_sum(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  const auto is_agreeing_addend = [&](const Link& item) {
    return item.section == Section::input && item.get_value().list == link.get_value().list &&
           context.get_measurement(item).agrees() && !item.get_value().is_all_zeros_or_ones();
  };
  const MergedNode& node = context.get_node(link);
  return node.is_api() && node.in_backward && !node.name.backward && !node.is_recomputed &&
         link.get_value().is_float_tensor() &&
         context.input.get_layout(target_side).dp != context.input.get_layout(golden_side).dp &&
         std::ranges::any_of(context.match.get_links(link.row), is_agreeing_addend);
}

bool is_unrelated_to_model(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  return context.get_node(link).is_api() && !context.get_node(link).in_optimizer && !context.depends_on_model(link);
}

bool is_different_call(const ClassificationContext& context, const Link& link, const Finding& /*claim*/) {
  return context.get_node(link).is_api() && !context.match.is_loss(link) && !context.is_same_code(link.row) &&
         !context.has_agreeing_inputs(link.row);
}

using enum Suppression::Stage;
constexpr std::array<Suppression, 22> suppressions = {{
    {Reason::shared_overflow, immediate, Status::pass, is_shared_overflow, true},
    {Reason::sliced, immediate, Status::unjudged, is_truncated_by_slice},
    {Reason::padding, immediate, Status::unjudged, may_include_padding},
    {Reason::in_reduction, immediate, Status::unjudged, is_read_during_reduction},
    {Reason::drift, immediate, Status::pass, is_within_drift_tolerance},
    {Reason::layout_factor, immediate, Status::pass, is_scaled_by_layout},
    {Reason::layout_argument, immediate, Status::unjudged, is_layout_argument},
    {Reason::like_its_weight, immediate, Status::unjudged, has_weight_layout},
    {Reason::ranks_missing, immediate, Status::unjudged, is_partial_tied_gradient},
    {Reason::sizes_differ, immediate, Status::unjudged, is_layout_dependent_buffer},
    {Reason::last_token, immediate, Status::unjudged, is_last_token_only},
    {Reason::other_boundary, immediate, Status::unjudged, has_different_module_boundary},
    {Reason::before_reduction, immediate, Status::unjudged, is_before_reduction},
    {Reason::fused, if_consumers_agree, Status::unmatched, is_fused_module},
    {Reason::reduced_later, if_consumers_agree, Status::pass, is_reduced_later},
    {Reason::reordered, if_consumers_agree, Status::pass, is_reordered_only},
    {Reason::rerouted, if_consumers_agree, Status::unjudged, may_be_rerouted_token},
    {Reason::contained, if_consumers_agree, Status::unjudged, is_contained},
    {Reason::setting, if_no_consumer_differs, Status::unjudged, is_non_tensor_setting},
    {Reason::before_reduction, if_no_consumer_differs, Status::unjudged, is_replica_running_sum},
    {Reason::incidental, if_no_consumer_differs, Status::unjudged, is_unrelated_to_model},
    {Reason::other_call, if_no_consumer_differs, Status::unjudged, is_different_call},
}};

}  // namespace

const Suppression* find_suppression(Suppression::Stage stage, const ClassificationContext& context, const Link& link,
                                    const Finding& finding) {
  // The parallel layouts cannot explain a finding of a single run's audit.
  const bool is_from_audit = stage != if_consumers_agree && finding.is_from_audit;
  const auto first_match = std::ranges::find_if(suppressions, [&](const Suppression& suppression) {
    return suppression.stage == stage && (!is_from_audit || suppression.applies_to_audits) &&
           suppression.applies(context, link, finding);
  });
  return first_match == suppressions.end() ? nullptr : &*first_match;
}

}  // namespace rankdiff
