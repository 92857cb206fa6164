#include <nlohmann/json.hpp>

#include "rankdiff/core/file.hpp"
#include "support/files.hpp"
#include "support/program.hpp"
#include "tensor/tensors.hpp"

namespace rankdiff {
namespace {

using nlohmann::json;
using testing::HasSubstr;

std::string get_data_path(const std::string& name) { return test::get_data_path("tensor_files/" + name); }

struct TensorCommandResult : test::ProcessResult {
  json summary;
};

TensorCommandResult run_tensor_command(std::vector<std::string> arguments, int process_count = 0) {
  const test::TemporaryDirectory scratch;
  arguments.insert(arguments.begin(), {"tensor", "--summary", scratch / "summary.json"});
  const test::ProcessResult finished = test::run_rankdiff(arguments, process_count);
  return {finished, finished.exit_status < 2 ? json::parse(read_file(scratch / "summary.json")) : json()};
}

void expect_json_subset(const json& summary, const json& expected, double relative_tolerance) {
  const json leaves = expected.flatten();
  for (const auto& [key, value] : leaves.items()) {
    const json& actual = summary.at(json::json_pointer(key));
    if (value.is_number_float()) {
      EXPECT_THAT(actual.get<double>(), test::is_close_to(value.get<double>(), relative_tolerance)) << key;
    } else {
      EXPECT_EQ(actual, value) << key;
    }
  }
}

TEST(TensorCommand, ReproducesTheReferenceCases) {
  json cases = json::parse(read_file(get_data_path("metrics/expected.json")));
  ASSERT_EQ(cases.size(), 7);
  for (json& expected : cases) {
    const std::string stem = get_data_path("metrics/" + expected["name"].get<std::string>());
    SCOPED_TRACE(stem);
    expected.erase("name");
    std::vector<std::string> arguments = {
        stem + ".target.npy",   stem + ".golden.npy", "--rtol", expected["rtol"].dump(), "--atol",
        expected["atol"].dump()};
    EXPECT_EQ(run_tensor_command(arguments).exit_status, expected["tolerance_passes"] == true ? 0 : 1);

    arguments.insert(arguments.end(), {"--baseline", stem + ".baseline.npy"});
    const TensorCommandResult report = run_tensor_command(arguments);
    expect_json_subset(report.summary, expected, 1e-6);
    const json& small = expected["small_value"];
    const bool passes =
        expected["dual_benchmark_passes"] == true && (small["passes"] == true || small["applies"] == false);
    EXPECT_EQ(report.exit_status, passes ? 0 : 1);
  }
}

TEST(TensorCommand, AgreesWithNumpy) {
  const TensorCommandResult report =
      run_tensor_command({get_data_path("report/target.pt"), get_data_path("report/golden.npy")});
  const json expected = json::parse(read_file(get_data_path("report/numpy_report.json")));
  expect_json_subset(report.summary, expected, 1e-12);
  EXPECT_EQ(report.exit_status, 1);
  EXPECT_EQ(report.summary["first_failures"].size(), 10);
  EXPECT_THAT(report.standard_output, HasSubstr(expected["within_tolerance"].dump() + " of 4847"));
  EXPECT_THAT(report.standard_output,
              HasSubstr(format_extents(report.summary["first_failures"][9]["index"].get<Extents>())));
  EXPECT_THAT(report.standard_output, HasSubstr("--baseline"));
}

TEST(TensorCommand, PrintsOnceUnderMpiLauncher) {
  const std::vector<std::string> arguments = {get_data_path("report/target.pt"), get_data_path("report/golden.npy"),
                                              "--exit-zero"};
  const TensorCommandResult launched = run_tensor_command(arguments, 3);
  EXPECT_EQ(launched.exit_status, 0);
  EXPECT_EQ(launched.standard_output, run_tensor_command(arguments).standard_output);
}

TEST(TensorCommand, DefaultTolerancesDependOnTargetDtype) {
  const auto get_tolerances = [](std::vector<std::string> arguments) {
    arguments.push_back(get_data_path("readable/float64.npy"));
    const json summary = run_tensor_command(arguments).summary;
    return std::pair(summary["rtol"].get<double>(), summary["atol"].get<double>());
  };
  EXPECT_EQ(get_tolerances({get_data_path("readable/float32.pt")}), std::pair(1e-5, 1e-6));
  EXPECT_EQ(get_tolerances({get_data_path("readable/float16.pt")}), std::pair(1e-3, 1e-4));
  EXPECT_EQ(get_tolerances({get_data_path("readable/float32.npy"), "--dtype", "BFloat16"}), std::pair(8e-3, 8e-4));
  EXPECT_EQ(get_tolerances({get_data_path("readable/int64.pt")}), std::pair(0.0, 0.0));
}

TEST(TensorCommand, AppliesPassShareAndSmallShareOptions) {
  const std::string stem = get_data_path("metrics/relu_two_bad");
  EXPECT_EQ(run_tensor_command({stem + ".target.npy", stem + ".golden.npy", "--pass-share", "1"}).exit_status, 1);
  const TensorCommandResult report = run_tensor_command(
      {stem + ".target.npy", stem + ".golden.npy", "--baseline", stem + ".baseline.npy", "--small-share", "0.6"});
  EXPECT_EQ(report.summary["small_value"]["applies"], false);
}

TEST(TensorCommand, OnlyAnUnsharedNonFiniteElementFails) {
  const TensorCommandResult shared = run_tensor_command(
      {get_data_path("readable/float32.pt"), get_data_path("readable/fortran.npy"), "--pass-share", "1"});
  EXPECT_EQ(shared.exit_status, 0);
  EXPECT_EQ(shared.summary["non_finite"]["shared"], 3);

  // The largest float32 rounds to infinity in bfloat16.
  const std::string target = get_data_path("readable/bfloat16.pt"), golden = get_data_path("readable/float32.pt");
  const TensorCommandResult unshared = run_tensor_command({target, golden, "--pass-share", "0"});
  EXPECT_EQ(unshared.exit_status, 1);
  expect_json_subset(unshared.summary["non_finite"],
                     {{"target_only", 1}, {"first_unshared", {{"index", {0, 0, 3}}, {"target", "Infinity"}}}}, 0);
  EXPECT_EQ(run_tensor_command({target, golden, "--baseline", target}).exit_status, 1);
}

TEST(TensorCommand, ScalarsEmptyTensorsAndIntegersEqualThemselves) {
  for (const std::string name : {"scalar.pt", "empty.npy", "int64.pt", "bool.npy", "complex64.pt"}) {
    const TensorCommandResult report =
        run_tensor_command({get_data_path("readable/" + name), get_data_path("readable/" + name)});
    EXPECT_EQ(report.exit_status, 0) << name;
    EXPECT_EQ(report.summary["within_tolerance"], report.summary["elements"]) << name;
  }
}

TEST(TensorCommand, ErrorMessagesNameTheInvalidInput) {
  const std::string path = get_data_path("readable/float32.pt"),
                    transposed_path = get_data_path("readable/transposed.pt");
  const std::vector<std::pair<std::vector<std::string>, std::vector<std::string>>> cases = {
      {{path, transposed_path}, {path, "[2, 3, 4]", transposed_path, "[4, 2, 3]"}},
      {{path, path, "--baseline", transposed_path}, {transposed_path, "[4, 2, 3]"}},
      {{path, get_data_path("readable.json")}, {"readable.json", ".npy", ".pt"}},
      {{path, path, "--atol=-1"}, {"--atol", "negative"}},
      {{path, path, "--pass-share", "99"}, {"--pass-share"}},
      {{path, path, "--dtype", "half-ish"}, {"half-ish", "dtype"}}};
  for (const auto& [arguments, substrings] : cases) {
    const TensorCommandResult report = run_tensor_command(arguments);
    EXPECT_EQ(report.exit_status, 2);
    for (const std::string& substring : substrings) EXPECT_THAT(report.standard_error, HasSubstr(substring));
  }
  EXPECT_THAT(test::run_rankdiff({"tensor", path, path, "--summary", path}).standard_error,
              testing::AllOf(HasSubstr(path), HasSubstr("input")));
}

}  // namespace
}  // namespace rankdiff
