#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "rankdiff/report/tensor_report.hpp"

namespace rankdiff {
namespace {

using Json = nlohmann::ordered_json;

// Writes NaN and infinities as strings: JSON has no such numbers, and null would not distinguish them.
Json to_json_number(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "NaN";
  return value > 0 ? "Infinity" : "-Infinity";
}

Json to_json(const BenchmarkErrors& errors) {
  return {{"mare", to_json_number(errors.mare)},
          {"mere", to_json_number(errors.mere)},
          {"rmse", to_json_number(errors.rmse)}};
}

Json to_json(const ElementError& element) {
  return {{"index", element.position},
          {"target", to_json_number(element.target)},
          {"golden", to_json_number(element.golden)},
          {"abs_error", to_json_number(element.absolute)},
          {"rel_error", to_json_number(element.relative)}};
}

Json build_threshold_counts_json(std::span<const double> thresholds, std::span<const int64_t> counts) {
  Json object;
  for (size_t i = 0; i < counts.size(); ++i)
    object[thresholds[i] == 0 ? "0" : fmt::format("{:.0e}", thresholds[i])] = counts[i];
  return object;
}

void add_errors(const ErrorReport& report, Json& summary) {
  const ErrorDistribution &absolute = report.absolute, &relative = report.relative;
  summary["abs_error"] = {{"max", to_json_number(absolute.max)},
                          {"mean", to_json_number(absolute.mean)},
                          {"median", to_json_number(absolute.median)},
                          {"std", to_json_number(absolute.standard_deviation)}};
  summary["rel_error"] = {{"max", to_json_number(relative.max)},
                          {"mean", to_json_number(relative.mean)},
                          {"median", to_json_number(relative.median)},
                          {"p95", to_json_number(relative.p95)},
                          {"p99", to_json_number(relative.p99)}};
  summary["abs_error_above"] = build_threshold_counts_json(ErrorReport::absolute_thresholds, report.absolute_above);
  summary["rel_error_above"] = build_threshold_counts_json(ErrorReport::relative_thresholds, report.relative_above);
  summary["worst_index"] = report.worst ? Json(report.worst->position) : Json();
  summary["worst"] = report.worst ? to_json(*report.worst) : Json();
  summary["first_failures"] = Json::array();
  for (const ElementError& element : report.first_failures) summary["first_failures"].push_back(to_json(element));
  const NonFiniteCounts& non_finite = report.metrics.non_finite;
  summary["non_finite"] = {
      {"shared", non_finite.shared},
      {"target_only", non_finite.target_only},
      {"golden_only", non_finite.golden_only},
      {"first_unshared", report.first_unshared_non_finite ? to_json(*report.first_unshared_non_finite) : Json()}};
}

void add_whole_tensor_metrics(const TensorMetrics& metrics, Json& summary) {
  summary["relative_l2"] = to_json_number(metrics.relative_l2);
  summary["msprobe"] = {{"cosine", to_json_number(metrics.cosine)},
                        {"euclidean_distance", to_json_number(metrics.euclidean_distance)},
                        {"max_absolute_error", to_json_number(metrics.max_absolute_error)},
                        {"max_relative_error", to_json_number(metrics.max_relative_error)},
                        {"one_thousandth_ratio", metrics.one_thousandth_ratio},
                        {"five_thousandths_ratio", metrics.five_thousandths_ratio}};
  summary["target"] = to_json(metrics.target);
}

void add_baseline_rules(const ErrorReport& report, Json& summary) {
  for (const char* key : {"baseline", "dual_benchmark_passes", "small_value"}) summary[key] = nullptr;
  const TensorMetrics& metrics = report.metrics;
  if (!metrics.baseline) return;
  summary["baseline"] = to_json(*metrics.baseline);
  summary["dual_benchmark_passes"] = report.dual_benchmark->is_passing();
  summary["small_value"] = {{"applies", report.small_values->applies},
                            {"count", metrics.small_value_count},
                            {"target_errors", metrics.target.small_value_error_count},
                            {"baseline_errors", metrics.baseline->small_value_error_count},
                            {"passes", report.small_values->errors.passes}};
}

}  // namespace

std::string format_tensor_report_json(const ErrorReport& report) {
  Json summary = {{"verdict", report.is_passing() ? "same" : "diverged"},
                  {"rtol", report.options.tolerance.rtol},
                  {"atol", report.options.tolerance.atol},
                  {"elements", report.metrics.element_count},
                  {"within_tolerance", report.within_tolerance_count},
                  {"tolerance_passes", report.tolerance_passes}};
  add_errors(report, summary);
  add_whole_tensor_metrics(report.metrics, summary);
  add_baseline_rules(report, summary);
  return summary.dump(2) + "\n";
}

}  // namespace rankdiff
