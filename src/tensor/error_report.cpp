#include "rankdiff/tensor/error_report.hpp"

#include <tbb/parallel_for.h>

#include <cmath>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/tensor/percentiles.hpp"
#include "rankdiff/tensor/reduce_patch.hpp"
#include "rankdiff/tensor/report_kernels.hpp"

namespace rankdiff {
namespace {

enum Side { target_side, golden_side };

// Deviations are summed around each block's mean, because a raw sum of squares cancels when the errors are similar.
struct Moments {
  double count = 0, mean = 0, squared_deviations = 0, max = 0;

  void add(const Moments& other) {
    if (other.count == 0) return;
    const double mean_delta = other.mean - mean, other_weight = other.count / (count + other.count);
    squared_deviations += other.squared_deviations + mean_delta * mean_delta * count * other_weight;
    mean = std::isinf(mean) ? mean : mean + mean_delta * other_weight;
    count += other.count;
    max = std::max(max, other.max);
  }
};

struct ErrorStatistics {
  Moments absolute, relative;
  decltype(ErrorReport::absolute_above) absolute_above{};
  decltype(ErrorReport::relative_above) relative_above{};
  int64_t within_tolerance_count = 0;
  std::vector<int64_t> first_failures;  // flat indices

  void add(const ErrorStatistics& other) {
    absolute.add(other.absolute);
    relative.add(other.relative);
    std::ranges::transform(absolute_above, other.absolute_above, absolute_above.begin(), std::plus());
    std::ranges::transform(relative_above, other.relative_above, relative_above.begin(), std::plus());
    within_tolerance_count += other.within_tolerance_count;
    first_failures.append_range(other.first_failures);
    std::ranges::sort(first_failures);
    first_failures.resize(std::min(first_failures.size(), ErrorReport::max_listed_failures));
  }
};

// The errors of a random sample of the elements.
struct ErrorSample {
  std::vector<double> absolute, relative;
};

Moments accumulate_moments(std::span<const double> numbers, std::span<const double> thresholds,
                           std::span<int64_t> counts_above) {
  const kernels::ValueRange range = kernels::compute_value_range(numbers);
  for (size_t i = 0; i < thresholds.size(); ++i) {
    if (range.max <= thresholds[i]) continue;
    counts_above[i] += range.min > thresholds[i] ? std::ssize(numbers) : kernels::count_above(numbers, thresholds[i]);
  }
  const auto count = static_cast<double>(numbers.size());
  return {.count = count, .mean = range.sum / count, .max = range.max};
}

class ErrorAnalyzer {
 public:
  ErrorAnalyzer(const Assembly& target, const Assembly& golden, ElementTolerance tolerance)
      : overlay_(make_overlay(std::array{&target, &golden})), tolerance_(tolerance) {
    ErrorSample sample = draw_sample();
    absolute_.init_brackets(std::move(sample.absolute));
    relative_.init_brackets(std::move(sample.relative));
  }

  void fill_report(ErrorReport& report) {
    const ErrorStatistics statistics = run_pass(true);
    report.absolute_above = statistics.absolute_above;
    report.relative_above = statistics.relative_above;
    report.within_tolerance_count = statistics.within_tolerance_count + report.metrics.non_finite.shared;
    for (const int64_t index : statistics.first_failures) report.first_failures.push_back(describe_element(index));
    if (report.metrics.non_finite.count_unshared() > 0) {
      report.first_unshared_non_finite = describe_element(report.metrics.non_finite.first_unshared_index);
    }
    if (statistics.absolute.count == 0) return;

    report.worst = describe_element(report.metrics.worst_index);
    find_percentiles(static_cast<int64_t>(statistics.absolute.count));
    report.absolute = {
        .max = statistics.absolute.max,
        .mean = statistics.absolute.mean,
        .median = absolute_[0],
        .standard_deviation = std::sqrt(statistics.absolute.squared_deviations / statistics.absolute.count)};
    report.relative = {.max = statistics.relative.max,
                       .mean = statistics.relative.mean,
                       .median = relative_[0],
                       .p95 = relative_[1],
                       .p99 = relative_[2]};
  }

 private:
  // Writes the relative errors of `count` elements of `block` to `ratios`, and returns how many are within tolerance.
  int64_t compute_block_ratios(const ErrorBlock& block, size_t first_index, size_t count, double* ratios) const {
    return kernels::compute_relative_errors(block.get_golden_values() + first_index,
                                            block.get_errors().subspan(first_index, count), tolerance_.rtol,
                                            tolerance_.atol, ratios);
  }

  // Stratified sampling: one random element from each of many equal ranges, so that periodic data cannot bias it.
  ErrorSample draw_sample() const {
    const int64_t count = count_elements(overlay_.shape), sample_size = Percentiles::get_sample_size(count);
    ErrorSample sample{std::vector<double>(sample_size, NAN), std::vector<double>(sample_size, NAN)};
    tbb::parallel_for(int64_t{0}, sample_size, [&](int64_t i) {
      const int64_t begin = i * count / sample_size, length = (i + 1) * count / sample_size - begin;
      const PatchElement patch_element =
          locate_element(overlay_, begin + static_cast<int64_t>(combine_hashes(i, count) % length));
      std::tie(sample.absolute[i], sample.relative[i]) = get_errors_at(patch_element);
    });
    for (auto* errors : {&sample.absolute, &sample.relative})
      std::erase_if(*errors, [](double x) { return std::isnan(x); });
    return sample;
  }

  void find_percentiles(int64_t count) {
    while (true) {
      for_each_index(2, [&](size_t i) { (i == 0 ? absolute_ : relative_).finish_pass(count); });
      if (!absolute_.needs_pass() && !relative_.needs_pass()) return;
      run_pass(false);
    }
  }

  // Runs one pass over all elements. Passes after the first only update the percentiles.
  ErrorStatistics run_pass(bool is_first_pass) {
    ErrorStatistics total;
    for (const Patch& patch : overlay_.patches) {
      total.add(reduce_patch<ErrorStatistics>(patch, [&](int64_t begin, int64_t end) {
        ErrorStatistics statistics;
        ErrorBlock::for_each_block(patch, target_side, golden_side, begin, end, [&](const ErrorBlock& block) {
          process_block(patch, block, is_first_pass ? &statistics : nullptr);
        });
        return statistics;
      }));
    }
    return total;
  }

  void process_block(const Patch& patch, const ErrorBlock& block, ErrorStatistics* statistics) {
    alignas(64) std::array<double, ErrorBlock::capacity> buffer;
    const std::span<const double> errors = block.get_errors(), ratios = std::span(buffer).first(errors.size());
    const int64_t within_count = compute_block_ratios(block, 0, errors.size(), buffer.data());
    absolute_.observe_numbers(errors);
    relative_.observe_numbers(ratios);
    if (statistics == nullptr) return;

    Moments absolute = accumulate_moments(errors, ErrorReport::absolute_thresholds, statistics->absolute_above);
    absolute.squared_deviations = kernels::sum_squared_deviations(errors, absolute.mean);
    statistics->absolute.add(absolute);
    statistics->relative.add(accumulate_moments(ratios, ErrorReport::relative_thresholds, statistics->relative_above));
    statistics->within_tolerance_count += within_count;
    if (within_count < std::ssize(errors)) list_failures(patch, block, statistics->first_failures);
  }

  void list_failures(const Patch& patch, const ErrorBlock& block, std::vector<int64_t>& failures) const {
    for (size_t i = 0; i < block.get_errors().size() && failures.size() < ErrorReport::max_listed_failures; ++i) {
      double ratio = 0;
      if (compute_block_ratios(block, i, 1, &ratio) == 0)
        failures.push_back(patch.get_flat_index(block.get_element_index(i)));
    }
  }

  // Returns the absolute and the relative error, or two NaNs if the element is not finite.
  std::pair<double, double> get_errors_at(PatchElement patch_element) const {
    std::pair<double, double> errors(NAN, NAN);
    ErrorBlock::for_each_block(*patch_element.patch, target_side, golden_side, patch_element.element_index,
                               patch_element.element_index + 1, [&](const ErrorBlock& block) {
                                 errors.first = block.get_errors()[0];
                                 compute_block_ratios(block, 0, 1, &errors.second);
                               });
    return errors;
  }

  ElementError describe_element(int64_t flat_index) const {
    const PatchElement patch_element = locate_element(overlay_, flat_index);
    const auto [absolute, relative] = get_errors_at(patch_element);
    return {unravel_index(flat_index, overlay_.shape), get_value_at(patch_element, target_side),
            get_value_at(patch_element, golden_side), absolute, relative};
  }

  Overlay overlay_;
  ElementTolerance tolerance_;
  Percentiles absolute_{{0.5}}, relative_{{0.5, 0.95, 0.99}};
};

}  // namespace

ElementTolerance get_default_tolerance(DType target_dtype) {
  const bool is_low_precision = get_epsilon(target_dtype) > get_epsilon(DType::float32);
  const double factor = get_epsilon(target_dtype) / get_epsilon(is_low_precision ? DType::float16 : DType::float32);
  return {.rtol = (is_low_precision ? 1e-3 : 1e-5) * factor, .atol = (is_low_precision ? 1e-4 : 1e-6) * factor};
}

bool ErrorReport::is_passing() const {
  if (!dual_benchmark) return tolerance_passes;
  return metrics.non_finite.count_unshared() == 0 && dual_benchmark->is_passing() && !small_values->is_failing();
}

ErrorReport make_error_report(const Assembly& target, const Assembly& golden, const Assembly* baseline,
                              const ErrorReportOptions& options) {
  ErrorReport report{.options = options, .metrics = compare_tensors(target, golden, baseline)};
  ErrorAnalyzer(target, golden, options.tolerance).fill_report(report);
  const auto element_count = static_cast<double>(report.metrics.element_count);
  const double fraction = element_count == 0 ? 1 : static_cast<double>(report.within_tolerance_count) / element_count;
  report.tolerance_passes = fraction >= options.pass_fraction && report.metrics.non_finite.count_unshared() == 0;
  if (baseline != nullptr) {
    report.dual_benchmark = check_dual_benchmark(report.metrics);
    report.small_values = check_small_values(report.metrics, options.small_value_fraction);
  }
  return report;
}

}  // namespace rankdiff
