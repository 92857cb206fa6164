#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "rankdiff/core/text.hpp"
#include "rankdiff/report/tensor_report.hpp"

namespace rankdiff {
namespace {

std::string_view format_outcome(bool passes) { return passes ? "pass" : "FAIL"; }

// Rounds down, so that 100% is printed only if `count` equals `total`.
std::string format_percentage(int64_t count, int64_t total) {
  if (total == 0) return "100%";
  return fmt::format("{:g}%", std::floor(1e5 * static_cast<double>(count) / static_cast<double>(total)) / 1e3);
}

std::string format_error_statistics(const ErrorReport& report) {
  const ErrorDistribution &absolute = report.absolute, &relative = report.relative;
  const TensorMetrics& metrics = report.metrics;
  std::string text =
      fmt::format("\nAbsolute error  max {:.4g}, mean {:.4g}, median {:.4g}, standard deviation {:.4g}\n", absolute.max,
                  absolute.mean, absolute.median, absolute.standard_deviation);
  std::vector<std::string> counts(report.absolute_above.size());
  for (size_t i = 0; i < counts.size(); ++i) {
    counts[i] = fmt::format("{} above {:.0e}", report.absolute_above[i], ErrorReport::absolute_thresholds[i]);
  }
  text += fmt::format("{:16}{}\n", "", fmt::join(counts, ", "));
  text += fmt::format("Relative error  max {:.4g}, mean {:.4g}, median {:.4g}, p95 {:.4g}, p99 {:.4g}\n", relative.max,
                      relative.mean, relative.median, relative.p95, relative.p99);
  return text + fmt::format("Whole tensor    relative L2 error {:.4g}, distance {:.4g}, cosine {:.9g}\n",
                            metrics.relative_l2, metrics.euclidean_distance, metrics.cosine);
}

std::string format_error_histogram(const ErrorReport& report) {
  constexpr double max_bar_width = 40;
  const auto& edges = ErrorReport::relative_thresholds;
  const int64_t finite_count = report.metrics.element_count - report.metrics.non_finite.count_total();
  std::string text = "\nElements by relative error\n";
  int64_t remaining = finite_count;
  for (size_t i = 0; remaining > 0; ++i) {
    const bool is_last = i == edges.size();
    const int64_t count = remaining - (is_last ? 0 : report.relative_above[i]);
    const std::string label =
        i == 0 ? "exact" : fmt::format("{} {:.0e}", is_last ? "above" : "up to", edges[i - (is_last ? 1 : 0)]);
    const auto bar_width =
        static_cast<size_t>(std::ceil(max_bar_width * static_cast<double>(count) / static_cast<double>(finite_count)));
    text += fmt::format("  {:<12}{:>12}{}{}\n", label, count, bar_width > 0 ? "  " : "", std::string(bar_width, '#'));
    remaining -= count;
  }
  return text;
}

std::string format_element_line(const ElementError& element) {
  const std::string values = fmt::format("  {}  target {:.9g}, golden {:.9g}", format_extents(element.position),
                                         element.target, element.golden);
  if (std::isnan(element.absolute)) return values + "\n";
  return fmt::format("{}, absolute {:.4g}, relative {:.4g}\n", values, element.absolute, element.relative);
}

std::string format_non_finite_counts(const ErrorReport& report) {
  const NonFiniteCounts& counts = report.metrics.non_finite;
  std::string text;
  if (counts.count_total() > 0) {
    text = fmt::format("\nNaN and infinities: {} on both sides, {} only in the target, {} only in the golden tensor\n",
                       counts.shared, counts.target_only, counts.golden_only);
  }
  if (report.first_unshared_non_finite) text += format_element_line(*report.first_unshared_non_finite);
  if (const int64_t unshared = report.metrics.baseline_non_finite.count_unshared(); unshared > 0) {
    text += fmt::format("\nNaN and infinities that differ between the baseline and the golden tensor: {}\n", unshared);
  }
  return text;
}

std::string format_tolerance_check(const ErrorReport& report) {
  std::string text =
      fmt::format("\nTolerance: {}\n  {} of {} elements ({}) are within rtol {:g} or atol {:g}; {:g}% are required\n",
                  format_outcome(report.tolerance_passes), report.within_tolerance_count, report.metrics.element_count,
                  format_percentage(report.within_tolerance_count, report.metrics.element_count),
                  report.options.tolerance.rtol, report.options.tolerance.atol, 100 * report.options.pass_fraction);
  if (report.first_unshared_non_finite) text += "  a NaN or infinity in only one tensor always fails\n";
  if (report.tolerance_passes || report.first_failures.empty()) return text;
  text += "\nFirst elements outside tolerance\n";
  for (const ElementError& element : report.first_failures) text += format_element_line(element);
  return text;
}

std::string format_dual_benchmark(const ErrorReport& report) {
  const DualBenchmark& verdict = *report.dual_benchmark;
  const BenchmarkErrors &target = report.metrics.target, &baseline = *report.metrics.baseline;
  const auto format_row = [](std::string_view name, double target_error, double baseline_error,
                             const BenchmarkCheck& check) {
    return fmt::format("  {}{:>12.4g}{:>12.4g}{:>10.3g}{:>9g}  {}\n", name, target_error, baseline_error, check.ratio,
                       check.limit, format_outcome(check.passes));
  };
  return fmt::format("\nDual benchmark: {}\n{:>18}{:>12}{:>10}{:>9}\n", format_outcome(verdict.is_passing()), "target",
                     "baseline", "ratio", "at most") +
         format_row("MARE", target.mare, baseline.mare, verdict.mare) +
         format_row("MERE", target.mere, baseline.mere, verdict.mere) +
         format_row("RMSE", target.rmse, baseline.rmse, verdict.rmse);
}

std::string format_small_value_check(const ErrorReport& report, DType target) {
  const SmallValueVerdict& verdict = *report.small_values;
  const TensorMetrics& metrics = report.metrics;
  const SmallValueLimits limits = get_small_value_limits(target);
  return fmt::format(
      "\nSmall values: {}\n  {} golden elements ({}) are below 2^{}; the rule applies from {:g}%\n"
      "  errors above 2^{} among them: target {}, baseline {}; ratio {:.3g}, at most {:g}\n",
      verdict.applies ? format_outcome(verdict.errors.passes) : "too few to apply", metrics.small_value_count,
      format_percentage(metrics.small_value_count,
                        std::max<int64_t>(metrics.element_count - metrics.non_finite.count_total(), 1)),
      std::ilogb(limits.small_threshold), 100 * report.options.small_value_fraction, std::ilogb(limits.error_threshold),
      metrics.target.small_value_error_count, metrics.baseline->small_value_error_count, verdict.errors.ratio,
      verdict.errors.limit);
}

}  // namespace

std::string format_tensor_report(const ErrorReport& report, const std::vector<ReportedTensor>& tensors) {
  std::string text;
  for (const ReportedTensor& tensor : tensors) {
    text += fmt::format("{:<10}{}  {} {}\n", tensor.role, escape_control_characters(tensor.path),
                        get_name(tensor.dtype), format_extents(tensor.shape));
  }
  if (report.worst) {
    text += format_error_statistics(report) + format_error_histogram(report);
    if (report.worst->absolute > 0) text += "\nWorst element\n" + format_element_line(*report.worst);
  }
  text += format_non_finite_counts(report) + format_tolerance_check(report);
  text += report.dual_benchmark
              ? format_dual_benchmark(report) + format_small_value_check(report, tensors.front().dtype)
              : "\nDual benchmark and small values: cannot be decided without --baseline\n";
  return text + fmt::format("\nVerdict: {}\n", report.is_passing() ? "same" : "diverged");
}

}  // namespace rankdiff
