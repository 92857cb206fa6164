// `compare` and `merge` run the same job, on two runs and on one run respectively.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <list>

#include "cli/commands.hpp"
#include "cli/html_options.hpp"
#include "cli/job_options.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/report/ci_output.hpp"
#include "rankdiff/report/html.hpp"
#include "rankdiff/report/summary_text.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

std::vector<Option> get_job_options(bool has_golden) {
  std::vector<Option> options = {
      {"output", Arity::one, "F.h5", "the result file (default: result.h5)", "o"},
      {"summary", Arity::one, "F.json", "also write the summary as JSON"},
      {"markdown", Arity::one, "F.md", "also write a short Markdown summary for a pull request"},
      {"junit", Arity::one, "F.xml", "also write the verdict as a JUnit test case for CI"},
      html_option,
      html_size_option};
  options.append_range(get_layout_options());
  options.push_back(
      {"config", Arity::one, "F.json", "options, tolerances, ignore rules and name mappings from a file"});
  if (has_golden) {
    options.push_back({"matmul", Arity::per_run, "TYPE [TYPE]", "the internal precision of matmuls: fp32, tf32 or fp8",
                       "", get_names(MatmulPrecision{})});
    options.push_back({"layer-mapping", Arity::one, "F.yaml",
                       "map target module names to golden module names (msprobe's YAML format)"});
    options.push_back({"exact", Arity::flag, "", "require bitwise equality, as for a rerun or a resumed job"});
    options.push_back({"step-shift", Arity::one, "N", "pair the target's step k with the golden run's step k + N"});
    options.push_back({"baseline", Arity::one, "RUN",
                       "a trusted run at the target's precision; its error against GOLDEN sets the tolerances"});
  }
  options.insert(options.end(),
                 {{"steps", Arity::one, "LIST", "read only these steps, as in 0-3,8"},
                  {"ranks", Arity::one, "LIST", "read only these ranks of the target"},
                  {"exit-zero", Arity::flag, "", "exit with 0 when the runs diverge, for mpirun and schedulers"},
                  {"threads", Arity::one, "N", "threads per process (default: the cores, divided among the processes)"},
                  {"timings", Arity::flag, "", "print each phase's time, bytes sent and peak memory"},
                  {"quiet", Arity::flag, "", "print no progress", "q"}});
  return options;
}

// Merges the --config file into `arguments` and `rules`. Command-line options take precedence. Input paths in the file
// are relative to its directory.
void apply_config_file(Arguments& arguments, Rules& rules) {
  const auto path = arguments.get_string("config");
  if (!path) return;
  const std::vector<Option> options = get_job_options(true);
  std::vector<std::string_view> names;
  for (const Option& option : options) {
    if (option.name != "config") names.push_back(option.name);
  }
  for (auto& [name, values] : read_config(*path, names, rules)) {
    const Arity arity = std::ranges::find(options, name, &Option::name)->arity;
    if ((name == "steps" || name == "ranks") && values.size() > 1) values = {fmt::format("{}", fmt::join(values, ","))};
    if (arity == Arity::flag ? !values.empty() : values.empty() || (arity == Arity::one && values.size() > 1)) {
      fail("{}: {}: expected {}", *path, name,
           arity == Arity::flag  ? "true or false"
           : arity == Arity::one ? "one value"
                                 : "a value for all runs, or a list");
    }
    if (name == "layer-mapping" || name == "baseline") values[0] = fs::path(*path).parent_path() / values[0];
    arguments.options.try_emplace(name, std::move(values));
  }
}

Job read_compare_job(Arguments& arguments) {
  Job job{.rules = get_default_rules()};
  apply_config_file(arguments, job.rules);
  job.runs = read_run_options(arguments, arguments.paths);
  if (const auto path = arguments.get_string("layer-mapping")) read_layer_mapping(*path, job.rules.mapping);
  if (const auto path = arguments.get_string("baseline"); path && job.runs.size() > 1) {
    job.runs.push_back({*path});
    job.runs.back().fallback_layouts = {job.runs[golden_side].layout, job.runs[target_side].layout};
  }
  if (const auto text = arguments.get_string("steps")) job.steps = Selection("steps", *text);
  if (const auto text = arguments.get_string("ranks")) job.ranks = Selection("ranks", *text);
  job.rules.is_exact = arguments.has_option("exact");
  constexpr int64_t max_step_shift = 1 << 29;
  const int64_t shift = arguments.get_integer("step-shift").value_or(0);
  if (shift < 0 || shift > max_step_shift)
    fail("--step-shift must be from 0 to {}, but {} was given", max_step_shift, shift);
  job.step_shift = static_cast<int>(shift);
  if (const auto threads = arguments.get_integer("threads")) {
    if (*threads < 1 || *threads > 4096) fail("--threads must be from 1 to 4096, but {} was given", *threads);
    limit_threads(static_cast<int>(*threads));
  }
  return job;
}

using SummaryFormatter = std::string (*)(const Summary&);

ExitStatus run_job_command(const Arguments& given_arguments, Cluster& cluster) {
  Arguments arguments = given_arguments;
  const Job job = read_compare_job(arguments);
  std::optional<OutputFile> result, html_file;
  std::list<std::pair<SummaryFormatter, OutputFile>> summary_files;
  const double max_html_megabytes = get_html_megabytes(arguments);
  if (cluster.is_root()) {
    std::vector<std::string> reserved_paths = arguments.paths;
    for (const char* name : {"config", "layer-mapping", "baseline"})
      reserved_paths.append_range(arguments.get_values(name));
    result.emplace(arguments.get_string("output").value_or("result.h5"), reserved_paths);
    for (const auto& [name, formatter] : {std::pair<const char*, SummaryFormatter>("summary", to_json),
                                          {"markdown", format_markdown},
                                          {"junit", format_junit}}) {
      if (const auto path = arguments.get_string(name))
        summary_files.emplace_back(std::piecewise_construct, std::tuple(formatter), std::tie(*path, reserved_paths));
    }
    if (const auto path = arguments.get_string("html")) html_file.emplace(*path, reserved_paths);
  }
  Monitor monitor(cluster, arguments.has_option("quiet") ? Monitor::Listener() : make_stderr_progress_listener());
  const Summary summary = write_result(job, arguments, cluster, monitor, result ? &*result : nullptr);
  for (auto& [formatter, file] : summary_files) file.append(formatter(summary));
  monitor.finish_job();
  // Printing can fail, so it precedes the commits that replace existing files.
  if (cluster.is_root()) print_text(format_summary(summary));
  if (result) result->commit();
  for (auto& [formatter, file] : summary_files) file.commit();
  if (html_file) {  // last, so that the result file is kept if writing the HTML fails
    write_html(ResultFile(result->get_path()), *html_file, max_html_megabytes);
    html_file->commit();
  }
  const std::string timings = arguments.has_option("timings") ? monitor.format_timings() : "";
  if (!cluster.is_root()) return exit_same;
  std::fputs(timings.c_str(), stderr);
  if (summary.verdict == Verdict::incomplete || summary.verdict == Verdict::inconclusive) return exit_failure;
  return summary.verdict == Verdict::diverged && !arguments.has_option("exit-zero") ? exit_diverged : exit_same;
}

}  // namespace

Command make_compare_command() {
  return {"compare",
          "TARGET GOLDEN",
          2,
          2,
          "Merge the ranks of two runs, compare every node and report the first divergence\n"
          "A run is a dump root, a step directory, or one rank's directory or dump.json. Parallel sizes that are not "
          "given are inferred.",
          get_job_options(true),
          {"rankdiff compare runs/tp2_pp2 runs/one_device -o result.h5 --html report.html",
           "mpirun -np 8 rankdiff compare new old --tp 4 2 --pp 2 4 --summary summary.json --exit-zero",
           "rankdiff compare runs/bf16_new runs/fp32 --baseline runs/bf16_old"},
          true,
          run_job_command};
}

Command make_merge_command() {
  return {"merge",
          "RUN",
          1,
          1,
          "Merge the ranks of one run and check them for consistency\n"
          "Finds where a NaN or Inf first appears, replicas that differ, and collectives with inconsistent results.",
          get_job_options(false),
          {"rankdiff merge runs/crashed -o result.h5", "rankdiff merge runs/level_L0 --tp 8 --pp 4 --steps 100-102"},
          true,
          run_job_command};
}

}  // namespace rankdiff
