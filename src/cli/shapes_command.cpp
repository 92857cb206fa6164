#include <algorithm>

#include "cli/commands.hpp"
#include "cli/job_options.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/shapes/run_shapes.hpp"
#include "rankdiff/shapes/shape_report.hpp"
#include "rankdiff/shapes/table.hpp"

namespace rankdiff {
namespace {

std::vector<Option> get_run_options() {
  std::vector<Option> options = get_layout_options();
  options.insert(options.end(), {{"seq-length", Arity::per_run, "N [N]",
                                  "the full sequence length (default: inferred from the token ids' shape)"},
                                 {"steps", Arity::one, "LIST", "read each run's first step among these, as in 0-3,8"},
                                 {"layer-mapping", Arity::one, "F.yaml",
                                  "map module names of later runs to those of earlier runs (msprobe's YAML)"},
                                 {"modules", Arity::flag, "", "report modules only, without API calls"}});
  return options;
}

void check_option_combination(const Arguments& arguments) {
  if (!arguments.has_option("table")) {
    if (arguments.paths.size() < 2) fail("give two or more runs, or --table F.csv; see rankdiff shapes --help");
    if (arguments.has_option("dtype")) fail("--dtype requires --table, because runs record their own dtypes");
    return;
  }
  if (!arguments.paths.empty()) fail("give runs or --table, but not both");
  for (const Option& option : get_run_options()) {
    if (arguments.has_option(option.name))
      fail("--{} applies only to runs and cannot be used with --table", option.name);
  }
}

std::vector<std::optional<int64_t>> read_sequence_lengths(const Arguments& arguments, size_t run_count) {
  std::vector<std::optional<int64_t>> lengths;
  lengths.reserve(run_count);
  for (size_t run_index = 0; run_index < run_count; ++run_index)
    lengths.emplace_back(get_per_run_size(arguments, "seq-length", run_index, run_count, max_axis_sizes[length_axis]));
  return lengths;
}

ShapeObservations read_from_runs(const Arguments& arguments, Cluster& cluster) {
  std::vector<std::string> paths = arguments.paths;
  if (const auto path = arguments.get_string("check")) paths.push_back(*path);
  ShapeJob shape_job{{read_run_options(arguments, paths), get_default_rules()},
                     read_sequence_lengths(arguments, paths.size()),
                     arguments.has_option("check"),
                     arguments.has_option("modules")};
  if (const auto text = arguments.get_string("steps")) shape_job.job.steps = Selection("steps", *text);
  if (const auto path = arguments.get_string("layer-mapping")) read_layer_mapping(*path, shape_job.job.rules.mapping);
  return read_run_shapes(shape_job, cluster);
}

ShapeObservations read_from_tables(const Arguments& arguments) {
  const auto dtype_name = arguments.get_string("dtype");
  const DType dtype = dtype_name ? parse_dtype(*dtype_name) : DType::unknown;
  if (dtype_name && dtype == DType::unknown)
    fail("--dtype: '{}' is not a dtype such as bfloat16 or float32", *dtype_name);
  const std::string path = *arguments.get_string("table"), text = read_file(path, max_table_bytes);
  const auto checked_path = arguments.get_string("check");
  if (!checked_path) return read_shape_tables({path, text}, std::nullopt, dtype);
  return read_shape_tables({path, text}, TableText{*checked_path, read_file(*checked_path, max_table_bytes)}, dtype);
}

ExitStatus run_shapes_command(const Arguments& arguments, Cluster& cluster) {
  check_option_combination(arguments);
  std::optional<RequestedLayout> requested_layout;
  if (const auto text = arguments.get_string("predict")) requested_layout = parse_requested_layout(*text);
  std::optional<OutputFile> json, csv;
  std::vector<std::string> reserved_paths = arguments.paths;
  for (const char* name : {"table", "check", "layer-mapping"}) reserved_paths.append_range(arguments.get_values(name));
  for (const auto& [name, file] : {std::pair("json", &json), {"csv", &csv}}) {
    if (cluster.is_root() && arguments.has_option(name)) file->emplace(*arguments.get_string(name), reserved_paths);
  }
  if (arguments.has_option("table") && !cluster.is_root()) return exit_same;
  const ShapeObservations observations =
      arguments.has_option("table") ? read_from_tables(arguments) : read_from_runs(arguments, cluster);
  if (!cluster.is_root()) return exit_same;

  const ShapeModel model = fit_laws(observations);
  ShapeReport report{observations, model};
  if (requested_layout) report.prediction = predict_shapes(observations, model, *requested_layout);
  if (observations.has_check) report.check = check_shapes(observations, model);
  if (report.check && report.check->violations.empty() && report.check->agreeing_count == 0)
    fail(
        "{}: nothing could be checked: its calls match none of the other inputs, or its layout differs along an axis "
        "that they never vary",
        observations.sources.back().path);
  if (json) write_shape_json(report, [&](std::string_view text) { json->append(text); });
  if (csv) write_shape_csv(report, [&](std::string_view text) { csv->append(text); });
  write_shape_text(report, print_text);
  for (std::optional<OutputFile>* file : {&json, &csv}) {
    if (*file) (*file)->commit();
  }
  return report.check && !report.check->violations.empty() && !arguments.has_option("exit-zero") ? exit_diverged
                                                                                                 : exit_same;
}

}  // namespace

Command make_shapes_command() {
  std::vector<Option> options = {
      {"table", Arity::one, "F.csv", "learn from a profiler's table instead of runs"},
      {"predict", Arity::one, "LAYOUT", "predict per-rank shapes and bytes for a layout, as in tp=8,cp=2"},
      {"check", Arity::one, "RUN", "list where this run (with --table: this table) departs from the laws"},
      {"json", Arity::one, "F.json", "also write the report as JSON"},
      {"csv", Arity::one, "F.csv", "also write the report as CSV, with one row per dimension"},
      {"dtype", Arity::one, "TYPE", "the dtype of a table's tensors, to compute sizes in bytes"},
      {"exit-zero", Arity::flag, "", "exit with 0 when --check finds departures"}};
  options.append_range(get_run_options());
  return {"shapes",
          "[RUN RUN...]",
          0,
          SIZE_MAX,
          "Learn how each dimension scales with tp, cp and ep, and predict other layouts\n"
          "Takes two or more runs of one model, or --table. In per-run options, the value for --check comes last.",
          std::move(options),
          {"rankdiff shapes runs/one_device runs/tp2 runs/cp2 --modules --predict tp=8,cp=2",
           "rankdiff shapes runs/one_device runs/tp2 --check runs/tp4",
           "rankdiff shapes --table profile.csv --json laws.json"},
          true,
          run_shapes_command};
}

}  // namespace rankdiff
