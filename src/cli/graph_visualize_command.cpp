// An msprobe-compatible command line for the job that `compare` and `merge` run.
#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/job_options.hpp"
#include "cli/rank_by_rank.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/import/topology/inference.hpp"
#include "rankdiff/report/descriptions.hpp"
#include "rankdiff/report/json_text.hpp"
#include "rankdiff/report/merged_dump.hpp"
#include "rankdiff/report/summary_text.hpp"
#include "rankdiff/report/vis_db.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {
namespace {

std::tm get_local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  return parts;
}

// Prints the PROGRESS lines on standard output that the TensorBoard plugin parses for its progress bar.
class ProgressLog {
 public:
  explicit ProgressLog(bool is_enabled) : is_enabled_(is_enabled) {}

  void set_progress(double fraction) {
    const int percent = static_cast<int>(100 * fraction);
    if (std::exchange(percent_, percent) != percent) print_line(true);
  }
  void report_error(const std::string& message) {
    errors_.push_back(message);
    print_line(true);
  }
  void print_final_line() const { print_line(false); }

 private:
  void print_line(bool is_running) const {
    if (!is_enabled_) return;
    print_text(
        fmt::format("{:%F %T} ({}) [INFO] PROGRESS: "
                    R"({{"current_progress": {}, "process_running": {}, "error_msg": {}}})"
                    "\n",
                    get_local_time(), getpid(), std::max(percent_, 0), is_running, format_json_list(errors_)));
  }

  bool is_enabled_;
  int percent_ = -1;
  std::vector<std::string> errors_;
};

std::string get_required_option(const Arguments& arguments, std::string_view name) {
  const auto value = arguments.get_string(name);
  if (!value) fail("--{} is required; see rankdiff graph_visualize --help", name);
  return *value;
}

Job read_visualize_job(Arguments arguments) {
  std::vector<std::string> paths = {get_required_option(arguments, "target_path")};
  // The plugin passes an empty golden path when there is none.
  if (const std::string golden = arguments.get_string("golden_path").value_or(""); !golden.empty())
    paths.push_back(golden);
  if (arguments.has_option("rank_size")) arguments.options["rank-size"] = arguments.get_values("rank_size");
  for (const char* name : {"vpp", "order"}) {
    if (paths.size() == 2 && arguments.get_values(name).size() == 1) arguments.options.erase(name);  // as msprobe does
  }
  Job job{read_run_options(arguments, paths), get_default_rules()};
  if (const auto path = arguments.get_string("layer_mapping"); path && !arguments.has_option("fuzzy_match"))
    read_layer_mapping(*path, job.rules.mapping);
  return job;
}

// The output (a .vis.db or a merged dump) and the temporary result file that it is generated from.
class VisualizeOutput {
 public:
  VisualizeOutput(const Arguments& arguments, const Job& job)
      : directory_(get_required_option(arguments, "output_path")) {
    const std::string type = arguments.get_string("file_type").value_or("db");
    const bool is_comparison = job.runs.size() > 1;
    if (type != "db" && type != "json") fail("--file_type must be db or json, but {} was given", type);
    if (type == "json" && is_comparison)
      fail("--file_type json writes one merged run and cannot be used with --golden_path");
    path_ = type == "json" ? directory_.path()
                           : directory_.path() / fmt::format("{}_{:%Y%m%d%H%M%S}.vis.db",
                                                             is_comparison ? "compare" : "build", get_local_time());
    type == "json" ? (void)dump_.emplace(path_) : (void)database_.emplace(path_, std::vector<std::string>());
    result_.emplace(path_ + (dump_ ? "/result.h5" : ".h5"), std::vector<std::string>());
  }

  OutputFile& get_result_file() { return *result_; }
  const std::string& get_path() const { return path_; }

  void write_output(const Result& result, bool with_overflow_levels) {
    if (dump_) {
      write_merged_dump(result, *dump_);
      return dump_->commit();
    }
    write_vis_db(result, *database_, with_overflow_levels);
    database_->commit();
  }

 private:
  OutputDirectory directory_;
  std::string path_;
  std::optional<DumpDirectory> dump_;
  std::optional<OutputFile> database_, result_;
};

void print_slots(const Tables& tables) {
  std::string text;
  for (const SlotRow& slot : tables.slots) {
    text += fmt::format(
        "{}.{}: {}; {}\n", escape_control_characters(tables.nodes[slot.node].get_displayed_side().format_full_name()),
        escape_control_characters(get_text(slot.name)), get_name(slot.status), get_description(slot.reason));
  }
  print_text(text);
}

// Collective. Runs the job. Only the root process passes `temporary_file` and receives the result.
Result compute_result(const Job& job, const Arguments& arguments, Cluster& cluster, Monitor& monitor,
                      OutputFile* temporary_file) {
  try {
    write_result(job, arguments, cluster, monitor, temporary_file);
  } catch (const AmbiguousLayoutError&) {
    // Every process infers the layout from the same profiles, so all of them get here.
    if (arguments.get_string("file_type") == "json" || !can_run_rank_by_rank(job)) throw;
    return run_rank_by_rank(job, arguments, cluster, temporary_file);
  }
  return cluster.is_root() ? read_result(temporary_file->get_partial_path()) : Result{};
}

void write_visualization(const Arguments& arguments, Cluster& cluster, ProgressLog& progress) {
  // The job's fraction of the progress bar; writing the output takes the rest.
  constexpr double job_fraction = 0.5;
  const Job job = read_visualize_job(arguments);
  std::optional<VisualizeOutput> output;
  if (cluster.is_root()) output.emplace(arguments, job);
  Monitor monitor(cluster,
                  [&, show_progress = make_stderr_progress_listener()](double fraction, std::string_view activity) {
                    const double overall_fraction = fraction < 1 ? job_fraction * fraction : 1;
                    arguments.has_option("is_print_progress_log") ? progress.set_progress(overall_fraction)
                                                                  : show_progress(overall_fraction, activity);
                  });
  progress.set_progress(0);
  const Result result = compute_result(job, arguments, cluster, monitor, output ? &output->get_result_file() : nullptr);
  if (!output) return;
  progress.set_progress(job_fraction);
  output->write_output(result, arguments.has_option("overflow_check"));
  monitor.finish_job();
  if (arguments.has_option("is_print_compare_log")) print_slots(result.tables);
  print_text(
      fmt::format("{}\nWrote {}\n", format_summary(result.summary), escape_control_characters(output->get_path())));
}

// Like msprobe, exits with 0 regardless of the verdict.
ExitStatus run_graph_visualize_command(const Arguments& arguments, Cluster& cluster) {
  ProgressLog progress(arguments.has_option("is_print_progress_log") && cluster.is_root());
  try {
    write_visualization(arguments, cluster, progress);
  } catch (const std::exception& error) {
    progress.report_error(error.what());
    progress.print_final_line();
    throw;
  }
  progress.print_final_line();
  return exit_same;
}

}  // namespace

Command make_graph_visualize_command() {
  std::vector<Option> options = {
      {"target_path", Arity::one, "RUN", "the run to examine", "tp"},
      {"golden_path", Arity::one, "RUN", "the run to compare it with", "gp"},
      {"output_path", Arity::one, "DIR", "the output directory for compare_<time>.vis.db or build_<time>.vis.db", "o"},
      {"layer_mapping", Arity::optional_one, "[F.yaml]", "a mapping of the target's module names to the golden run's",
       "lm"},
      {"fuzzy_match", Arity::flag, "", "ignore the mapping; calls are always aligned", "fm"},
      {"overflow_check", Arity::flag, "", "also write overflow levels", "oc"},
      {"is_print_compare_log", Arity::flag, "", "print each slot's status", "tensor_log"},
      {"is_print_progress_log", Arity::flag, "", "print PROGRESS: lines", "progress_log"},
      {"file_type", Arity::one, "db|json", "json writes the merged run as a dump (default: db)"}};
  options.append_range(get_layout_options());
  std::ranges::find(options, "rank-size", &Option::name)->name = "rank_size";
  return {"graph_visualize",
          "-tp TARGET [-gp GOLDEN] -o DIR",
          0,
          0,
          "Write a .vis.db for msprobe's TensorBoard plugin, using msprobe's flags\n"
          "Ranks are merged, and parallel sizes that are not given are inferred. The exit status is 0 for any verdict.",
          options,
          {"rankdiff graph_visualize -tp runs/new -gp runs/old -o logs && tensorboard --logdir logs",
           "rankdiff graph_visualize -tp runs/new -gp runs/old -o logs --rank_size 4 1 --tp 2 1 --pp 2 1",
           "rankdiff graph_visualize -tp runs/new -o merged --file_type json"},
          true,
          run_graph_visualize_command};
}

}  // namespace rankdiff
