#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "rankdiff/core/file.hpp"
#include "support/files.hpp"
#include "support/program.hpp"

namespace rankdiff::test {
namespace {
using Json = nlohmann::json;
using testing::HasSubstr;

ProcessResult run_shapes_command(const std::vector<std::string>& runs, const std::vector<std::string>& options = {},
                                 int process_count = 0) {
  std::vector<std::string> args = {"shapes"};
  for (const std::string& run : runs) args.push_back(test::get_data_path(run));
  args.insert(args.end(), options.begin(), options.end());
  return run_rankdiff(args, process_count);
}

Json get_json_report(const std::vector<std::string>& runs, std::vector<std::string> options) {
  const TemporaryDirectory scratch;
  options.insert(options.end(), {"--json", scratch / "r.json"});
  const ProcessResult run = run_shapes_command(runs, options);
  EXPECT_EQ(run.exit_status, 0) << run.standard_error;
  return Json::parse(read_file(scratch / "r.json"));
}

// Returns standard output with runs of spaces collapsed.
std::string collapse_spaces(const ProcessResult& run) {
  return std::regex_replace(run.standard_output, std::regex(" +"), " ");
}

// Compares the prediction with the dump.json of `expected_run`, which is parsed independently of rankdiff.
void expect_every_module_shape(const std::vector<std::string>& runs, const std::string& layout,
                               const std::string& expected_run) {
  const Json predicted = get_json_report(runs, {"--modules", "--predict", layout});
  std::map<std::string, std::multiset<Json>> shapes_by_module;
  for (const Json& row : predicted["operators"]) {
    const std::string path = std::regex_replace(row["name"].get<std::string>(), std::regex(R"(\{0-3\})"), "N");
    auto& module_shapes = shapes_by_module[(path.empty() ? "" : path + ".") + row["call"].get<std::string>() + "." +
                                           row["direction"].get<std::string>()];
    for (const Json& tensor : row["tensors"]) module_shapes.insert(tensor["predicted"]);
  }
  const Json dump = Json::parse(read_file(test::get_data_path(expected_run) / "step0/rank1/dump.json"));
  const std::regex module(R"(Module\.(?:0\.)?(?:module\.)?(.*(?:forward|backward))\.\d+)"), layer(R"(layers\.\d)");
  int64_t module_count = 0, parameter_bytes = 0;
  for (const auto& [name, entry] : dump["data"].items()) {
    std::smatch parts;
    if (!std::regex_match(name, parts, module) || name.contains("DistributedDataParallel")) continue;
    std::multiset<Json> recorded;
    const std::function<void(const Json&)> collect_shapes = [&](const Json& value) {
      if (value.contains("shape")) return void(recorded.insert(value["shape"]));
      if (value.is_structured()) std::for_each(value.begin(), value.end(), collect_shapes);
    };
    collect_shapes(entry);
    ASSERT_EQ(shapes_by_module[std::regex_replace(parts.str(1), layer, "layers.N")], recorded) << name;
    ++module_count;
    if (!name.ends_with("forward.0") || !entry.contains("parameters")) continue;
    for (const Json& weight : entry["parameters"]) {
      int64_t bytes = sizeof(float);
      for (const int64_t size : weight["shape"]) bytes *= size;
      parameter_bytes += bytes;
    }
  }
  EXPECT_GT(module_count, 200);
  EXPECT_EQ(predicted["prediction"]["parameter_bytes"], parameter_bytes);
}

TEST(RunShapes, TwoSmallRunsPredictEveryModuleShapeAtTp4) {
  expect_every_module_shape({"gpt_1", "gpt_tp2"}, "tp=4", "gpt_tp4");
}

TEST(RunShapes, TwoSmallRunsPredictEveryModuleShapeAtCp4) {
  expect_every_module_shape({"llama_1", "llama_cp2"}, "cp=4", "llama_cp4");
}

TEST(RunShapes, CorrectRunsSatisfyLaws) {
  for (const auto& [first, second, checked] : {std::tuple("gpt_1", "gpt_tp2", "gpt_tp4"),
                                               {"llama_1", "llama_cp2", "llama_cp4"},
                                               {"gpt_1", "gpt_tp2_pp2", "gpt_tp2_pp2_recompute"}}) {
    const Json check = get_json_report({first, second}, {"--check", test::get_data_path(checked)})["check"];
    EXPECT_EQ(check["departures"], Json::array()) << checked;
    EXPECT_GT(check["agreeing"].get<int>(), 10 * check["undecided"].get<int>()) << checked;
  }
}

TEST(RunShapes, SequenceParallelRunViolatesLawsFittedWithoutIt) {
  const ProcessResult run = run_shapes_command({"gpt_1", "gpt_tp4"}, {"--check", test::get_data_path("gpt_tp2_sp")});
  EXPECT_EQ(run.exit_status, 1);
  EXPECT_THAT(run.standard_output,
              HasSubstr("decoder.layers.{0-3}.input_layernorm LayerNorm: input.0 dimension 0: 12 instead of 24\n"));
  EXPECT_EQ(run_shapes_command({"gpt_1", "gpt_tp4"}, {"--check", test::get_data_path("gpt_tp2_sp"), "--exit-zero"})
                .exit_status,
            0);
}

TEST(RunShapes, FoldsLayersAcrossStagesAndSeparatesAxes) {
  EXPECT_THAT(collapse_spaces(run_shapes_command({"llama_1", "llama_cp2", "llama_tp2_cp2_pp2"}, {"--modules"})),
              HasSubstr("layers.{0-3}.mlp.linear_fc2 RowParallelLinear 4 24/cp,2,192/tp [64,192/tp] → 24/cp,2,64\n"));
}

TEST(RunShapes, FitsCallsMissingFromFirstRun) {
  EXPECT_THAT(collapse_spaces(run_shapes_command({"gpt_1", "gpt_tp2", "gpt_tp4"})),
              HasSubstr("mlp.linear_fc2 Distributed.all_reduce 4 24,2,64 → 24,2,64\n"));
}

TEST(RunShapes, ExpertTokenCountsAreIrregularAndWeightsScaleWithEtp) {
  const std::string text = collapse_spaces(run_shapes_command({"moe_1", "moe_ep2"}, {"--modules"}));
  EXPECT_THAT(text, HasSubstr("mlp.experts SequentialMLP 4 ~,64;4/ep;~ → ~,64\n"));
  EXPECT_THAT(text, HasSubstr("local_experts.{0-3}.linear_fc1 ColumnParallelLinear 16 ~,64 [384,64] → ~,384\n"));
  const auto parameter_bytes = [](const std::string& layout) {
    return get_json_report({"moe_1", "moe_ep2"}, {"--predict", layout})["prediction"]["parameter_bytes"].get<int64_t>();
  };
  constexpr int64_t layers = 4, expert_bytes = (384 * 64 + 64 * 192) * sizeof(float);
  EXPECT_EQ(parameter_bytes("ep=1") - parameter_bytes("ep=4"), layers * 3 * expert_bytes);
  // With tp 2 and etp 1, experts are not sharded.
  EXPECT_THAT(run_shapes_command({"moe4_1", "moe4_tp2_ep2_etp1"}).standard_output,
              testing::ContainsRegex("ColumnParallelLinear +8 +~,48 \\[288,48\\]"));
}

TEST(RunShapes, RunsMayDifferInStepAndLength) {
  EXPECT_THAT(run_shapes_command({"steps_1/step1", "gpt_tp2"}).standard_output,
              HasSubstr("(1 rank; step 1; seq_length 24)"));
  EXPECT_THAT(collapse_spaces(run_shapes_command({"gpt_1", "gpt_tp2", "gpt_seq12"}, {"--modules"})),
              HasSubstr("linear_fc1 ColumnParallelLinear 4 seq,2,64 [256/tp,64;256/tp] → seq,2,256/tp;256/tp\n"));
  EXPECT_THAT(run_shapes_command({"gpt_1", "gpt_tp2"}, {"--seq-length", "48"}).standard_output,
              HasSubstr("seq_length 48"));
}

TEST(RunShapes, OutputIsIndependentOfProcessCount) {
  for (const std::vector<std::string>& runs :
       {std::vector<std::string>{"moe_1", "moe_ep2"}, {"gpt_1", "gpt_tp2_pp2_dp2"}}) {
    const std::string single_process_output = run_shapes_command(runs).standard_output;
    ASSERT_THAT(single_process_output, HasSubstr("Dimensions:"));
    for (const int process_count : {2, 5})
      EXPECT_EQ(run_shapes_command(runs, {}, process_count).standard_output, single_process_output) << process_count;
  }
}

TEST(RunShapes, ErrorsNameTheRequiredOption) {
  EXPECT_THAT(run_shapes_command({"gpt_1"}).standard_error, HasSubstr("--table"));
  EXPECT_THAT(run_shapes_command({"gpt_1", "gpt_tp2/step0/rank0"}).standard_error,
              testing::ContainsRegex("step0/rank0: .*--tp"));
  EXPECT_THAT(run_shapes_command({"l0_1", "l0_tp2_pp2"}).standard_error, testing::ContainsRegex("--tp.*--pp"));
  EXPECT_THAT(run_shapes_command({"l0_1", "l0_tp2_pp2"}, {"--tp", "1", "2", "--pp", "1", "2"}).standard_output,
              HasSubstr("256/tp"));
  EXPECT_THAT(run_shapes_command({"gpt_1", "gpt_tp2"}, {"--steps", "3"}, 2).standard_error, HasSubstr("--steps"));
}

}  // namespace
}  // namespace rankdiff::test
