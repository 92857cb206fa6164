#include "analysis/classify/context.hpp"

#include <algorithm>

#include "rankdiff/trace/stack.hpp"

namespace rankdiff {

namespace {

// Any scalar is a multiple of any other, so only an integer factor or its reciprocal counts. Returns NaN otherwise.
double compute_integer_factor(const Measurement& measurement) {
  const double factor = measurement.statistics[target_side].stats.mean /
                        measurement.statistics[golden_side].stats.mean / measurement.scale;
  const double size = std::max(factor, 1 / factor), nearest_integer = std::round(size);
  return factor > 0 && nearest_integer > 1 && std::abs(size / nearest_integer - 1) <= measurement.tolerance ? factor
                                                                                                            : NAN;
}

bool has_overflowed_member(const Operand& operand) {
  return std::ranges::any_of(operand.get_members(),
                             [](const Member& item) { return item.value != nullptr && item.value->has_overflow(); });
}

}  // namespace

ClassificationContext::ClassificationContext(const Match& match, const Measurements& measurements)
    : match(match),
      measurements(measurements),
      input(*match.input),
      has_equal_layouts(match.has_equal_layouts()),
      is_flat(input.lacks_modules()) {
  for (int32_t row = 0; row < std::ssize(match.rows); row = match.rows[row].end) {
    const MergedNode* top_level_node = match.get_node(row, target_side);
    if (top_level_node != nullptr && top_level_node->is_module() && !top_level_node->in_backward) last_model_row_ = row;
  }
  for (const Link& link : match.links) {
    if (link.section != Section::gradient) continue;
    ++gradient_count_;
    differing_gradient_count_ += get_measurement(link).differs();
    if (get_measurement(link).is_divided) divided_gradient_rows_.push_back(link.row);
  }
}

bool ClassificationContext::other_buckets_show_reduction(const Link& link) const {
  return std::ranges::any_of(divided_gradient_rows_, [&](int32_t row) { return row != link.row; }) &&
         differing_gradient_count_ < input.rules->thresholds.max_in_reduction_fraction * gradient_count_;
}

bool ClassificationContext::is_informative(const Link& link) const {
  const Value& value = link.get_value();
  // A weight gradient has no consumers, so its own status decides for the calls that accumulate it.
  if (link.section == Section::gradient) return link.is_paired();
  if (!get_measurement(link).agrees() || get_measurement(link).reason == Reason::mean_agrees ||
      !value.is_float_tensor())
    return false;
  if (!get_node(link).is_api())
    return link.section != Section::parameter && value.get_element_count() > 1 && !value.is_constant();
  // A mask or a softmax fixes the Max or Min regardless of its inputs, so such extremes are not informative.
  const bool has_unconstrained_extremes =
      value.stats.min * value.stats.max > 0 && !value.is_constant() && !value.is_non_finite();
  return link.section == Section::output &&
         (is_distinctive(value) || has_unconstrained_extremes || (is_flat && match.is_loss(link)));
}

bool ClassificationContext::is_equivalent_in_forward(int32_t row) const {
  // Indexed by Section: whether any float tensor was compared, and whether any differs.
  std::array<bool, 4> compared{}, differs{};
  bool has_different_size = false;
  for (const Link& link : match.get_links(row)) {
    // Left padding may shift the integer positions, which a rotary embedding compensates for.
    if (!link.is_paired() ||
        !(link.get_value().is_float_tensor() || (get_measurement(link).is_by_token && get_measurement(link).differs())))
      continue;
    compared[static_cast<int>(link.section)] |= get_measurement(link).agrees() || get_measurement(link).differs();
    differs[static_cast<int>(link.section)] |= get_measurement(link).differs();
    has_different_size |= link.section == Section::parameter && get_measurement(link).differs_in_size();
  }
  const auto agrees = [&](Section section) {
    return compared[static_cast<int>(section)] && !differs[static_cast<int>(section)];
  };
  const bool has_same_inputs = !differs[static_cast<int>(Section::input)];
  if (agrees(Section::output) && has_same_inputs) return true;
  if (!match.row_links[row].has_same_slot_names) return false;
  return compared[static_cast<int>(Section::parameter)] ? !has_different_size : has_same_inputs;
}

bool ClassificationContext::is_equivalent_module(int32_t row) const {
  const MergedNode& row_node = *match.get_node(row);
  if (!row_node.name.backward) return is_equivalent_in_forward(row);
  // A backward call is equivalent if all paired forward calls of its module are.
  if (equivalent_modules_.empty()) {
    for (int32_t forward_row = 0; forward_row < std::ssize(match.rows); ++forward_row) {
      const MergedNode* forward = match.get_node(forward_row);
      if (forward != nullptr && forward->is_module() && !forward->in_backward && match.rows[forward_row].is_paired())
        equivalent_modules_.try_emplace(forward->name.stem, true).first.value() &=
            is_equivalent_in_forward(forward_row);
    }
  }
  return get_or_default(equivalent_modules_, row_node.name.stem, false);
}

bool ClassificationContext::is_same_code(int32_t row) const {
  if (!match.rows[row].is_paired()) return false;
  const Node &target = *match.get_node(row, target_side), &golden = *match.get_node(row, golden_side);
  if (target.name.stem != golden.name.stem) return false;
  if (have_same_call_site(target.stack, golden.stack)) return true;
  if (target.parent == no_node || golden.parent == no_node) return is_empty(target.stack) || is_empty(golden.stack);
  // The same code under another name or in another version makes the same number of calls.
  const Node &target_parent = match.get_run(target_side).graph.nodes[target.parent],
             &golden_parent = match.get_run(golden_side).graph.nodes[golden.parent];
  return target_parent.end - target.parent == golden_parent.end - golden.parent &&
         match.row_links[match.rows[row].parent].has_same_slot_names;
}

bool ClassificationContext::has_agreeing_inputs(int32_t row) const {
  bool has_informative_input = false;
  for (const Link& link : match.get_links(row)) {
    const Value& value = link.get_value();
    if (is_result(link.section) || !value.is_tensor() || link.is_ignored) continue;
    if (!get_measurement(link).agrees()) return false;
    has_informative_input |=
        value.is_float_tensor() && !value.is_all_zeros_or_ones() && get_measurement(link).reason != Reason::mean_agrees;
  }
  return has_informative_input;
}

bool ClassificationContext::has_agreeing_outputs(int32_t row) const {
  bool has_agreeing_output = false;
  for (const Link& link : match.get_links(row)) {
    if (link.section != Section::output || !link.get_value().is_float_tensor()) continue;
    if (get_measurement(link).differs()) return false;
    has_agreeing_output |= get_measurement(link).agrees();
  }
  return has_agreeing_output;
}

bool ClassificationContext::depends_on_model(const Link& link) const {
  const Run& run = match.get_run(target_side);
  if (depends_on_model_.empty()) {
    depends_on_model_.resize(run.flow.size());
    for (Flow::Vertex vertex = 0; vertex < run.flow.size(); ++vertex) {
      const Node& call = run.graph.nodes[run.flow.get_node(vertex)];
      const Value* value = run.flow.get_slot(vertex) == no_slot ? nullptr : &run.get_value(run.flow.get_slot(vertex));
      const auto is_from_model = [&](const Flow::Source& source) {
        return source.edge_kind != EdgeKind::assumed && depends_on_model_[source.vertex];
      };
      depends_on_model_[vertex] = !call.is_api() || call.name.backward ||
                                  (value != nullptr && value->is_tensor() &&
                                   (value->requires_grad || static_cast<double>(value->get_element_count()) >
                                                                input.rules->thresholds.small_element_count)) ||
                                  std::ranges::any_of(run.flow.get_sources(vertex), is_from_model);
    }
  }
  return link.get_side() != target_side || depends_on_model_[run.flow.get_vertex(link.locations[target_side].slot)];
}

bool ClassificationContext::is_in_head(const Link& link) const {
  const auto last = std::find_if(match.links.rbegin(), match.links.rend(), [&](const Link& item) {
    return item.section == Section::parameter || get_node(item).in_backward;
  });
  return last != match.links.rend() && !get_node(*last).in_backward &&
         (link.row >= last->row || (is_result(link.section) && match.rows[link.row].end > last->row));
}

bool ClassificationContext::is_end_result(const Link& link) const {
  const MergedNode& row_node = get_node(link);
  if (!link.get_value().is_float_tensor() || row_node.in_backward) return false;
  if (match.is_loss(link)) return true;
  if (last_model_row_ == no_node || link.row < last_model_row_ || row_node.parent != no_node) return false;
  return row_node.is_module() ? link.section == Section::output
                              : !row_node.communicates && is_same_code(link.row) && depends_on_model(link);
}

double ClassificationContext::compute_constant_factor(const Link& link) const {
  const Measurement& measurement = get_measurement(link);
  const auto& [target, golden] = measurement.statistics;
  if (!link.is_paired() || !link.get_value().is_float_tensor() || target.element_count != golden.element_count)
    return NAN;
  if (target.element_count == 1) return compute_integer_factor(measurement);
  const uint8_t required_fields = known_extremes | known_norm;
  if ((target.known_fields & golden.known_fields & required_fields) != required_fields || !(golden.stats.norm > 0) ||
      !(target.stats.norm > 0))
    return NAN;
  // The factor must exceed the round-off, and must fit the statistics much better than a factor of 1 does.
  constexpr double rounding_count = 4, min_fit_improvement = 8;
  const double rounding = get_epsilon(link.get_value().dtype);
  const double factor = target.stats.norm / golden.stats.norm, excess = std::abs(factor / measurement.scale - 1);
  const double tolerance =
      std::min(excess / min_fit_improvement, std::max<double>(measurement.tolerance, rounding_count * rounding));
  const bool fits =
      compute_deviation(target, golden, factor, {{tolerance, tolerance, tolerance}, rounding}).is_within_tolerance();
  return excess > rounding_count * rounding && fits ? factor / measurement.scale : NAN;
}

// Parallel layouts scale their gradients differently, so one run may overflow where the other only nearly does.
bool ClassificationContext::has_shared_overflow() const {
  if (has_shared_overflow_) return *has_shared_overflow_;
  const auto may_skip_step = [](const Run& run) { return run.properties.has_fp16_overflow; };
  has_shared_overflow_ =
      input.has_golden() && may_skip_step(match.get_run(target_side)) && may_skip_step(match.get_run(golden_side));
  bool is_decided = !*has_shared_overflow_;
  match.visit_in_causal_order([&](uint32_t index) {
    const Link& link = match.links[index];
    if (is_decided || !link.is_paired() || link.is_ignored || (get_node(link).is_api() && !is_flat) ||
        link.get_value().dtype != DType::float16 || std::ranges::none_of(link.operands, has_overflowed_member))
      return;
    constexpr double max_fp16 = 65504, overflow_margin = 4;
    const double scale = std::max(measurements.gradient_scale, 1 / measurements.gradient_scale);
    const auto is_near_overflow = [&](const MergedStatistics& item) {
      return !(std::max(item.stats.max, -item.stats.min) * scale * overflow_margin < max_fp16);
    };
    has_shared_overflow_ = std::ranges::all_of(get_measurement(link).statistics, is_near_overflow);
    is_decided = true;
  });
  return *has_shared_overflow_;
}

bool ClassificationContext::lacks_counterpart(int32_t row) const {
  const Row& nodes = match.rows[row];
  const MergedNode* row_node = match.get_node(row);
  if (!input.has_golden() || nodes.is_paired() || row_node == nullptr || !row_node->is_module() ||
      row_node->in_backward || row_node->is_repeat() || row_node->is_uncalled || match.row_links[row].is_fused)
    return false;
  const Side other = nodes.target == no_node ? target_side : golden_side;
  const MergedGraph& graph = match.get_run(other).graph;
  // If the other run's dump ends before this row, that run never reached the module.
  const auto ends_before = [&](std::pair<int32_t, int32_t> last) {
    // Without construct.json, the calls inside a module that never returned cannot be placed in the tree.
    while (last.second > 0 && graph.nodes[last.second].is_api() && !graph.nodes[last.second].is_listed) --last.second;
    return match.row_by_node[other][last.second] < row;
  };
  // Between two code bases, pairing a module requires all of its shards.
  if (match.is_different_code_base && match.get_run(get_other_side(other)).graph.is_partial) return false;
  return graph.has_modules && !graph.is_partial && std::ranges::none_of(graph.last_nodes, ends_before);
}

}  // namespace rankdiff
