// Says what a fault looks like, which module is responsible for it, and on which ranks.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "analysis/classify/row_states.hpp"

namespace rankdiff {
namespace {

class RootCauseDescriber {
 public:
  RootCauseDescriber(const Match& match, const RowMeasurements& measurements, const LinkStates& states, uint32_t link)
      : match_(match),
        measurements_(measurements),
        states_(states),
        link_(match.links[link]),
        state_(states.links[link]),
        measurement_(*measurements.links[link]),
        errors_(measurement_.errors),
        cause_{.row = link_.row,
               .link = link,
               .first_mismatch = link,
               .confirming_mismatch = link,
               .is_independent_fault = state_.is_independent,
               .kind = state_.reason,
               .side = state_.side} {}

  RootCause describe_fault() {
    const RowTestResult::Outcome& outcome = state_.test.get_outcome(state_.test.find_worst_test());
    evidence_ = {.pattern = state_.pattern,
                 .relative_l2 = errors_.relative_l2 + std::sqrt(errors_.unmatched_energy),
                 .value = outcome.value,
                 .limit = outcome.limit,
                 .failed_row_count = state_.test.failed_row_count,
                 .row_count = std::ssize(errors_.rows)};
    find_responsible_row();
    locate_worst_row();
    if (evidence_.pattern == FaultPattern::samples) count_samples();
    if (evidence_.pattern == FaultPattern::noise && errors_.pairing != RowPairing::none && may_have_pattern())
      find_pattern();
    find_differing_settings();
    find_kind();
    cause_.ranks = find_ranks();
    cause_.factor = evidence_.factor;
    if (state_.violation != nullptr) cause_.details.violation = *state_.violation;
    cause_.details.rows = std::move(evidence_);
    return std::move(cause_);
  }

 private:
  bool may_have_pattern() const {
    return cause_.kind == Reason::value || cause_.kind == Reason::parameter || cause_.kind == Reason::update;
  }

  // An input that no module returned was computed by the module around the call.
  void find_responsible_row() {
    if (link_.section != Section::input || !is_module_call(match_, link_.row)) return;
    for (int32_t row = match_.rows[link_.row].parent; row != no_node && cause_.row == link_.row;
         row = match_.rows[row].parent) {
      if (is_module_call(match_, row) && match_.rows[row].target != no_node) cause_.row = row;
    }
  }

  void locate_worst_row() {
    const auto is_non_finite = [&](const RowError& row) { return !row.is_finite(); };
    const int64_t row = cause_.kind == Reason::non_finite
                            ? std::ranges::find_if(errors_.rows, is_non_finite) - errors_.rows.begin()
                            : state_.test.worst_row;
    if (evidence_.pattern == FaultPattern::recomputation) {
      evidence_.row = row;
      evidence_.row_error = state_.test.get_outcome(RowTest::worst_row).value;
    }
    if (row < 0 || row >= std::ssize(errors_.rows)) return;
    evidence_.row = row;
    evidence_.row_error = state_.test.get_outcome(RowTest::worst_row).value;
    evidence_.micro_batch_index = errors_.rows[row].micro_batches[target_side];
    if (errors_.pairing == RowPairing::by_token) {
      evidence_.sample = measurement_.samples->tokens[row].indices[target_side].row;
      evidence_.token = measurement_.samples->tokens[row].position;
    } else if (errors_.pairing == RowPairing::by_sample) {
      // The rows of one micro-batch follow each other, sample by sample.
      const int64_t first_row =
          std::ranges::find(errors_.rows, evidence_.micro_batch_index,
                            [](const RowError& error) { return error.micro_batches[target_side]; }) -
          errors_.rows.begin();
      const auto row_count = std::ranges::count(errors_.rows, evidence_.micro_batch_index,
                                                [](const RowError& error) { return error.micro_batches[target_side]; });
      const int64_t rows_per_sample = std::max<int64_t>(
          1, row_count / measurement_.samples->shapes[target_side][evidence_.micro_batch_index].sample_count);
      evidence_.sample = (row - first_row) / rows_per_sample;
      evidence_.row = (row - first_row) % rows_per_sample;
    }
  }

  void count_samples() {
    const SamplePairs& samples = *measurement_.samples;
    evidence_.sample_counts = samples.sample_counts;
    evidence_.duplicate_counts = samples.duplicate_counts;
    evidence_.different_count = samples.different_count;
    evidence_.unmatched_count = samples.unmatched_count;
    evidence_.counts_tokens = !samples.tokens.empty();
  }

  // True if a factor explains most of the error, or all that exceeds the round-off.
  static bool is_constant_factor(const RowErrors& errors, const LinkState& state) {
    constexpr double max_residual_fraction = 0.5;
    return errors.factor == 0 || (errors.factor_residual < max_residual_fraction * std::abs(errors.factor - 1) &&
                                  errors.factor_residual < std::max(state.test.get_outcome(RowTest::l2).limit,
                                                                    0.01 * std::abs(errors.factor - 1)));
  }

  // The position from which on all tokens are far worse than any before it; -1 if there is none.
  int64_t find_first_wrong_position() const {
    if (errors_.pairing != RowPairing::by_token) return -1;
    std::map<int32_t, std::array<double, 2>> sums;
    for (const auto& [token, row] : std::views::zip(measurement_.samples->tokens, errors_.rows)) {
      if (row.is_finite())
        sums[token.position] = {sums[token.position][0] + row.difference, sums[token.position][1] + row.golden};
    }
    const double limit = state_.test.get_outcome(RowTest::l2).limit;
    const auto is_wrong = [&](const auto& entry) { return entry.second[0] > limit * limit * entry.second[1]; };
    const auto first = std::ranges::find_if(sums, is_wrong);
    // Token 0 attends only to itself, so any fault in attention starts at token 1.
    return first != sums.end() && first->first > 1 && std::next(first) != sums.end() &&
                   std::all_of(first, sums.end(), is_wrong)
               ? first->first
               : -1;
  }

  void find_pattern() {
    constexpr int64_t min_rows_per_failure = 8;
    if (is_constant_factor(errors_, state_) && errors_.pairing != RowPairing::by_statistics) {
      evidence_.pattern = FaultPattern::factor;
      evidence_.factor = errors_.factor;
      find_common_gradient_factor();
    } else if (const int64_t position = find_first_wrong_position(); position >= 0) {
      evidence_.pattern = FaultPattern::from_position;
      evidence_.token = position;
    } else if (evidence_.failed_row_count > 0 &&
               evidence_.failed_row_count * min_rows_per_failure <= evidence_.row_count) {
      evidence_.pattern = FaultPattern::few_rows;
    } else if (state_.test.find_worst_test() == RowTest::slope && std::abs(state_.test.slope) < 1) {
      evidence_.pattern = FaultPattern::bias;
      evidence_.factor = std::sqrt((1 + state_.test.slope) / (1 - state_.test.slope));
      find_common_gradient_factor();
    }
    if (evidence_.pattern < FaultPattern::loss_factor) find_uneven_factors();
  }

  bool is_reduced_gradient() const {
    return link_.section == Section::reduced_gradient || link_.section == Section::final_gradient;
  }

  // If most gradients have this factor, no one module is responsible. It is the loss's if the backward pass has it.
  void find_common_gradient_factor() {
    if (!is_reduced_gradient()) return;
    int count = 0, equal_count = 0;
    for (const Link& link : match_.links) {
      const RowErrors& errors = measurements_.links[match_.get_index(link)]->errors;
      if (link.section != link_.section || !std::isfinite(errors.factor) ||
          match_.get_node(link.row)->segment != match_.get_node(link_.row)->segment)
        continue;
      ++count;
      equal_count += std::abs(errors.factor - evidence_.factor) < std::abs(errors.factor - 1) / 2;
    }
    if (2 * equal_count <= count || count == 1) return;
    const bool has_backward_factor = std::ranges::any_of(
        measurements_.scales, [&](const BackwardScale& scale) { return scale.min_ratio != 1 || scale.max_ratio != 1; });
    evidence_.pattern = has_backward_factor && link_.section == find_first_reduced_section()
                            ? FaultPattern::loss_factor
                            : FaultPattern::reduction_factor;
    if (evidence_.pattern == FaultPattern::loss_factor) evidence_.max_factor = measurements_.scales[0].max_ratio;
  }

  Section find_first_reduced_section() const {
    const auto is_compared = [](const Link& link) {
      return link.section == Section::reduced_gradient && link.is_paired();
    };
    return std::ranges::any_of(match_.links, is_compared) ? Section::reduced_gradient : Section::final_gradient;
  }

  void find_uneven_factors() {
    constexpr double max_even_ratio = 1.001;
    for (const BackwardScale& scale : measurements_.scales) {
      if (!is_reduced_gradient() || scale.max_ratio < scale.min_ratio * (max_even_ratio + 4 * scale.uncertainty))
        continue;
      evidence_.pattern = FaultPattern::uneven_factors;
      evidence_.factor = scale.min_ratio;
      evidence_.max_factor = scale.max_ratio;
    }
  }

  // The settings of a backward call, a gradient or a buffer are those of the module's forward call.
  void find_differing_settings() {
    const Symbol path = match_.get_node(cause_.row)->path;
    const bool is_update = link_.section == Section::update || link_.section == Section::optimizer_state;
    const std::string prefix =
        is_update ? fmt::format("settings.{}.", get_weight_name({link_.name, link_.section})) : "";
    for (const Link& link : match_.links) {
      const MergedNode& node = *match_.get_node(link.row);
      if (states_.links[match_.get_index(link)].reason != Reason::setting || node.path != path || node.is_api() ||
          link.section == Section::output)
        continue;
      // Sizes and switches follow the layout.
      if (!is_update && !match_.input->has_equal_layouts() && link.get_value().kind == ValueKind::integer) continue;
      if (is_update ? link.row == link_.row && get_text(link.name).starts_with(prefix) : node.is_module())
        evidence_.setting_links.push_back(match_.get_index(link));
    }
  }

  // True if the error without the slope is about that of the inputs.
  bool is_explained_by_slope() const {
    constexpr double max_gain = 2;
    return evidence_.pattern == FaultPattern::bias &&
           state_.test.get_outcome(RowTest::l2).value <
               std::hypot(state_.test.slope, max_gain * state_.test.inherited_error);
  }

  void find_kind() {
    const auto is_argument = [&](uint32_t link) {
      return match_.links[link].section == Section::input && match_.links[link].get_value().kind == ValueKind::real;
    };
    const bool is_model_input =
        link_.section == Section::input && cause_.row == link_.row && !match_.get_node(link_.row)->in_backward;
    if (cause_.kind != Reason::value && cause_.kind != Reason::parameter && cause_.kind != Reason::update) return;
    // Shards that were taken for replicas differ too, but then all of them are wrong.
    if (!measurement_.replica_ranks.empty()) cause_.kind = Reason::replica_mismatch;
    if (cause_.kind != Reason::value) return;
    if (is_model_input) {
      cause_.kind = Reason::input;
    } else if (evidence_.pattern == FaultPattern::factor || is_explained_by_slope() ||
               evidence_.pattern >= FaultPattern::loss_factor) {
      cause_.kind = Reason::scale;
    } else if (std::ranges::any_of(evidence_.setting_links, is_argument)) {
      cause_.kind = Reason::argument;
    }
  }

  // The ranks whose rows are far worse than the best rank's, or else all that hold the slot.
  std::vector<int> find_ranks() const {
    if (!state_.ranks.empty()) return state_.ranks;
    if (cause_.side != target_side || !link_.operands[target_side].exists()) return {};
    if (!measurement_.replica_ranks.empty()) return measurement_.replica_ranks;
    const Run& run = match_.get_run(target_side);
    const bool is_by_micro_batch = !is_parameter_shaped(link_.section) && errors_.pairing != RowPairing::summed;
    std::map<std::pair<int32_t, int32_t>, std::array<double, 2>> sums;  // by replica and rank
    for (const RowError& row : errors_.rows) {
      auto& [difference, energy] =
          sums[{is_by_micro_batch ? run.micro_batch_keys[row.micro_batches[target_side]].replica : -1, row.rank}];
      difference += row.is_finite() ? row.difference : 0;
      energy += row.is_finite() ? std::max(row.target, row.golden) : 0;
    }
    const auto get_error = [](const auto& entry) {
      return entry.second[0] > 0 ? std::sqrt(entry.second[0] / entry.second[1]) : 0;
    };
    constexpr double min_contrast = 3;
    const double worst_error = sums.empty() ? 0 : get_error(*std::ranges::max_element(sums, {}, get_error));
    std::vector<int> ranks = link_.operands[target_side].get_ranks();
    const auto is_correct = [&](int rank) {
      return std::ranges::none_of(sums, [&](const auto& entry) {
        const auto [replica, holder] = entry.first;
        return get_error(entry) * min_contrast >= worst_error &&
               (holder == rank || (holder == RowMatrix::several_ranks &&
                                   (replica < 0 || replica == run.layout->get_coordinates(rank).dp)));
      });
    };
    if (!std::ranges::all_of(ranks, is_correct)) std::erase_if(ranks, is_correct);
    return ranks;
  }

  const Match& match_;
  const RowMeasurements& measurements_;
  const LinkStates& states_;
  const Link& link_;
  const LinkState& state_;
  const RowMeasurement& measurement_;
  const RowErrors& errors_;
  RootCause cause_;
  RowEvidence evidence_;
};

}  // namespace

RootCause describe_root_cause(const Match& match, const RowMeasurements& measurements, const LinkStates& states,
                              uint32_t link) {
  return RootCauseDescriber(match, measurements, states, link).describe_fault();
}

}  // namespace rankdiff
