#include <array>
#include <cmath>

#include "cli/commands.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/report/tensor_report.hpp"
#include "rankdiff/tensor/tensor_file.hpp"

namespace rankdiff {
namespace {

double get_bounded_number(const Arguments& arguments, std::string_view name, double default_value,
                          double max_value = HUGE_VAL) {
  const double number = arguments.get_number(name).value_or(default_value);
  if (number < 0) fail("--{} cannot be negative", name);
  if (number > max_value) fail("--{} must be a fraction from 0 to {}, but {} was given", name, max_value, number);
  return std::abs(number);
}

ErrorReportOptions read_error_report_options(const Arguments& arguments, DType target) {
  const ErrorReportOptions defaults{get_default_tolerance(target)};
  return {.tolerance = {.rtol = get_bounded_number(arguments, "rtol", defaults.tolerance.rtol),
                        .atol = get_bounded_number(arguments, "atol", defaults.tolerance.atol)},
          .pass_fraction = get_bounded_number(arguments, "pass-share", defaults.pass_fraction, 1),
          .small_value_fraction = get_bounded_number(arguments, "small-share", defaults.small_value_fraction, 1)};
}

std::optional<DType> get_computed_dtype(const Arguments& arguments) {
  const auto name = arguments.get_string("dtype");
  if (!name) return std::nullopt;
  const DType dtype = parse_dtype(*name);
  if (dtype == DType::unknown) fail("--dtype: '{}' is not a dtype such as bfloat16 or float8_e4m3fn", *name);
  return dtype;
}

ExitStatus run_tensor_command(const Arguments& arguments, Cluster& /*cluster*/) {
  std::vector<std::string> paths = arguments.paths;
  if (const auto baseline = arguments.get_string("baseline")) paths.push_back(*baseline);
  std::optional<OutputFile> summary;
  if (const auto path = arguments.get_string("summary")) summary.emplace(*path, paths);

  const std::vector<std::string>& keys = arguments.get_values("key");
  if (keys.size() > 1 && keys.size() != paths.size())
    fail("give --key once for all files, or {} times (once per file); it was given {} times", paths.size(),
         keys.size());

  constexpr std::array roles = {"target", "golden", "baseline"};
  std::vector<TensorFile> files;
  std::vector<Assembly> sides;
  std::vector<ReportedTensor> tensors;
  for (const std::string& path : paths) {
    const std::string key = keys.empty() ? "" : keys[std::min(files.size(), keys.size() - 1)];
    const TensorView& view = files.emplace_back(path, key).get_view();
    sides.push_back(make_assembly(view));
    tensors.push_back({roles[tensors.size()], path, view.dtype, view.shape});
    if (view.shape != sides[0].shape) {
      fail("the shapes differ: {} is {}, and {} is {}", paths[0], format_extents(sides[0].shape), path,
           format_extents(view.shape));
    }
  }

  sides[0].computed_dtype = get_computed_dtype(arguments);
  tensors[0].dtype = sides[0].get_dtype();

  const ErrorReport report = make_error_report(sides[0], sides[1], sides.size() > 2 ? &sides[2] : nullptr,
                                               read_error_report_options(arguments, sides[0].get_dtype()));
  print_text(format_tensor_report(report, tensors));
  if (summary) {
    summary->append(format_tensor_report_json(report));
    summary->commit();
  }
  return report.is_passing() || arguments.has_option("exit-zero") ? exit_same : exit_diverged;
}

}  // namespace

Command make_tensor_command() {
  return {
      .name = "tensor",
      .operands = "TARGET GOLDEN",
      .min_paths = 2,
      .max_paths = 2,
      .summary =
          "Report the error between two .npy or .pt files\n"
          "An element is within tolerance if d < atol or d / (|golden| + atol) < rtol, with d = |target - golden|.",
      .options =
          {
              {"baseline", Arity::one, "FILE",
               "a trusted result at the target's precision; the dual benchmark and small-value rule then set the "
               "verdict"},
              {"key", Arity::repeated, "NAME",
               "the tensor's key in a state dict: once for all files, or once per file"},
              {"rtol", Arity::one, "X", "relative tolerance (default: by the target's dtype; 1e-5 for float32)"},
              {"atol", Arity::one, "X", "absolute tolerance (default: by the target's dtype; 1e-6 for float32)"},
              {"dtype", Arity::one, "NAME", "the dtype that the target was computed in, if its file holds a wider one"},
              {"pass-share", Arity::one, "X", "the fraction of elements that must be within tolerance (default 0.99)"},
              {"small-share", Arity::one, "X",
               "the minimum fraction of small elements for the small-value rule (default 0.01; 0: at least one)"},
              {"summary", Arity::one, "F.json", "write the report as JSON too"},
              {"exit-zero", Arity::flag, "", "exit with 0 when the tensors differ"},
          },
      .examples = {"rankdiff tensor npu.pt gpu.pt",
                   "rankdiff tensor new_state.pt old_state.pt --key layers.0.mlp.weight",
                   "rankdiff tensor npu_fp16.npy cpu_fp64.npy --baseline gpu_fp16.npy --summary report.json"},
      .run = run_tensor_command,
  };
}

}  // namespace rankdiff
