#include "rankdiff/analysis/tolerance/row_tests.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

namespace rankdiff {
namespace {

// With fewer rows, their spread does not tell the slope's standard error.
constexpr double min_slope_row_count = 8;

double square(double value) { return value * value; }

// Of the positive values. A sample suffices; its odd stride does not keep to one position of the sequences.
double find_median(std::vector<float> values) {
  std::erase_if(values, [](float value) { return !(value > 0); });
  if (values.empty()) return 0;
  constexpr size_t min_sample_count = 128;
  const size_t stride = values.size() / min_sample_count | 1U, sample_count = values.size() / stride;
  for (size_t i = 0; i < sample_count; ++i) values[i] = values[i * stride];
  values.resize(sample_count);
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

uint64_t get_row_space(const RowMeasurement& measurement) {
  const RowErrors& errors = measurement.errors;
  if (errors.pairing != RowPairing::by_token && errors.pairing != RowPairing::by_sample) return 0;
  return combine_hashes(reinterpret_cast<uintptr_t>(measurement.samples), errors.pairing, errors.rows.size());
}

float get_energy(const RowError& row) { return std::max(row.target, row.golden); }

double find_median_energy(const RowErrors& errors) {
  return find_median(errors.rows | std::views::transform(get_energy) | std::ranges::to<std::vector>());
}

// A small row is measured against `min_energy`, since its error comes from terms of that size.
std::vector<float> compute_row_errors(const RowErrors& errors, double min_energy) {
  const auto compute_error = [&](const RowError& row) {
    if (!row.is_finite() || !(row.difference > 0)) return 0.0F;
    return std::sqrt(row.difference / std::max({get_energy(row), static_cast<float>(min_energy), row.difference / 4}));
  };
  return errors.rows | std::views::transform(compute_error) | std::ranges::to<std::vector>();
}

struct WeightedErrors {
  double l2 = 0, slope = 0, slope_error = 0, energy = 0;
  double effective_row_count = 0;

  SlopeRange get_slope_range() const { return {std::min(slope, 0.0), std::max(slope, 0.0), slope_error}; }
};

// The slope is (|T|^2 - |G|^2) / (|T|^2 + |G|^2), which noise in both runs does not bias.
WeightedErrors sum_weighted_errors(const RowErrors& errors, std::span<const float> weights, double min_energy) {
  double target = 0, golden = 0, difference = 0;
  for (const auto& [row, weight] : std::views::zip(errors.rows, weights)) {
    if (!row.is_finite()) continue;
    target += weight * double{row.target};
    golden += weight * double{row.golden};
    difference += weight * double{row.difference};
  }
  const double energy = std::max({target, golden, min_energy, difference / 4});
  if (!(energy > 0)) return {};
  const double total = std::max(target + golden, 2 * min_energy), slope = total > 0 ? (target - golden) / total : 0;
  double squared_residual = 0, squared_energy = 0;
  for (const auto& [row, weight] : std::views::zip(errors.rows, weights)) {
    if (!row.is_finite()) continue;
    squared_energy += square(weight * (double{row.target} + row.golden));
    squared_residual += square(weight * (row.target - row.golden - slope * (row.target + row.golden)));
  }
  return {std::sqrt(difference / energy), slope, total > 0 ? std::sqrt(squared_residual) / total : 0, energy,
          squared_energy > 0 ? square(target + golden) / squared_energy : 0};
}

// No row counts for more than the median one, so that a few large rows do not determine the slope.
WeightedErrors sum_balanced_errors(const RowErrors& errors, std::vector<float> weights, double median,
                                   double min_energy) {
  double energy = 0, balanced_energy = 0;
  for (const auto& [row, weight] : std::views::zip(errors.rows, weights)) {
    if (!row.is_finite()) continue;
    energy += weight * get_energy(row);
    if (get_energy(row) > median) weight *= static_cast<float>(median / get_energy(row));
    balanced_energy += weight * get_energy(row);
  }
  return sum_weighted_errors(errors, weights, energy > 0 ? min_energy * balanced_energy / energy : min_energy);
}

void set_slope_outcome(const WeightedErrors& errors, double min_slope, double max_slope, double tolerance,
                       RowTestResult& result) {
  result.slope = errors.slope;
  result.slope_error = errors.slope_error;
  if (errors.effective_row_count < min_slope_row_count) return;
  result.outcomes[std::to_underlying(RowTest::slope)] = {std::abs(errors.slope),
                                                         (errors.slope > 0 ? max_slope : -min_slope) + tolerance};
}

double get_residual(const WeightedErrors& errors) {
  return std::sqrt(std::max(0.0, errors.l2 * errors.l2 - errors.slope * errors.slope));
}

// How many of `count` selections may change if each does so with the probability `rate`.
double compute_max_changed_count(double count, double rate) {
  constexpr double sigmas = 4, min_expected_count = 0.01, slack = 2;
  const double expected = count * rate;
  return expected + sigmas * std::sqrt(expected) + (expected > min_expected_count ? slack : 0);
}

// The probability that round-off changes one selection, over all tokens.
double compute_tie_rate(const ErrorProfile& inputs, double noise, const RowLimits& limits) {
  if (inputs.rows.empty()) return limits.tie_factor * std::max(noise, inputs.total_l2);
  double sum = 0;
  for (const double error : inputs.rows) sum += std::min(1.0, limits.tie_factor * std::max(error, noise));
  return sum / static_cast<double>(inputs.rows.size());
}

class RowTester {
 public:
  RowTester(const RowMeasurement& measurement, const ErrorProfile& inputs, const Computation& computation,
            const RowLimits& limits)
      : errors_(measurement.errors),
        inputs_(inputs),
        computation_(computation),
        limits_(limits),
        row_space_(get_row_space(measurement)),
        has_same_rows_(row_space_ != 0 && row_space_ == inputs.row_space),
        excludes_outliers_(has_same_rows_ || errors_.pairing == RowPairing::by_value),
        is_parameter_shaped_(errors_.pairing == RowPairing::by_index && measurement.samples == nullptr),
        row_count_(static_cast<double>(std::max<size_t>(errors_.rows.size(), 1))),
        median_energy_(find_median_energy(errors_)),
        min_energy_(computation.reference_norm * computation.reference_norm / errors_.energy_unit),
        input_error_(excludes_outliers_ ? inputs.l2 : inputs.total_l2),
        noise_(std::hypot(input_error_, computation.rounding)) {}

  RowTestResult run_tests() {
    ErrorProfile& profile = result_.profile;
    profile.row_space = row_space_;
    profile.rows = compute_row_errors(errors_, std::max(median_energy_, min_energy_ / row_count_));
    const std::vector<float> inherited = inherit_row_errors();
    const double typical_error = find_median(inherited);

    // Rows that were outliers in the inputs count less, so that they do not hide an error in all the others.
    constexpr double outlier_ratio = 3;
    const double outlier_error = outlier_ratio * std::max(typical_error, computation_.rounding);
    const auto get_weight = [&](float error) {
      return error > outlier_error ? static_cast<float>(square(outlier_error / error)) : 1.0F;
    };
    const auto weights = inherited | std::views::transform(get_weight) | std::ranges::to<std::vector>();
    const WeightedErrors weighted = sum_weighted_errors(errors_, weights, min_energy_);
    const bool has_outliers = std::ranges::any_of(weights, [](float weight) { return weight != 1; });
    const WeightedErrors total =
        has_outliers ? sum_weighted_errors(errors_, std::vector(weights.size(), 1.0F), min_energy_) : weighted;
    const WeightedErrors balanced = sum_balanced_errors(errors_, weights, median_energy_, min_energy_);

    test_l2(weighted);
    test_slope(balanced, total);
    // A later computation may enlarge a small row, so the profile keeps the errors without this floor.
    const double floor = std::max(median_energy_, total.energy / row_count_);
    test_worst_row(computation_.has_cancelling_rows ? compute_row_errors(errors_, floor) : profile.rows, inherited,
                   typical_error);

    profile.l2 = weighted.l2;
    profile.total_l2 = std::hypot(total.l2, std::sqrt(errors_.unmatched_energy));
    profile.slope = balanced.get_slope_range();
    profile.total_slope = total.get_slope_range();
    profile.worst_row = profile.rows.empty() ? 0 : std::ranges::max(profile.rows);
    profile.unmatched_count = errors_.unmatched_count;
    if (row_space_ == 0) {
      profile.worst_foreign_row = profile.worst_row;
      profile.rows.clear();
    }
    result_.inherited_error = noise_;
    result_.limit_source = computation_.limit_source;
    return std::move(result_);
  }

 private:
  RowTestResult::Outcome& get_outcome(RowTest test) { return result_.outcomes[std::to_underlying(test)]; }

  // The error that went into each row. The rows that a hidden selection may have changed are taken to be the worst.
  std::vector<float> inherit_row_errors() const {
    const std::vector<float>& rows = result_.profile.rows;
    std::vector<float> inherited = has_same_rows_ ? inputs_.rows : std::vector<float>(rows.size());
    std::vector<size_t> order(computation_.outlier_count > 0 ? rows.size() : 0);
    std::ranges::iota(order, 0);
    std::ranges::sort(order, std::greater(), [&](size_t row) { return rows[row]; });
    for (const size_t row : order | std::views::take(computation_.outlier_count))
      inherited[row] = std::max(inherited[row], rows[row]);
    return inherited;
  }

  void test_l2(const WeightedErrors& weighted) {
    const double limit = computation_.gain * noise_ + computation_.flip_error + computation_.storage_error;
    get_outcome(RowTest::l2) = {weighted.l2, limit};
    result_.gain = weighted.l2 / noise_;
    // Tokens that went to another expert are in only one of the two tensors.
    if (errors_.unmatched_count <= inputs_.unmatched_count) return;
    const auto unmatched_count = static_cast<double>(errors_.unmatched_count);
    const double token_count = 2 * static_cast<double>(errors_.rows.size()) + unmatched_count;
    if (unmatched_count > compute_max_changed_count(token_count, compute_tie_rate(inputs_, noise_, limits_)))
      get_outcome(RowTest::l2).value = std::max(std::sqrt(errors_.unmatched_energy), 2 * limit);
  }

  void test_slope(const WeightedErrors& balanced, const WeightedErrors& total) {
    SlopeRange inherited = inputs_.slope;
    if (!excludes_outliers_) inherited.merge(inputs_.total_slope);
    const double accumulation_error =
        computation_.epsilon < computation_.rounding ? computation_.rounding * computation_.gain : 0;
    const double tolerance = limits_.slope_sigmas * std::hypot(balanced.slope_error, inherited.standard_error) +
                             limits_.slope_per_error * std::max(get_residual(balanced), input_error_) +
                             std::max(limits_.slope_rounding * computation_.epsilon, accumulation_error) +
                             computation_.extra_slope;
    set_slope_outcome(balanced, computation_.slope_gain * inherited.min, computation_.slope_gain * inherited.max,
                      tolerance, result_);
    // The small rows of a weight's gradient may all have one error. A wrong factor shows in the large rows too.
    if (double& slope = get_outcome(RowTest::slope).value; is_parameter_shaped_)
      slope = std::min(slope, total.slope * balanced.slope > 0 ? std::abs(total.slope) : 0);
  }

  void test_worst_row(std::span<const float> row_errors, std::span<const float> inherited, double typical_error) {
    const double foreign_row = has_same_rows_ ? inputs_.worst_foreign_row : inputs_.worst_row;
    const double spread = 2 * (computation_.mixes_rows ? std::max(foreign_row, inputs_.worst_row) : foreign_row);
    const double gain = computation_.flip_error == 0 ? computation_.row_gain : INFINITY;
    const auto get_row_noise = [&](double error) { return std::sqrt(error * error + noise_ * noise_); };
    const auto get_limit = [&](double row_noise) { return gain * row_noise + spread + computation_.storage_error; };
    result_.typical_row_limit = get_limit(get_row_noise(typical_error));
    std::pair worst_key(-1.0, 0.0);
    double row_gain = -INFINITY;
    for (size_t row = 0; row < row_errors.size(); ++row) {
      const double row_noise = get_row_noise(inherited[row]);
      const RowTestResult::Outcome outcome = {row_errors[row], get_limit(row_noise)};
      const std::pair key(outcome.get_ratio(), outcome.value);
      row_gain = std::max(row_gain, (outcome.value - spread) / row_noise);
      result_.failed_row_count += key.first > 1;
      if (key <= worst_key) continue;
      worst_key = key;
      get_outcome(RowTest::worst_row) = outcome;
      result_.worst_row = static_cast<int64_t>(row);
    }
    result_.row_gain = row_gain;
  }

  const RowErrors& errors_;
  const ErrorProfile& inputs_;
  const Computation& computation_;
  const RowLimits& limits_;
  const uint64_t row_space_;
  const bool has_same_rows_, excludes_outliers_, is_parameter_shaped_;
  const double row_count_, median_energy_, min_energy_;
  const double input_error_, noise_;  // without and with the computation's own rounding
  RowTestResult result_;
};

}  // namespace

void SlopeRange::merge(const SlopeRange& other) {
  *this = {std::min(min, other.min), std::max(max, other.max), std::max(standard_error, other.standard_error)};
}

void ErrorProfile::merge(const ErrorProfile& other) {
  l2 = std::max(l2, other.l2);
  total_l2 = std::max(total_l2, other.total_l2);
  slope.merge(other.slope);
  total_slope.merge(other.total_slope);
  worst_row = std::max(worst_row, other.worst_row);
  worst_foreign_row = std::max(worst_foreign_row, other.worst_foreign_row);
  unmatched_count += other.unmatched_count;
  if (row_space == 0 && other.row_space != 0) {
    row_space = other.row_space;
    rows = other.rows;
  } else if (row_space == other.row_space && row_space != 0) {
    std::ranges::transform(rows, other.rows, rows.begin(), std::ranges::max);
  } else {
    worst_foreign_row = std::max(worst_foreign_row, other.worst_row);
  }
}

RowTest RowTestResult::find_worst_test() const {
  return static_cast<RowTest>(std::ranges::max_element(outcomes, {}, &Outcome::get_ratio) - outcomes.begin());
}

RowTestResult test_rows(const RowMeasurement& measurement, const ErrorProfile& inputs, const Computation& computation,
                        const RowLimits& limits) {
  return RowTester(measurement, inputs, computation, limits).run_tests();
}

RowTestResult test_selection(const RowMeasurement& measurement, const ErrorProfile& inputs, double score_error,
                             const RowLimits& limits) {
  const RowErrors& errors = measurement.errors;
  RowTestResult result;
  ErrorProfile& profile = result.profile;
  profile.row_space = get_row_space(measurement);
  const bool has_same_rows = profile.row_space != 0 && profile.row_space == inputs.row_space;
  double changed_count = 0, rate_sum = 0;
  // A row may hold several selections, and a tie between two of them changes their order.
  const double selection_count = 1 + std::max(1.0, measurement.statistics[golden_side].element_count /
                                                       static_cast<double>(std::max<size_t>(errors.rows.size(), 1)));
  for (const auto& [index, row] : std::views::enumerate(errors.rows)) {
    const bool is_changed = row.difference > 0;
    changed_count += is_changed;
    if (score_error > 0)
      rate_sum +=
          std::min(1.0, selection_count * limits.tie_factor *
                            std::max<double>(score_error, has_same_rows ? inputs.rows[index] : inputs.total_l2));
    if (is_changed && result.worst_row < 0) result.worst_row = index;
    if (profile.row_space != 0) profile.rows.push_back(is_changed ? 1 : 0);
  }
  const auto row_count = static_cast<double>(std::max<size_t>(errors.rows.size(), 1));
  result.failed_row_count = static_cast<int64_t>(changed_count);
  result.outcomes[std::to_underlying(RowTest::l2)] = {changed_count / row_count,
                                                      compute_max_changed_count(1, rate_sum) / row_count};
  profile.total_l2 = std::sqrt(changed_count / row_count);
  profile.worst_row = changed_count > 0 ? 1 : 0;
  if (profile.row_space == 0) {
    profile.worst_foreign_row = profile.worst_row;
    profile.l2 = profile.total_l2;
  }
  return result;
}

RowTestResult test_update(const RowMeasurement& measurement, const UpdateInputs& inputs, const RowLimits& limits) {
  const RowErrors& errors = measurement.errors;
  std::vector<float> weights(errors.rows.size(), 1);
  double allowed_energy = 0, input_error = 0;
  const bool has_row_inputs = std::ranges::any_of(
      inputs.rows, [&](const RowErrors* input) { return input->rows.size() == errors.rows.size(); });
  for (const auto& [index, row] : std::views::enumerate(errors.rows)) {
    double error = has_row_inputs ? 0 : inputs.profile.total_l2;
    for (const RowErrors* input : inputs.rows) {
      const RowError* input_row = input->rows.size() == errors.rows.size() ? &input->rows[index] : nullptr;
      if (input_row != nullptr && input_row->difference > 0)
        error = std::max<double>(error, std::sqrt(input_row->difference / get_energy(*input_row)));
    }
    input_error = std::max(input_error, error);
    if (error > limits.max_drift) weights[index] = 0;
    if (row.is_finite())
      allowed_energy += weights[index] * limits.flip_factor * limits.flip_factor * error * get_energy(row);
  }
  const WeightedErrors weighted = sum_weighted_errors(errors, weights, 0);
  RowTestResult result;
  if (!std::ranges::contains(weights, 1.0F)) return result;
  const double norm = std::sqrt(weighted.energy * errors.energy_unit);
  const auto to_relative = [&](double absolute) { return norm > 0 ? absolute / norm : 0; };
  // However small the error, a few of a matrix's elements may lie on either side of zero.
  constexpr double flipped_count = 4;
  const double element_count = measurement.statistics[golden_side].element_count;
  const bool has_elements = element_count <= static_cast<double>(errors.rows.size());
  const double flip_error = input_error > 0 && !has_elements ? 2 * std::sqrt(flipped_count / element_count) : 0;
  const double rounding = to_relative(inputs.rounding_norm);
  result.outcomes[std::to_underlying(RowTest::l2)] = {
      weighted.l2,
      (weighted.energy > 0 ? std::sqrt(allowed_energy / weighted.energy) : 0) + flip_error + rounding + 1e-5};
  // Rounding to a coarse dtype is unbiased, so it shows in the slope's standard error.
  const WeightedErrors balanced = sum_balanced_errors(errors, weights, find_median_energy(errors), 0);
  const SlopeRange& inherited = inputs.profile.slope;
  const double tolerance = limits.slope_sigmas * std::hypot(balanced.slope_error, inherited.standard_error) +
                           limits.slope_per_error * std::max(get_residual(balanced), inputs.profile.total_l2) +
                           to_relative(inputs.systematic_norm) + 1e-5;
  set_slope_outcome(balanced, inherited.min, inherited.max, tolerance, result);
  return result;
}

}  // namespace rankdiff
