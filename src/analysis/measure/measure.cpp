#include <algorithm>

#include "analysis/align/expert_order.hpp"
#include "analysis/align/gradient_scale.hpp"
#include "analysis/align/interleaving.hpp"
#include "analysis/align/token_inputs.hpp"
#include "analysis/measure/elements.hpp"
#include "analysis/measure/reduction.hpp"
#include "analysis/measure/routing.hpp"
#include "analysis/tolerance/tolerance_calculator.hpp"

namespace rankdiff {
namespace {
using Kind = ComparisonOutcome::Kind;
using Result = Measurement::Result;

bool are_scalars_equal(const Value& a, const Value& b, double tolerance) {
  const bool are_numbers = a.has_field(known_extremes) && b.has_field(known_extremes);
  if (!are_numbers || !is_empty(a.detail))
    return a.detail == b.detail && a.list == b.list && are_numbers == (a.known_fields != 0 || b.known_fields != 0);
  const double absolute_tolerance =
      a.kind == ValueKind::real || b.kind == ValueKind::real ? tolerance * std::abs(b.stats.max) : 0;
  return a.stats.max == b.stats.max || std::abs(a.stats.max - b.stats.max) <= absolute_tolerance ||
         (std::isnan(a.stats.max) && std::isnan(b.stats.max));
}

bool have_same_squeezed_shape(const Value& a, const Value& b) {
  const auto squeeze_shape = [](const Value& value) {
    std::vector<int64_t> shape(value.get_shape().begin(), value.get_shape().end());
    std::erase(shape, 1);
    return shape;
  };
  return a.list == b.list || squeeze_shape(a) == squeeze_shape(b);
}

// The earlier micro-batches can be subtracted from the Mean of a running sum, but not from its elements.
bool has_previous_sums(const Link& link) {
  return std::ranges::any_of(link.operands, [](const Operand& operand) {
    return std::ranges::any_of(operand.get_members(),
                               [](const Member& item) { return item.value != nullptr && item.value->has_previous; });
  });
}

void set_result(Measurement& measurement, Result result, Reason reason) {
  measurement.result = result;
  measurement.reason = reason;
}

class LinkMeasurer {
 public:
  LinkMeasurer(const Match& match, ElementOutcomes elements) : match_(match), input_(*match.input) {
    measurements_.links.resize(match.links.size());
    is_padded_ = elements.token_coverage ? !elements.token_coverage->has_same_tokens : has_different_padding(match);
    measurements_.elements = std::move(elements);
  }

  Measurements measure_all() {
    match_.visit_in_causal_order(
        [&](uint32_t index) { measure_link(match_.links[index], measurements_.links[index]); });
    measurements_.gradient_scale = gradient_scale_.get_factor();
    measurements_.scale_link = gradient_scale_.get_verified_link();
    measurements_.reroutings = routing_.get_counts();
    return std::move(measurements_);
  }

 private:
  void measure_link(const Link& link, Measurement& measurement) {
    const auto is_tensor = [](const Operand& operand) { return operand.exists() && operand.get_value().is_tensor(); };
    if (!link.is_ignored && std::ranges::all_of(link.operands, is_tensor)) return compare_tensors(link, measurement);
    for (const Side side : input_.get_sides()) {
      if (link.operands[side].exists())
        measurement.statistics[side] = merge_with_likeliest_placement(link.operands[side], match_.get_role(link, side));
    }
    if (link.is_placeholder) measurement.reason = Reason::fused;
    if (!link.is_paired() && input_.has_golden()) return;
    if (link.is_ignored) return set_result(measurement, Result::undecided, Reason::ignored);
    const auto is_unmeasured = [](const Operand& operand) {
      return operand.exists() && operand.get_value().kind == ValueKind::unmeasured;
    };
    if (std::ranges::any_of(link.operands, is_unmeasured))
      return set_result(measurement, Result::undecided, Reason::not_measured);
    if (link.is_paired()) return compare_scalars(link, measurement);
    const bool can_check = link.get_value().is_tensor() && link.get_value().known_fields != 0;
    set_result(measurement, can_check ? Result::agrees : Result::undecided,
               can_check ? Reason::consistent : Reason::no_statistics);
  }

  // Compares each target rank's scalar with the same golden rank's, or else with the first golden value.
  void compare_scalars(const Link& link, Measurement& measurement) const {
    const auto& [target, golden] = link.operands;
    std::vector<int> faulty_ranks;
    for (uint32_t cell = 0; cell < target.grid.size(); ++cell) {
      const Value* target_value = target.members[cell].value;
      const Value* golden_value = target.grid == golden.grid ? golden.members[cell].value : nullptr;
      if (golden_value == nullptr) golden_value = &golden.get_value();
      if (target_value == nullptr ||
          (target_value->is_tensor() == golden_value->is_tensor() && are_identical(*target_value, *golden_value)))
        continue;
      // A scalar may be paired with a tensor of one element.
      const bool has_multiple_elements = (target_value->is_tensor() && target_value->get_element_count() != 1) ||
                                         (golden_value->is_tensor() && golden_value->get_element_count() != 1);
      if (has_multiple_elements ||
          !are_scalars_equal(*target_value, *golden_value, tolerance_calculator_.compute_scalar_tolerance(link)))
        faulty_ranks.push_back(target.members[cell].rank);
    }
    if (faulty_ranks.empty()) return set_result(measurement, Result::agrees, Reason::equal);
    measurement.faulty_ranks = intern_rank_list(faulty_ranks);
    set_result(measurement, Result::differs, link.section == Section::input ? Reason::argument : Reason::value);
  }

  void compare_tensors(const Link& link, Measurement& measurement) {
    const TensorOutcome* elements = measurements_.elements.find(match_.get_index(link));
    ToleranceOptions options = tolerance_calculator_.compute_options(link);
    if (input_.has_baseline())
      measurement.baseline_scale = static_cast<float>(tolerance_calculator_.widen_by_baseline(link, elements, options));
    ComparisonOutcome outcome = gradient_scale_.compare(link, options);
    measurement.has_placement = outcome.kind != Kind::sizes_differ && outcome.kind != Kind::ranks_missing &&
                                !(options.use_increments && has_previous_sums(link));
    routing_.record_link(link, outcome, elements);
    if (outcome.kind == Kind::sizes_differ) routing_.compare_per_token(link, options, outcome);
    if (elements != nullptr)
      measurement.is_reordered =
          apply_elementwise_outcome(match_, link, *elements, options.tolerance, is_padded_, outcome);
    measurement.is_by_token = elements != nullptr && elements->is_by_token;
    measurement.may_hold_padding = is_padded_ && !measurement.is_by_token && link.section != Section::parameter;
    copy_metrics(outcome, options, measurement);
    set_result_from_outcome(link, outcome, elements, measurement);
    if (elements != nullptr && match_.is_different_code_base) check_interleaving(link, *elements, measurement);
    if (input_.rules->is_exact) require_bitwise_equality(link, measurement);
    compare_properties(link, measurement);
    if (const std::vector<int> ranks = find_misplaced_experts(match_, link); !ranks.empty()) {
      set_result(measurement, Result::differs, Reason::parameter);
      measurement.faulty_ranks = intern_rank_list(ranks);
      measurement.has_misplaced_experts = true;
    }
    if (measurement.differs()) {
      measurement.may_be_rerouted = link.section != Section::parameter && routing_.may_differ(link.row);
      if (measurement.reason == Reason::parameter && measurement.error > measurement.tolerance)
        measurement.drift_tolerance =
            static_cast<float>(tolerance_calculator_.compute_drift_tolerance(link, measurement.worst_measure, options));
      measurement.may_be_in_reduction =
          may_be_in_reduction(match_, link, target_side) || may_be_in_reduction(match_, link, golden_side);
      measurement.is_divided = measurement.may_be_in_reduction && agrees_before_division(match_, link, options);
      measurement.fits_layout_factor = gradient_scale_.fits_layout_factor(link, options);
    }
    tolerance_calculator_.record_outcome(link, outcome, measurement.agrees());
  }

  static void copy_metrics(const ComparisonOutcome& outcome, const ToleranceOptions& options,
                           Measurement& measurement) {
    measurement.statistics = outcome.statistics;
    measurement.scale = static_cast<float>(options.scale);
    measurement.micro_batch_index = outcome.micro_batch_index;
    measurement.is_rank_by_rank = outcome.is_rank_by_rank;
    measurement.has_inexact_replicas = outcome.replicas_differ;
    if (!outcome.faulty_ranks.empty()) measurement.faulty_ranks = intern_rank_list(outcome.faulty_ranks);
    if (!outcome.deviation.is_measured || outcome.kind == Kind::sizes_differ) return;
    measurement.error = static_cast<float>(outcome.deviation.error);
    measurement.tolerance = static_cast<float>(outcome.deviation.tolerance);
    measurement.worst_measure = outcome.deviation.worst_measure;
  }

  void set_result_from_outcome(const Link& link, const ComparisonOutcome& outcome, const TensorOutcome* elements,
                               Measurement& measurement) const {
    const Reason kind = outcome.replicas_differ && !outcome.faulty_ranks.empty() ? Reason::replica_mismatch
                        : link.section == Section::parameter                     ? Reason::parameter
                                                                                 : Reason::value;
    if (measurement.is_reordered) return set_result(measurement, Result::differs, kind);
    switch (outcome.kind) {
      case Kind::same_checksums:
        return set_result(measurement, Result::agrees, Reason::checksums_agree);
      case Kind::different_checksums:
        return set_result(measurement, Result::differs,
                          kind == Reason::value && outcome.deviation.get_error_ratio() <= 1 ? Reason::checksum : kind);
      case Kind::unreduced:
        measurement.agrees_as_partial_sums = true;
        measurement.side = outcome.statistics[target_side].is_sum ? target_side : golden_side;
        return set_result(measurement, Result::differs,
                          outcome.deviation.is_mean_informative ? Reason::missing_reduction : Reason::replica_mismatch);
      case Kind::sizes_differ:
        for (MergedStatistics& merged : measurement.statistics) {
          if (merged.placement != Placement::single) merged.placement = Placement::unknown;
        }
        return set_result(measurement, Result::differs, Reason::structure);
      case Kind::ranks_missing:
        return set_result(measurement, Result::undecided, Reason::ranks_missing);
      case Kind::unmeasured:
        if (outcome.statistics[target_side].element_count == 0)
          return set_result(measurement, Result::agrees, Reason::equal);
        return set_result(measurement, Result::undecided, Reason::no_statistics);
      case Kind::measured:
        measurement.is_marginal = !outcome.deviation.is_within_tolerance() &&
                                  outcome.deviation.get_error_ratio() <= input_.rules->round_off.error_margin;
        if (!outcome.deviation.is_within_tolerance()) return set_result(measurement, Result::differs, kind);
        set_result(measurement, Result::agrees,
                   elements != nullptr ? (elements->is_estimate() ? Reason::sketches_agree : Reason::elements_agree)
                   : std::ranges::any_of(
                         outcome.statistics,
                         [](const MergedStatistics& item) { return item.is_sum || item.known_fields == known_mean; })
                       ? Reason::mean_agrees
                       : Reason::within_tolerance);
    }
  }

  // A QKV order that matches what attention reads is correct, and needs no suppression.
  void check_interleaving(const Link& link, const TensorOutcome& elements, Measurement& measurement) const {
    if (!(elements.row.relative_l2 <= measurement.tolerance) || link.get_value().is_constant()) return;
    const int64_t groups = infer_attention_group_count(match_, link);
    if (groups == 0) return;
    measurement.is_wrongly_interleaved = groups != std::max(elements.group_count, 1);
    if (!measurement.is_wrongly_interleaved) return set_result(measurement, Result::agrees, Reason::elements_agree);
    measurement.is_reordered = false;
    set_result(measurement, Result::differs, link.section == Section::parameter ? Reason::parameter : Reason::value);
  }

  static void require_bitwise_equality(const Link& link, Measurement& measurement) {
    if (!(measurement.error > 0)) return;
    measurement.tolerance = 0;
    measurement.is_marginal = false;
    if (measurement.agrees())
      set_result(measurement, Result::differs, link.section == Section::parameter ? Reason::parameter : Reason::value);
  }

  // Compares dtype, shape and requires_grad where neither the layouts nor the code can explain a difference.
  void compare_properties(const Link& link, Measurement& measurement) const {
    const Value &target = link.operands[target_side].get_value(), &golden = link.operands[golden_side].get_value();
    const auto report_mismatch = [&](Reason kind) {
      set_result(measurement, Result::differs,
                 measurement.differs() && !measurement.is_marginal
                     ? get_higher_priority_reason(kind, measurement.reason)
                     : kind);
      measurement.is_marginal = measurement.is_reordered = measurement.agrees_as_partial_sums = false;
    };
    // One code base may accumulate its gradients in a wider dtype than the other.
    const bool may_be_wider =
        input_.has_baseline() ||
        (link.section == Section::gradient &&
         (match_.is_different_code_base ||
          match_.get_run(target_side).properties.is_sketched != match_.get_run(golden_side).properties.is_sketched));
    if (target.dtype != golden.dtype && !(may_be_wider && is_floating(target.dtype) && is_floating(golden.dtype)))
      report_mismatch(Reason::dtype);
    const MergedNode& node = match_.get_node(link, target_side);
    if (node.is_api() || !target.is_float_tensor()) return;
    const bool is_weight = link.section == Section::parameter;
    const bool is_same_code =
        has_equal_layouts_ && node.type == match_.get_node(link, golden_side).type && !link.is_pooled;
    if (is_same_code && !measurement.is_by_token && target.get_element_count() == golden.get_element_count() &&
        !have_same_squeezed_shape(target, golden))
      report_mismatch(Reason::structure);
    const bool should_match_requires_grad = is_weight || (is_same_code && !node.in_backward &&
                                                          match_.get_run(target_side).graph.has_recomputation ==
                                                              match_.get_run(golden_side).graph.has_recomputation);
    if (should_match_requires_grad && target.records_requires_grad && golden.records_requires_grad &&
        target.requires_grad != golden.requires_grad)
      report_mismatch(is_weight ? Reason::parameter : Reason::argument);
  }

  const Match& match_;
  const ComparisonInput& input_;
  const bool has_equal_layouts_ = match_.has_equal_layouts();
  bool is_padded_ = false;
  Measurements measurements_;
  ToleranceCalculator tolerance_calculator_{match_};
  GradientScale gradient_scale_{match_};
  ReroutingTracker routing_{match_, tolerance_calculator_.get_model()};
};

}  // namespace

Measurements measure_links(const Match& match, ElementOutcomes elements) {
  return LinkMeasurer(match, std::move(elements)).measure_all();
}

}  // namespace rankdiff
