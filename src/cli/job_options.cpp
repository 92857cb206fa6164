#include "cli/job_options.hpp"

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/import/catalog.hpp"

namespace rankdiff {
namespace {

// Returns the value of the per-run option `name` for run number `run_index` of `run_count`.
std::optional<std::string> get_per_run_value(const Arguments& arguments, std::string_view name, size_t run_index,
                                             size_t run_count) {
  const std::vector<std::string>& values = arguments.get_values(name);
  if (values.size() > 1 && values.size() != run_count) {
    fail("--{} takes one value{}, but {} were given", name,
         run_count == 1 ? "" : fmt::format(" for all runs, or {} (one per run)", run_count), values.size());
  }
  if (values.empty()) return std::nullopt;
  return std::string(trim(values[values.size() == 1 ? 0 : run_index]));
}

}  // namespace

std::vector<Option> get_layout_options() {
  return {{"tp", Arity::per_run, "N [N]", "tensor-parallel size: one value for all runs, or one per run"},
          {"pp", Arity::per_run, "N [N]", "number of pipeline stages"},
          {"vpp", Arity::per_run, "N [N]", "number of model chunks per pipeline stage"},
          {"cp", Arity::per_run, "N [N]", "context-parallel size"},
          {"ep", Arity::per_run, "N [N]", "expert-parallel size"},
          {"etp", Arity::per_run, "N [N]", "the experts' tensor-parallel size (default: tp)"},
          {"order", Arity::per_run, "AXES [AXES]", "rank order, fastest-varying axis first (default: tp-cp-ep-dp-pp)"},
          {"rank-size", Arity::per_run, "N [N]", "the expected number of ranks"}};
}

std::optional<int64_t> get_per_run_size(const Arguments& arguments, std::string_view name, size_t run_index,
                                        size_t run_count, int64_t max_size) {
  const auto text = get_per_run_value(arguments, name, run_index, run_count);
  if (!text) return std::nullopt;
  const int64_t number = parse_integer(*text).value_or(0);
  if (number < 1 || number > max_size)
    fail("--{} must be an integer from 1 to {}, but {} was given", name, max_size, *text);
  return number;
}

std::vector<RunOptions> read_run_options(const Arguments& arguments, const std::vector<std::string>& paths) {
  std::vector<RunOptions> runs;
  for (size_t run_index = 0; run_index < paths.size(); ++run_index) {
    const auto get_size = [&](std::string_view name) -> std::optional<int> {
      return get_per_run_size(arguments, name, run_index, paths.size(), max_ranks);
    };
    runs.push_back({paths[run_index],
                    {get_size("tp"), get_size("pp"), get_size("vpp"), get_size("cp"), get_size("ep"), get_size("etp"),
                     get_size("rank-size"), get_per_run_value(arguments, "order", run_index, paths.size())}});
    if (const auto text = get_per_run_value(arguments, "matmul", run_index, paths.size())) {
      const auto names = get_names(MatmulPrecision{});
      const auto name = std::ranges::find(names, to_lower_case(*text));
      if (name == names.end()) fail("--matmul must be fp32, tf32 or fp8, but {} was given", *text);
      runs.back().matmul = static_cast<MatmulPrecision>(name - names.begin());
    }
  }
  return runs;
}

Summary write_result(const Job& job, const Arguments& arguments, Cluster& cluster, Monitor& monitor,
                     OutputFile* result) {
  std::optional<ResultWriter> writer;
  if (cluster.is_root()) writer.emplace(*result);
  Summary summary = run_job(job, cluster, monitor, writer ? &*writer : nullptr);
  if (!cluster.is_root()) return summary;
  summary.options.insert(arguments.options.begin(), arguments.options.end());
  // Omit the options that do not affect the result, so that it is identical for any output path and thread count.
  for (const char* name : {"output", "output_path", "summary", "markdown", "junit", "html", "threads", "timings",
                           "quiet", "exit-zero", "html-size"})
    summary.options.erase(name);
  if (const auto config = arguments.get_string("config")) summary.config = read_file(*config);
  writer->finish_file(summary);
  return summary;
}

}  // namespace rankdiff
