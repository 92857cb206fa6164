#include "analysis/tolerance/tolerance_calculator.hpp"

#include <algorithm>
#include <set>

namespace rankdiff {
namespace {
using Use = RoundOffModel::TensorUse;

constexpr int calls_per_module = 4;  // estimates the depth in a dump without modules
// With fewer elements, even the elementwise error may be small by chance.
constexpr int64_t min_informative_elements = 64;

bool has_all_replicas(const Run& run) {
  std::set<int32_t> replicas;
  for (const MicroBatchKey& micro_batch_key : run.micro_batch_keys) replicas.insert(micro_batch_key.replica);
  return std::ssize(replicas) == run.layout->dp;
}

}  // namespace

ToleranceCalculator::ToleranceCalculator(const Match& match)
    : match_(match),
      input_(*match.input),
      model_(input_.rules->round_off, input_.step),
      tolerance_rules_(input_.rules->tolerances, input_.step) {
  if (!input_.has_golden()) return;
  const Layout &target = input_.get_layout(target_side), &golden = input_.get_layout(golden_side);
  has_equal_layouts_ = match.has_equal_layouts();
  has_same_sharding_ = input_.has_same_sharding();
  has_same_expert_layout_ = target.ep == golden.ep && target.etp == golden.etp && target.dp == golden.dp;
  for (const Side side : input_.get_sides())
    matmul_epsilon_ =
        std::max(matmul_epsilon_, input_.rules->round_off.get_matmul_epsilon(match.get_run(side).properties.matmul));
  gradients_epsilon_ = std::max<double>(matmul_epsilon_, std::min(match.get_run(target_side).properties.max_epsilon,
                                                                  match.get_run(golden_side).properties.max_epsilon));
  is_flat_ = input_.lacks_modules();
  has_all_ranks_ = !match.get_run(target_side).graph.is_partial && !match.get_run(golden_side).graph.is_partial;
}

Use ToleranceCalculator::get_tensor_use(const Link& link) const {
  const MergedNode& node = *match_.get_node(link.row);
  if (link.section == Section::parameter) return Use::weight;
  if (!node.in_backward || node.is_recomputed) return Use::activation;
  return match_.get_role(link, target_side).sums_over_data || node.is_api() ? Use::weight_gradient
                                                                            : Use::activation_gradient;
}

double ToleranceCalculator::compute_scalar_tolerance(const Link& link) const {
  if (input_.rules->is_exact) return 0;
  // An optimizer's scalars are hyperparameters, and inherit no round-off from the gradients.
  const RoundOffModel initial_model(input_.rules->round_off, 0);
  const MergedNode& node = *match_.get_node(link.row);
  const Use use = node.in_backward ? Use::weight_gradient : Use::activation;
  return (node.in_optimizer ? initial_model : model_)
      .compute_tolerance(use, get_epsilon(DType::float32))
      .relative[norm_measure];
}

Tolerance ToleranceCalculator::compute_link_tolerance(const Link& link) {
  const Value &target = link.operands[target_side].get_value(), &golden = link.operands[golden_side].get_value();
  const MergedNode& node = *match_.get_node(link.row);
  const Use use = get_tensor_use(link);
  const double max_epsilon = std::max(get_epsilon(target.dtype), get_epsilon(golden.dtype));
  // A cast in only one run is a fault, unless a baseline shows that the target's lower precision is intended.
  if (use != Use::weight)
    model_.record_storage_precision(
        input_.has_baseline() ? max_epsilon : std::min(get_epsilon(target.dtype), get_epsilon(golden.dtype)));
  if (matmul_epsilon_ > 0 && (node.in_backward || match_.is_matmul_output(link)))
    model_.record_storage_precision(std::exchange(matmul_epsilon_, 0));
  // Once they differ at all, the optimizer state and the updated weights have the round-off of the lowest-precision
  // dtype that contributed to their gradients.
  const bool comes_from_gradients = match_.get_run(target_side).is_after_micro_batches()
                                        ? link.section == Section::input
                                        : use == Use::weight && input_.step > 0;
  if (comes_from_gradients && !are_identical(target, golden)) model_.record_storage_precision(gradients_epsilon_);
  // A merged dump does not show the round-off of its shards' Means.
  const bool is_merged = input_.get_layout(target_side).merged_cp > 0 || input_.get_layout(golden_side).merged_cp > 0;
  const bool is_exact_copy = use == Use::weight && input_.step == 0 && target.dtype == golden.dtype && !is_merged;
  // An expert may receive only a few tokens, and the errors within one token are correlated.
  const bool counts_tokens = node.in_experts && !golden.get_shape().empty() && link.section != Section::gradient;
  const int64_t sample_count = std::max<int64_t>(counts_tokens ? golden.get_shape()[0] : golden.get_element_count(), 1);
  Tolerance tolerance =
      model_.compute_tolerance(use, is_exact_copy ? std::min(max_epsilon, get_epsilon(DType::float32)) : max_epsilon,
                               static_cast<double>(sample_count));
  tolerance.recording_epsilon = max_epsilon;
  tolerance.has_exact_norms = match_.get_run(target_side).properties.is_on_accelerator &&
                              match_.get_run(golden_side).properties.is_on_accelerator;
  if (!is_floating(target.dtype)) tolerance.relative[extremes_measure] = 0;
  if (use == Use::weight_gradient && target.get_shape().size() == 1)
    tolerance.min_rms = incoming_gradient_norm_ / std::sqrt(std::max<int64_t>(1, golden.get_element_count()));
  return tolerance;
}

// A gradient is a running sum over the micro-batches of its rank.
bool ToleranceCalculator::sums_cover_same_data(const Link& link) const {
  const Run &target = match_.get_run(target_side), &golden = match_.get_run(golden_side);
  if (target.properties.records_micro_batch_gradients || golden.properties.records_micro_batch_gradients) {
    const auto is_running_sum = [](const Operand& operand) {
      return std::ranges::any_of(operand.get_members(), [](const Member& member) {
        return member.value != nullptr && member.value->has_previous;
      });
    };
    return std::ranges::none_of(link.operands, is_running_sum);
  }
  if (target.layout->dp == golden.layout->dp && target.micro_batch_keys.size() == golden.micro_batch_keys.size())
    return true;
  const uint32_t micro_batch_count = link.operands[target_side].grid.micro_batch_count;
  return (micro_batch_count == 1 || micro_batch_count != link.operands[golden_side].grid.micro_batch_count) &&
         has_all_replicas(target) && has_all_replicas(golden);
}

ToleranceOptions ToleranceCalculator::compute_options(const Link& link) {
  const MergedNode& node = *match_.get_node(link.row);
  const bool in_experts = node.in_experts || match_.get_node(link, golden_side).in_experts;
  const SlotRule* rule = tolerance_rules_.find(node, link.name);
  ToleranceOptions options{{match_.get_role(link, target_side), match_.get_role(link, golden_side)},
                           compute_link_tolerance(link)};
  if (rule != nullptr) options.tolerance.relative.fill(rule->tolerance);
  const bool holds_same_shards =
      link.section == Section::parameter && input_.get_layout(target_side).tp == input_.get_layout(golden_side).tp;
  options.compare_by_rank = (has_same_sharding_ || holds_same_shards) && (!in_experts || has_same_expert_layout_);
  options.require_equal_checksums = has_equal_layouts_ && !input_.has_baseline() && rule == nullptr;
  options.use_increments = link.section == Section::gradient && !sums_cover_same_data(link);
  options.accept_any_placement =
      node.is_api() || options.roles[target_side].sums_over_data || options.roles[golden_side].sums_over_data;
  options.may_lack_members = has_all_ranks_ && (in_experts || link.is_pooled || link.section == Section::gradient);
  return options;
}

double ToleranceCalculator::compute_drift_tolerance(const Link& link, Measure measure, ToleranceOptions options) const {
  if (link.section != Section::parameter || input_.step == 0 ||
      gradients_epsilon_ <= options.tolerance.recording_epsilon)
    return NAN;
  options.tolerance.relative = model_.compute_tolerance(Use::weight, gradients_epsilon_).relative;
  options.require_equal_checksums = false;
  const ComparisonOutcome outcome = compare_operands(link.operands[target_side], link.operands[golden_side], options);
  return outcome.get_severity() <= 1 ? options.tolerance.relative[measure] : NAN;
}

double ToleranceCalculator::widen_by_baseline(const Link& link, const TensorOutcome* elements,
                                              ToleranceOptions& options) const {
  const Operand& baseline = match_.baseline_operands[match_.get_index(link)];
  if (!baseline.exists() || !baseline.get_value().is_tensor()) return 1;
  const Use use = get_tensor_use(link);
  ToleranceOptions baseline_options = options;
  baseline_options.compare_by_rank = false;
  baseline_options.accept_any_placement = true;
  baseline_options.use_increments =
      link.section == Section::gradient && input_.get_layout(baseline_side).dp != input_.get_layout(golden_side).dp;
  if (use != Use::activation && use != Use::weight && link.get_value().is_float_tensor())
    baseline_options.scale = compute_explained_scales(match_.get_run(baseline_side), match_.get_run(golden_side))[0];
  const ComparisonOutcome outcome = compare_operands(baseline, link.operands[golden_side], baseline_options);
  PerMeasure errors = outcome.kind == ComparisonOutcome::Kind::measured ? outcome.deviation.errors : PerMeasure{};
  if (elements != nullptr) errors[elementwise_measure] = elements->row.baseline_relative_l2;
  for (size_t i = 0; i < errors.size(); ++i) {
    double& tolerance = options.tolerance.relative[i];
    const double baseline_error = input_.rules->round_off.baseline_factor * errors[i];
    // The error of a statistic may be small by chance. The elementwise error is reliable, so it sets the tolerance.
    const bool is_informative =
        i == elementwise_measure && errors[i] > 0 && link.get_value().get_element_count() >= min_informative_elements;
    if (std::isfinite(baseline_error))
      tolerance = std::max(is_informative ? std::min(tolerance, options.tolerance.recording_epsilon / 2) : tolerance,
                           baseline_error);
  }
  return baseline_options.scale;
}

void ToleranceCalculator::record_outcome(const Link& link, const ComparisonOutcome& outcome, bool agrees) {
  const MergedNode& node = *match_.get_node(link.row);
  const auto is_non_smooth = [&] {
    return input_.rules->non_smooth_activations.matches(to_lower_case(get_text(node.type)));
  };
  if (!node.in_backward && link.section == Section::output &&
      get_or_compute(is_non_smooth_by_type_, node.type, is_non_smooth))
    model_.record_non_smooth_activation(outcome.statistics[golden_side].element_count);
  if (!agrees || (node.is_api() && !is_flat_) || !link.get_value().is_float_tensor() ||
      match_.get_role(link, target_side).sums_over_data)
    return;
  if (link.section == Section::parameter) {
    if (std::exchange(last_weighted_row_, link.row) != link.row) model_.record_module_with_weights();
    return;
  }
  if (!is_flat_ || link.section == Section::output) model_.record_error(outcome.deviation.errors);
  if (is_flat_ && link.section == Section::output && ++flat_call_count_ % calls_per_module == 0)
    model_.record_module_with_weights();
  const double norm = outcome.statistics[golden_side].stats.norm;
  if (node.name.backward && link.section == Section::input && std::isfinite(norm)) incoming_gradient_norm_ = norm;
}

}  // namespace rankdiff
