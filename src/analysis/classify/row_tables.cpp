#include "analysis/classify/row_tables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>

namespace rankdiff {
namespace {

std::vector<TokenError> compute_errors_by_position(const RowMeasurement& measurement) {
  std::map<int32_t, std::array<double, 2>> sums;
  for (const auto& [token, row] : std::views::zip(measurement.samples->tokens, measurement.errors.rows)) {
    if (row.target == 0 && row.golden == 0) continue;
    auto& [difference, energy] = sums[token.position];
    difference += row.difference;
    energy += row.golden;
  }
  std::vector<TokenError> errors;
  errors.reserve(sums.size());
  for (const auto& [position, sum] : sums)
    errors.push_back({position, sum[0] == 0 ? 0 : static_cast<float>(std::sqrt(sum[0] / sum[1]))});
  return errors;
}

TensorOutcome make_tensor_outcome(const RowMeasurement& measurement, const LinkState& state) {
  const RowErrors& errors = measurement.errors;
  double difference = 0, energy = 0;
  for (const RowError& row : errors.rows) {
    difference += row.difference;
    energy += row.golden;
  }
  TensorOutcome outcome{
      .is_compared = true,
      .row = {.relative_l2 = difference == 0 ? 0 : std::sqrt(difference / energy),
              .cosine = std::copysign(std::sqrt(1 - errors.factor_residual * errors.factor_residual), errors.factor),
              .euclidean_distance = std::sqrt(difference * errors.energy_unit),
              .baseline_relative_l2 = measurement.baseline_error,
              .is_estimate = OptionalBool::yes},
      .is_by_token = errors.pairing == RowPairing::by_token};
  if (difference == 0) outcome.row.cosine = 1;
  const auto get_limit = [&](RowTest test) {
    return std::isfinite(state.test.get_outcome(test).limit) ? state.test.get_outcome(test).limit : NAN;
  };
  outcome.row.slope = state.test.slope;
  outcome.row.slope_error = state.test.slope_error;
  outcome.row.l2_limit = get_limit(RowTest::l2);
  outcome.row.slope_limit = get_limit(RowTest::slope);
  outcome.row.row_limit = get_limit(RowTest::worst_row);
  outcome.row.limit_source = state.test.limit_source;
  if (const int64_t row = state.test.worst_row; row >= 0 && row < std::ssize(errors.rows) && difference != 0) {
    const SampleIndex* token = outcome.is_by_token ? &measurement.samples->tokens[row].indices[target_side] : nullptr;
    outcome.row.worst_position =
        intern(token != nullptr ? fmt::format("[{}, {}, :]", token->row, token->column) : fmt::format("[{}, :]", row));
    outcome.row.worst_rank = errors.rows[row].rank;
    outcome.row.worst_row_error = state.test.get_outcome(RowTest::worst_row).value;
  }
  return outcome;
}

// The view by token has a line for each layer, and inner modules add nothing to that.
bool has_token_view(const Match& match, const Link& link, bool is_training) {
  const MergedNode& node = *match.get_node(link.row);
  return link.section == Section::output && !node.in_backward && link.get_value().is_float_tensor() &&
         (!is_training || is_numbered(node.path) || !get_text(node.path).contains('.'));
}

}  // namespace

Measurements tabulate_row_measurements(const Match& match, const RowMeasurements& measurements,
                                       const LinkStates& states, std::span<const RootCause> root_causes) {
  Measurements result{std::vector<Measurement>(match.links.size())};
  const bool is_training = std::ranges::contains(match.links, Section::gradient, &Link::section);
  for (const auto& [index, measurement] : std::views::enumerate(result.links)) {
    const RowMeasurement& rows = *measurements.links[index];
    const LinkState& state = states.links[index];
    const Link& link = match.links[index];
    measurement.statistics = rows.statistics;
    measurement.reason = state.reason;
    if (!link.is_paired() || rows.errors.pairing == RowPairing::none) continue;
    const RowTestResult::Outcome& outcome = state.test.get_outcome(state.test.find_worst_test());
    measurement.result = state.fails() ? Measurement::Result::differs : Measurement::Result::agrees;
    measurement.error = static_cast<float>(outcome.value);
    measurement.tolerance = std::isfinite(outcome.limit) ? static_cast<float>(outcome.limit) : NAN;
    if (rows.errors.pairing == RowPairing::by_statistics) continue;
    TensorOutcome& tensor = result.elements.compared[index] = make_tensor_outcome(rows, state);
    const bool is_origin = std::ranges::contains(root_causes, index, &RootCause::first_mismatch);
    if (tensor.is_by_token && has_token_view(match, link, is_training && !is_origin))
      tensor.tokens = compute_errors_by_position(rows);
    const Symbol path = match.get_node(link.row)->path;
    if (link.section == Section::output && tensor.is_by_token && !link.get_value().is_float_tensor() &&
        state.test.failed_row_count > 0 && !state.fails() &&
        !std::ranges::contains(result.reroutings, path, &Rerouting::module))
      result.reroutings.push_back({path, state.test.failed_row_count, std::ssize(rows.errors.rows), true});
  }
  for (const RootCause& root_cause : root_causes)
    result.links[root_cause.first_mismatch].micro_batch_index =
        root_cause.details.rows.value_or(RowEvidence{}).micro_batch_index;
  return result;
}

}  // namespace rankdiff
