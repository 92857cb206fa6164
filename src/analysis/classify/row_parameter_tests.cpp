// Tests what a step computes for the parameters: their gradients, before and after the reduction, the optimizer's state
// and update, and the buffers. Nothing consumes these, so each stands alone.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "analysis/classify/row_link_tester.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

using Outcome = LinkState::Outcome;

// What the tests so far have shown of one parameter.
struct ParameterState {
  Inputs gradient;  // of the latest stage that was compared
  Section gradient_section = Section::parameter;
  const RowErrors* gradient_rows = nullptr;
  Inputs state;
  std::vector<const RowErrors*> state_rows;
  LinkList failed_micro_batch_gradients;
};

class ParameterTester {
 public:
  ParameterTester(const ParameterContexts& contexts, LinkTester& tester)
      : contexts_(contexts), tester_(tester), match_(tester.get_match()), limits_(tester.get_limits()) {
    for (const ParameterContext& context : contexts | std::views::values) {
      whole_model_.forward.merge_errors(context.forward);
      whole_model_.backward.merge(context.backward);
    }
  }

  void test_all(std::vector<uint32_t> links) {
    // The state is an input of the update.
    const auto get_stage = [&](uint32_t link) {
      const Section section = match_.links[link].section;
      return section == Section::update            ? Section::optimizer_state
             : section == Section::optimizer_state ? Section::update
                                                   : section;
    };
    std::ranges::stable_sort(links, {}, get_stage);
    for (const uint32_t link : links) {
      const Link& current = match_.links[link];
      for (const Side side : match_.input->get_sides())
        has_section_[side][current.section] |= current.operands[side].exists();
      if (current.section == Section::gradient)
        owners_[hash_contents(current.get_value())].push_back(match_.get_node(current.row)->path);
    }
    for (const uint32_t index : links) {
      const Link& link = match_.links[index];
      LinkState* state = tester_.begin_test(link);
      if (state == nullptr) {
        settle_untested(link);
        continue;
      }
      switch (link.section) {
        case Section::update:
          test_weight_update(link);
          break;
        case Section::optimizer_state:
          test_optimizer_state(link);
          break;
        case Section::updated_buffer:
          test_buffer(link);
          break;
        default:
          test_gradient(link);
      }
      state->is_terminal = link.section != Section::gradient;
      state->is_proof |= state->fails() && state->is_terminal;
    }
  }

 private:
  ParameterState& get_parameter(const Link& link) {
    return parameters_[link.weight != no_link ? link.weight
                                              : combine_hashes(match_.get_node(link.row)->path,
                                                               intern(get_weight_name({link.name, link.section})))];
  }

  // A module that was never called, or gave no gradient back, takes the context of the module around it.
  const ParameterContext& find_context(Symbol path) const {
    for (std::string_view text = get_text(path);; text = text.substr(0, text.contains('.') ? text.rfind('.') : 0)) {
      const auto context = contexts_.find(intern(text));
      if (context != contexts_.end() && context->second.has_backward) return context->second;
      if (text.empty()) return whole_model_;
    }
  }

  void settle_untested(const Link& link) {
    LinkState& state = tester_.get_state(link);
    const LinkState* weight = link.weight != no_link ? &tester_.get_state(match_.links[link.weight]) : nullptr;
    if (state.reason == Reason::sizes_differ) {
      // A sum over micro-batches has no statistics by which to compare it through another order of its elements.
      state.is_suppressed = link.section == Section::gradient || link.section == Section::optimizer_state;
    }
    // One run trains a weight that the other leaves alone.
    const bool is_required = link.section == Section::final_gradient || link.section == Section::update;
    const MergedStatistics& statistics = tester_.get_measurement(link).statistics[link.get_side()];
    if (state.reason == Reason::no_partner && is_required && weight != nullptr && weight->outcome == Outcome::passes &&
        statistics.stats.norm != 0 && has_section_[get_other_side(link.get_side())][link.section] &&
        !has_paired_copy(link) &&
        (link.section == Section::final_gradient || get_parameter(link).gradient_section != Section::parameter) &&
        !match_.get_run(get_other_side(link.get_side())).graph.is_partial && !match_.get_node(link.row)->in_experts) {
      state.outcome = Outcome::fails;
      state.reason = link.section == Section::update ? Reason::update : Reason::structure;
      state.pattern = FaultPattern::one_run_only;
      state.is_proof = state.is_terminal = true;
    }
  }

  // A tied weight is listed under each module that owns it, and the other run may have only one of those.
  bool has_paired_copy(const Link& link) const {
    return std::ranges::any_of(match_.links, [&](const Link& other) {
      return other.section == link.section && other.is_paired() &&
             are_identical(other.operands[link.get_side()].get_value(), link.get_value());
    });
  }

  // A gradient is a sum over the tokens. If its terms cancel, its error is that of a sum of unrelated terms.
  static double estimate_term_norm(const Link& link, const ParameterContext& context, double element_count) {
    const double gradient_norm = context.gradient.stats.norm;
    const auto shape = link.get_value().get_shape();
    double norm = shape.size() <= 1 ? gradient_norm : 0;
    if (shape.size() > 1 && context.is_linear && context.input.element_count > 0)
      norm = gradient_norm * context.input.stats.norm / std::sqrt(context.input.element_count) *
             std::sqrt(element_count / static_cast<double>(std::max(shape[0], shape[1])));
    return std::isfinite(norm) ? norm : 0;
  }

  // The ratio of the gradients of a stage to those of the backward pass, as clipping and a loss scale change it.
  double get_stage_ratio(Section section) const {
    const auto energy = golden_energies_.find(section), base = golden_energies_.find(Section::gradient);
    return energy != golden_energies_.end() && base != golden_energies_.end() && base->second > 0
               ? std::sqrt(energy->second / base->second)
               : 1;
  }

  void measure_stage(Section section) {
    if (golden_energies_.contains(section)) return;
    std::array<double, 2> energies{};
    for (const Link& link : match_.links) {
      const RowErrors& errors = tester_.get_measurement(link).errors;
      if (link.section != section || errors.pairing == RowPairing::by_statistics) continue;
      for (const RowError& row : errors.rows) {
        if (row.is_finite())
          energies = {energies[0] + row.target * errors.energy_unit, energies[1] + row.golden * errors.energy_unit};
      }
    }
    golden_energies_[section] = energies[1];
    if (section != Section::final_gradient && energies[1] > 0)
      total_norm_error_ = std::abs(std::sqrt(energies[0] / energies[1]) - 1);
  }

  // A row of a gradient may belong to a rare token or a nearly dead feature, so single rows have no limit.
  void test_gradient(const Link& link) {
    measure_stage(link.section);
    const RowMeasurement& measurement = tester_.get_measurement(link);
    const ParameterContext& context = find_context(match_.get_node(link.row)->path);
    ParameterState& parameter = get_parameter(link);
    const bool has_earlier_stage =
        parameter.gradient_section != Section::parameter && parameter.gradient_section != link.section;
    Inputs inputs = has_earlier_stage ? parameter.gradient : context.backward;
    const auto owners = owners_.find(hash_contents(link.get_value()));
    const bool is_tied = link.section == Section::gradient && owners->second.size() > 1;
    for (const Symbol owner : is_tied ? owners->second : std::vector<Symbol>())
      inputs.merge(find_context(owner).backward);
    Computation computation = tester_.make_computation(
        link, has_earlier_stage || (context.is_linear && !is_tied) ? limits_.linear_gain : limits_.backward_gain);
    computation.slope_gain = has_earlier_stage ? 1 : limits_.slope_gain - context.is_linear;
    computation.reference_norm = estimate_term_norm(link, context, measurement.statistics[golden_side].element_count) *
                                 get_stage_ratio(link.section);
    if (!has_earlier_stage && context.is_non_smooth)
      computation.flip_error = tester_.compute_flip_error(link, inputs.forward_error);
    for (const BackwardScale& scale : tester_.get_measurements().scales)
      computation.extra_slope = std::max(
          computation.extra_slope, link.section != Section::gradient ? limits_.slope_sigmas * scale.uncertainty : 0);
    // Clipping divides by the norm of all gradients, which has an error of its own, and is rounded to their dtype.
    if (link.section == Section::final_gradient) {
      const double clipping_error =
          std::min(total_norm_error_, limits_.linear_gain * whole_model_.backward.profile.total_l2) +
          (golden_energies_.contains(Section::reduced_gradient)
               ? 2 * std::max(get_epsilon(link.operands[target_side].get_value().dtype),
                              get_epsilon(link.operands[golden_side].get_value().dtype))
               : 0);
      computation.extra_slope += clipping_error;
      inputs.profile.total_l2 += clipping_error;
    }
    const std::optional<ErrorProfile> profile =
        tester_.finish_test(link, test_rows(measurement, inputs.profile, computation, limits_), inputs);
    LinkState& state = tester_.get_state(link);
    check_gradient_layout(link, state);
    if (parameter.gradient_section != link.section) parameter.gradient = {};
    parameter.gradient_section = link.section;
    parameter.gradient_rows = state.outcome == Outcome::passes ? &measurement.errors : nullptr;
    parameter.gradient.profile.merge(*profile);
    if (state.fails()) parameter.gradient.add_failed_link(match_.get_index(link));
    if (state.fails() && link.section == Section::gradient)
      parameter.failed_micro_batch_gradients.push_back(match_.get_index(link));
    // A factor may lie on either side of a module's boundary, if its weights' gradients agree.
    for (const uint32_t failure : state.outcome == Outcome::passes ? context.backward.failed_links : LinkList()) {
      if (match_.get_node(match_.links[failure].row)->path == match_.get_node(link.row)->path &&
          match_.links[failure].section == Section::input)
        tester_.contain_failure(failure, measurement.errors.relative_l2);
    }
    // The reduction may complete what one backward pass leaves, as it does for a weight that two stages share.
    if (state.outcome == Outcome::passes && link.section != Section::gradient) {
      for (const uint32_t failure : parameter.failed_micro_batch_gradients)
        tester_.contain_failure(failure, measurement.errors.relative_l2);
    }
  }

  void check_gradient_layout(const Link& link, LinkState& state) const {
    const RowMeasurement& measurement = tester_.get_measurement(link);
    if (state.outcome != Outcome::passes || link.section == Section::gradient) return;
    for (const Side side : {target_side, golden_side}) {
      const RowArrangement& arrangement = measurement.arrangements[side];
      const bool is_unreduced = arrangement.data == Join::sum ||
                                (arrangement.inner == Join::sum && !link.operands[side].get_value().declared_partial);
      if (!is_unreduced) continue;
      state.outcome = Outcome::fails;
      state.reason = Reason::missing_reduction;
      state.side = side;
      return;
    }
  }

  void test_optimizer_state(const Link& link) {
    ParameterState& parameter = get_parameter(link);
    const RowMeasurement& measurement = tester_.get_measurement(link);
    Computation computation = tester_.make_computation(link, limits_.backward_gain);
    Inputs inputs = parameter.gradient;
    // A state is as uncertain as the gradient itself, which may be all round-off.
    const double gradient_error =
        parameter.gradient_rows != nullptr ? parameter.gradient_rows->relative_l2 : inputs.profile.total_l2;
    inputs.profile.total_l2 = std::max(inputs.profile.total_l2, gradient_error);
    computation.extra_slope = limits_.slope_gain * gradient_error;
    if (match_.input->step > 0 && gradient_error > 0) computation.flip_error = limits_.state_error;
    const std::optional<ErrorProfile> profile =
        tester_.finish_test(link, test_rows(measurement, inputs.profile, computation, limits_), inputs);
    LinkState& state = tester_.get_state(link);
    if (state.fails()) state.reason = Reason::update;
    if (state.outcome != Outcome::passes) return;
    parameter.state.profile.merge(*profile);
    parameter.state_rows.push_back(&measurement.errors);
  }

  void test_weight_update(const Link& link) {
    const ParameterState& parameter = get_parameter(link);
    const RowMeasurement& measurement = tester_.get_measurement(link);
    Inputs inputs = parameter.gradient;
    RowTestResult test;
    if (measurement.errors.pairing == RowPairing::by_statistics) {
      // These are the statistics of the weight after the step.
      Computation computation =
          tester_.make_computation(link, match_.input->rules->round_off.drift_per_step * (match_.input->step + 1));
      computation.flip_error =
          link.get_value().get_shape().size() == 1
              ? limits_.flip_factor * std::sqrt(inputs.profile.total_l2) + 2 * get_gradient_error(parameter)
              : 0;
      test = test_rows(measurement, inputs.profile, computation, limits_);
    } else {
      test = test_update(measurement, collect_update_inputs(link, parameter), limits_);
    }
    const bool is_testable = std::isfinite(test.get_outcome(RowTest::l2).limit);
    tester_.finish_test(link, std::move(test), inputs);
    LinkState& state = tester_.get_state(link);
    if (state.outcome == Outcome::passes && state.test.limit_source != LimitSource::rule &&
        hides_different_rate(link, state.test)) {
      state.outcome = Outcome::fails;
      state.pattern = FaultPattern::noise;
    }
    if (state.fails()) state.reason = Reason::update;
    if (is_testable || state.outcome != Outcome::passes) return;
    state.outcome = Outcome::untested;
    state.reason = Reason::drift;
    state.is_suppressed = true;
  }

  // True if the recorded learning rates differ, by less than the round-off of the update lets its test see.
  bool hides_different_rate(const Link& update, const RowTestResult& test) const {
    constexpr double min_difference = 1e-3;
    const auto links = match_.get_links(update.row);
    const auto rate = std::ranges::find(
        links, intern(fmt::format("settings.{}.lr", get_weight_name({update.name, update.section}))), &Link::name);
    if (rate == links.end() || !rate->is_paired() || rate->is_ignored) return false;
    const auto [low, high] = std::ranges::minmax(
        {rate->operands[target_side].get_value().stats.max, rate->operands[golden_side].get_value().stats.max});
    const double difference = (high - low) / high;
    // A 16-bit weight may round both updates alike.
    const bool is_rounded = get_epsilon(update.get_value().dtype) > get_epsilon(DType::float32);
    return difference > min_difference &&
           (is_rounded ||
            difference < 2 * std::min(test.get_outcome(RowTest::l2).limit, test.get_outcome(RowTest::slope).limit));
  }

  static double get_gradient_error(const ParameterState& parameter) {
    return parameter.gradient_rows != nullptr ? parameter.gradient_rows->relative_l2 : 0;
  }

  UpdateInputs collect_update_inputs(const Link& link, const ParameterState& parameter) const {
    UpdateInputs inputs{parameter.state_rows, parameter.gradient.profile};
    if (parameter.gradient_rows != nullptr) inputs.rows.push_back(parameter.gradient_rows);
    std::erase_if(inputs.rows, [](const RowErrors* errors) { return errors->pairing == RowPairing::by_statistics; });
    // Format 1 has the gradients only before clipping, and no rows of the state.
    inputs.profile.merge(
        {.total_l2 = parameter.state.profile.total_l2, .slope = {-total_norm_error_, total_norm_error_}});
    const auto get_epsilons = [](const Link& source) {
      return std::ranges::minmax({get_epsilon(source.operands[target_side].get_value().dtype),
                                  get_epsilon(source.operands[golden_side].get_value().dtype)});
    };
    const auto [fine, coarse] = get_epsilons(link);
    // Runs that compute with weights of one dtype must also update them in one dtype: a missing master copy is a fault.
    const bool has_paired_weight = link.weight != no_link && match_.links[link.weight].is_paired();
    const bool differ_throughout =
        has_paired_weight && get_epsilons(match_.links[link.weight]).min != get_epsilons(match_.links[link.weight]).max;
    // The recorder subtracts sketches where it saw no optimizer's step, and format 1 always does.
    const bool is_difference_of_sketches = !std::ranges::any_of(match_.get_links(link.row), [](const Link& other) {
      return other.section == Section::setting && other.is_paired();
    }) || std::ranges::any_of(link.operands, [](const Operand& operand) {
      return get_row_location(operand.get_value().file).value_or(RowLocation{}).subtrahend_offset >= 0;
    });
    const double weight_norm = tester_.get_measurement(link).statistics[golden_side].stats.norm;
    const double fp32_norm =
        (is_difference_of_sketches ? limits_.accumulation : 1) * get_epsilon(DType::float32) * weight_norm;
    inputs.rounding_norm = std::max(limits_.rounding * (differ_throughout ? coarse : fine) * weight_norm, fp32_norm);
    inputs.systematic_norm = differ_throughout && fine != coarse ? inputs.rounding_norm : fp32_norm;
    return inputs;
  }

  void test_buffer(const Link& link) {
    const RowMeasurement& measurement = tester_.get_measurement(link);
    // The input is unknown if the module was not called, or was compiled.
    const auto entry = contexts_.find(match_.get_node(link.row)->path);
    const ParameterContext& context =
        entry != contexts_.end() && entry->second.input.element_count > 0 ? entry->second : whole_model_;
    Computation computation = tester_.make_computation(link, limits_.forward_gain);
    // A running mean is a sum that may cancel, times a momentum of about this size.
    constexpr double momentum = 0.1;
    if (context.input.element_count > 0 && std::isfinite(context.input.stats.norm))
      computation.reference_norm =
          momentum * context.input.stats.norm *
          std::sqrt(measurement.statistics[golden_side].element_count / context.input.element_count);
    tester_.finish_test(
        link,
        link.get_value().is_float_tensor()
            ? test_rows(measurement, context.forward.profile, computation, limits_)
            : test_selection(measurement, context.forward.profile, context.forward.profile.total_l2, limits_),
        context.forward);
    if (LinkState& state = tester_.get_state(link); state.fails()) state.reason = Reason::parameter;
  }

  const ParameterContexts& contexts_;
  LinkTester& tester_;
  const Match& match_;
  const RowLimits& limits_;
  ParameterContext whole_model_;
  std::map<uint64_t, ParameterState> parameters_;
  std::map<uint64_t, std::vector<Symbol>> owners_;  // the modules that list a gradient, by its contents
  std::array<std::map<Section, bool>, 2> has_section_;
  std::map<Section, double> golden_energies_;
  double total_norm_error_ = 0;  // before clipping
};

}  // namespace

void test_parameter_results(std::vector<uint32_t> links, const ParameterContexts& contexts, LinkTester& tester) {
  ParameterTester(contexts, tester).test_all(std::move(links));
}

}  // namespace rankdiff
