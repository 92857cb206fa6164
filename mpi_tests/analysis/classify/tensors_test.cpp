// Real tensor dumps of a one-layer model, with faults injected into copies of their files.
#include <gmock/gmock.h>

#include <fstream>

#include "rankdiff/core/file.hpp"
#include "rankdiff/tensor/tensor_file.hpp"
#include "support/files.hpp"
#include "support/runs.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

constexpr std::string_view first_linear = "decoder.layers.0.mlp.linear_fc1";

class TensorDump : public testing::Test {
 protected:
  void SetUp() override { fs::copy(test::get_data_path("tiny_tp2_cp2_sp"), run_, fs::copy_options::recursive); }

  fs::path get_tensor_path(int rank, std::string_view module, std::string_view type, std::string_view slot) const {
    return run_ / "step0" / ("rank" + std::to_string(rank)) / "dump_tensor_data" /
           ("Module.0.module." + std::string(module) + "." + std::string(type) + ".forward.0." + std::string(slot) +
            ".pt");
  }
  fs::path get_output_path(int rank) const {
    return get_tensor_path(rank, first_linear, "ColumnParallelLinear", "output.0");
  }

  // Leaves all statistics unchanged.
  static void swap_two_elements(const fs::path& path) {
    std::string bytes = read_file(path);
    const size_t start = bytes.find(std::string_view(TensorFile(path).get_view().data, 32));
    std::swap_ranges(&bytes[start], &bytes[start + 4], &bytes[start + 4]);
    std::ofstream(path, std::ios::binary) << bytes;
  }

  Summary compare_runs() const {
    return test::run_and_read_result(run_, "tiny_1", {"--tp", "2", "1", "--cp", "2", "1"}).summary;
  }

  const test::TemporaryDirectory scratch_;
  const fs::path run_ = scratch_ / "run";
};

TEST_F(TensorDump, AssemblesZigzagSequenceAndGatedShards) {
  const Result result = test::run_and_read_result(run_, "tiny_1", {"--tp", "2", "1", "--cp", "2", "1"});
  EXPECT_EQ(result.summary.verdict, Verdict::same);
  EXPECT_GE(result.summary.counters.tensors_compared, result.summary.counters.module_slots_paired);
  for (const TensorRow& row : result.tables.tensors) {
    const SlotRow& slot = result.tables.slots[row.slot];
    // Under sequence parallelism the embedding returns its output transposed.
    const bool is_transposed = get_text(result.tables.nodes[slot.node].module) == "embedding.word_embeddings" &&
                               slot.reason == Reason::reordered;
    EXPECT_TRUE(row.relative_l2 < 1e-5 || is_transposed) << get_text(slot.name);
  }
}

TEST_F(TensorDump, ReportsRankWithFaultyShard) {
  swap_two_elements(get_output_path(3));
  const Divergence first = compare_runs().origins.at(0);
  EXPECT_EQ(first.module, first_linear);
  EXPECT_EQ(first.ranks, std::vector{3});
}

TEST_F(TensorDump, DetectsSwappedGradientShards) {
  const auto get_gradient_path = [&](int rank) {
    return run_ / "step0" / ("rank" + std::to_string(rank)) / "dump_tensor_data" /
           "Module.0.module.decoder.layers.0.mlp.linear_fc2.RowParallelLinear.parameters_grad.0.weight.pt";
  };
  for (const int rank : {0, 2}) {
    fs::rename(get_gradient_path(rank), scratch_ / "held");
    fs::rename(get_gradient_path(rank + 1), get_gradient_path(rank));
    fs::rename(scratch_ / "held", get_gradient_path(rank + 1));
  }
  const Divergence first = compare_runs().origins.at(0);
  EXPECT_EQ(first.module, "decoder.layers.0.mlp.linear_fc2");
  EXPECT_EQ(first.slot, "parameters_grad.weight");
}

TEST_F(TensorDump, DetectsReplicaMismatch) {
  swap_two_elements(get_tensor_path(2, "decoder.layers.0.input_layernorm", "RMSNorm", "parameters.weight"));
  const Divergence first = compare_runs().origins.at(0);
  EXPECT_EQ(first.kind, Reason::replica_mismatch);
  EXPECT_EQ(first.ranks, std::vector{2});
}

TEST_F(TensorDump, MissingOrCorruptFileFallsBackToStatistics) {
  fs::remove(get_output_path(0));
  fs::resize_file(get_tensor_path(1, first_linear, "ColumnParallelLinear", "input.0"), 100);
  const Summary summary = compare_runs();
  EXPECT_EQ(summary.verdict, Verdict::same);
  EXPECT_EQ(summary.counters.tensors_unreadable, 2);
  EXPECT_THAT(summary.not_compared, testing::Contains(testing::HasSubstr(std::string(first_linear))));
}

TEST_F(TensorDump, RejectsDataNameOutsideDumpDirectory) {
  const fs::path dump = run_ / "step0/rank0/dump.json";
  std::string text = read_file(dump);
  text.insert(text.find(get_output_path(0).filename().native()), "../dump_tensor_data/");
  std::ofstream(dump) << text;
  const Summary summary = compare_runs();
  EXPECT_GE(summary.counters.tensors_unreadable, 1);
  EXPECT_THAT(summary.not_compared, testing::Contains(testing::HasSubstr("rank0/dump.json")));
}

TEST(Baseline, AllowsComparingLowPrecisionWithHighPrecision) {
  const std::vector<std::string> layout = {"--tp", "2", "1"},
                                 baseline = {"--tp", "2", "1", "--baseline", test::get_data_path("tiny_bf16_1")};
  EXPECT_EQ(test::run_and_read_result("tiny_bf16_tp2", "tiny_1", layout).summary.origins.at(0).kind, Reason::dtype);
  const Result result = test::run_and_read_result("tiny_bf16_tp2", "tiny_1", baseline);
  EXPECT_EQ(result.summary.verdict, Verdict::same);
  EXPECT_GT(std::ranges::count(result.tables.tensors, OptionalBool::yes, &TensorRow::dual_benchmark_passes), 30);
  EXPECT_EQ(test::run_and_read_result("tiny_bf16_attention_scale", "tiny_1", baseline).summary.origins.at(0).module,
            "decoder.layers.0.self_attention.core_attention");
}

}  // namespace
}  // namespace rankdiff
