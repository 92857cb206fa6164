// End-to-end tests on runs that were recorded with the same weights and batches. The expected values are the faults
// that were planted.
#include <gmock/gmock.h>

#include "support/files.hpp"
#include "support/runs.hpp"

namespace rankdiff {
namespace {

struct HealthyPair {
  const char *target, *golden;
  std::vector<std::string> options;
};

TEST(RecordedRuns, HealthyPairsAreSameWithHighCoverage) {
  const std::vector<HealthyPair> pairs = {
      {"gpt_tp2_pp2", "gpt_1"},
      {"gpt_tp4", "gpt_tp2_sp"},
      {"gpt_1", "gpt_tp2_pp2_recompute"},
      {"gpt_tp2_pp2_dp2_reordered", "gpt_1"},
      {"gpt_tp2_pp2_dp2", "gpt_dp2"},
      {"gpt8_pp2_vpp2", "gpt8_1"},
      {"bf16_tp2_pp2", "bf16_1"},
      {"llama_tp2_cp2_pp2", "llama_cp2"},
      {"moe_ep2", "moe_1"},
      {"moe4_tp2_ep2_etp1", "moe4_1"},
      {"steps_tp2_sp", "steps_1"},
      {"l0_tp2_pp2", "l0_1", {"--tp", "2", "1", "--pp", "2", "1"}},
      {"md5_tp2_pp2", "gpt_1"},
      {"stack_tp2", "stack_pp2"},
      {"plain_ddp", "plain_whole"},
  };
  for (const auto& [target, golden, options] : pairs) {
    SCOPED_TRACE(target);
    const Summary summary = test::run_and_read_result(target, golden, options).summary;
    EXPECT_EQ(summary.verdict, Verdict::same);
    EXPECT_EQ(summary.counters.nodes[static_cast<int>(Status::warning)], 0);
    EXPECT_GT(summary.counters.module_slots_paired, 50);
    EXPECT_GE(summary.counters.module_slots_judged * 100, summary.counters.module_slots_paired * 95);
  }
}

TEST(RecordedRuns, HealthyRunEqualsItself) {
  for (const char* run : {"gpt_pp4", "gpt_tp2_pp2_recompute", "llama_cp2", "moe_ep2", "l1_tp2", "md5_tp2_pp2", "conv_1",
                          "dropout_tp2", "qkv_fused"}) {
    const Counters counters = test::run_and_read_result(run, run).summary.counters;
    EXPECT_GT(counters.nodes[static_cast<int>(Status::pass)], 100) << run;
    for (const Status status : {Status::warning, Status::error, Status::unmatched})
      EXPECT_EQ(counters.nodes[static_cast<int>(status)], 0) << run;
  }
}

struct PlantedFault {
  const char *target, *golden, *module, *node;
  Reason kind;
  std::vector<int> ranks;
  Direction direction = Direction::forward;
  int step = 0;
};

TEST(RecordedRuns, ReportsModuleCallRanksAndKindOfEachFault) {
  using enum Reason;
  const std::vector<PlantedFault> faults = {
      {"fault_no_allreduce",
       "gpt_1",
       "decoder.layers.2.mlp.linear_fc2",
       "RowParallelLinear",
       missing_reduction,
       {2, 3}},
      {"fault_no_allreduce", "", "decoder.layers.2.mlp.linear_fc2", "", replica_mismatch, {2, 3}},
      {"fault_no_dgrad_allreduce",
       "gpt_tp4",
       "decoder.layers.1.mlp.linear_fc1",
       "backward",
       missing_reduction,
       {0, 1},
       Direction::backward},
      {"fault_layer_offset", "gpt_1", "decoder.layers.2.input_layernorm", "LayerNorm", parameter, {2, 3}},
      {"fault_norm_eps", "gpt_1", "decoder.layers.1.pre_mlp_layernorm", "layer_norm", argument, {0, 1}},
      {"fault_gelu_tanh", "gpt_1", "decoder.layers.2.mlp", "gelu", value, {2, 3}},
      {"fault_bit_flip", "gpt_tp2_pp2", "decoder.layers.2.mlp.linear_fc1", "ColumnParallelLinear", value, {3}},
      {"fault_bit_flip", "gpt_1", "decoder.layers.2.mlp.linear_fc1", "ColumnParallelLinear", value, {3}},
      {"fault_nan", "gpt_1", "decoder.layers.2.self_attention.linear_qkv", "ColumnParallelLinear", non_finite, {3}},
      {"fault_nan", "", "decoder.layers.2.self_attention.linear_qkv", "ColumnParallelLinear", non_finite, {3}},
      {"fault_replica_drift", "gpt_1", "decoder.layers.1.input_layernorm", "LayerNorm", replica_mismatch, {1}},
      {"fault_loss_scale", "gpt_1", "", "Tensor.__mul__", scale, {2, 3}},
      // This backend computes a sum when the reduce op is AVG.
      {"plain_fsdp2", "plain_1", "", "reduce_scatter", value, {0, 1}, Direction::backward},
      {"fault_sp_grad_unsynced",
       "",
       "decoder.layers.0.input_layernorm",
       "LayerNorm",
       replica_mismatch,
       {0, 1},
       Direction::forward,
       1},
      {"fault_same_batch", "gpt_1", "", "", input, {1}},
      {"fault_expert_order", "moe_1", "decoder.layers.2.mlp.experts.local_experts.0.linear_fc1", "", parameter, {0}},
      {"fault_md5_swap", "md5_tp2_pp2", "decoder.layers.1.mlp.linear_fc1", "", checksum, {1}},
      {"fault_bf16_attention_scale",
       "bf16_1",
       "decoder.layers.2.self_attention.core_attention",
       "baddbmm",
       scale,
       {2, 3}},
      {"fault_l1_norm_eps", "l1_tp2", "", "layer_norm.3.forward", argument, {0, 1}},
      {"fault_stack_renamed_eps", "stack_1", "blocks.2.ln", "layer_norm", argument, {0}},
      {"fault_qkv_weight", "qkv_1", "blocks.1.attn.qkv", "", parameter, {0}},
  };
  for (const PlantedFault& fault : faults) {
    SCOPED_TRACE(std::string(fault.target) + " against " + fault.golden);
    const Result result = test::run_and_read_result(fault.target, fault.golden);
    ASSERT_EQ(result.summary.verdict, Verdict::diverged);
    const Divergence& first = result.summary.origins.at(0);
    EXPECT_EQ(first.module, fault.module);
    EXPECT_THAT(first.node, testing::HasSubstr(fault.node));
    EXPECT_EQ(get_name(first.kind), get_name(fault.kind)) << first.explanation;
    EXPECT_EQ(first.ranks, fault.ranks);
    EXPECT_EQ(first.direction, fault.direction);
    EXPECT_EQ(first.step, fault.step);
    EXPECT_EQ(result.tables.nodes[first.row].cause, Cause::origin);
    std::array<int64_t, status_count> counts{};
    for (const NodeRow& node : result.tables.nodes) ++counts[static_cast<int>(node.status)];
    EXPECT_EQ(counts, result.summary.counters.nodes);
  }
}

TEST(RecordedRuns, OneFaultHasOneOrigin) {
  for (const char* run : {"fault_no_allreduce", "fault_nan", "fault_norm_eps", "fault_gelu_tanh"}) {
    const Result result = test::run_and_read_result(run, "gpt_1");
    EXPECT_EQ(result.summary.origins.size(), 1) << run;
    EXPECT_GT(std::ranges::count(result.tables.nodes, Cause::inherited, &NodeRow::cause), 50) << run;
  }
}

TEST(RecordedRuns, OnlyOriginHasKindMissingReduction) {
  const Tables tables = test::run_and_read_result("fault_no_allreduce", "gpt_1").tables;
  for (const SlotRow& slot : tables.slots) {
    EXPECT_TRUE(slot.reason != Reason::missing_reduction || tables.nodes[slot.node].cause == Cause::origin);
  }
  EXPECT_EQ(std::ranges::count(tables.nodes, Reason::missing_reduction, &NodeRow::reason), 2);  // one per micro-batch
}

TEST(RecordedRuns, IndependentFaultsAreListedInCausalOrder) {
  const Summary summary = test::run_and_read_result("fault_norm_eps", "fault_layer_offset").summary;
  ASSERT_GE(summary.origins.size(), 2);
  EXPECT_EQ(summary.origins[0].module, "decoder.layers.1.pre_mlp_layernorm");
  EXPECT_EQ(summary.origins[1].module, "decoder.layers.2.input_layernorm");
}

TEST(RecordedRuns, AuditsGoldenRun) {
  const Divergence first = test::run_and_read_result("gpt_1", "fault_nan").summary.origins.at(0);
  EXPECT_EQ(first.side, golden_side);
  EXPECT_EQ(first.kind, Reason::non_finite);
  EXPECT_THAT(first.explanation, testing::HasSubstr("rank 3"));
}

TEST(RecordedRuns, MeasuresGradientScaleOfLayout) {
  EXPECT_EQ(test::run_and_read_result("gpt_dp2", "gpt_1").summary.gradient_scale, 2);
  EXPECT_EQ(test::run_and_read_result("llama_1", "llama_cp4").summary.gradient_scale, 0.25);
}

TEST(RecordedRuns, DistinguishesScaledLossFromLayoutFactor) {
  for (const char* golden : {"gpt_dp2", "gpt_tp2_pp2_dp2"}) {
    EXPECT_EQ(test::run_and_read_result("fault_loss_scale", golden).summary.origins.at(0).kind, Reason::scale)
        << golden;
  }
}

TEST(RecordedRuns, ComparesCommonCallsOfDifferentLevels) {
  EXPECT_EQ(test::run_and_read_result("l0_1", "gpt_tp2_pp2").summary.verdict, Verdict::same);
  // Level L1 has no weights and gradients to compare with the other run's.
  for (const auto& [target, golden] : {std::pair("l1_tp2", "gpt_tp2"), {"gpt_1", "l1_tp2"}}) {
    const Summary summary = test::run_and_read_result(target, golden).summary;
    ASSERT_EQ(summary.verdict, Verdict::inconclusive) << target;
    EXPECT_EQ(summary.counters.unexplained_slots, 0) << target;
    EXPECT_THAT(summary.inconclusive_reasons[0].code,
                testing::AnyOf(LimitationCode::output_coverage, LimitationCode::weight_coverage));
  }
  for (const auto& [target, golden] : {std::pair("fault_l1_norm_eps", "gpt_1"), {"gpt_tp2", "fault_l1_norm_eps"}}) {
    EXPECT_THAT(test::run_and_read_result(target, golden).summary.origins.at(0).node,
                testing::HasSubstr("layer_norm.3.forward"))
        << target;
  }
}

TEST(RecordedRuns, MissingLayerIsStructureError) {
  for (const auto& [target, golden] :
       {std::pair("gpt_1", "gpt8_1"), {"gpt8_1", "gpt_1"}, {"structure_1", "gpt8_1"}, {"gpt8_1", "structure_1"}}) {
    const Divergence first = test::run_and_read_result(target, golden).summary.origins.at(0);
    EXPECT_EQ(first.kind, Reason::structure) << target;
    EXPECT_EQ(first.module, "decoder.layers.4.input_layernorm") << target;
  }
}

TEST(RecordedRuns, DifferentPrecisionRequiresBaseline) {
  EXPECT_EQ(test::run_and_read_result("bf16_1", "gpt_1").summary.origins.at(0).kind, Reason::dtype);
  EXPECT_EQ(
      test::run_and_read_result("bf16_tp2_pp2", "gpt_1", {"--baseline", test::get_data_path("bf16_1")}).summary.verdict,
      Verdict::same);
}

TEST(RecordedRuns, DiagnosesDropout) {
  EXPECT_EQ(test::run_and_read_result("dropout_tp2", "dropout_1").summary.origins.at(0).diagnosis, Diagnosis::dropout);
}

TEST(RecordedRuns, PrecisionIndexIdentifiesRankAndModule) {
  const Tables tables = test::run_and_read_result("fault_same_batch", "gpt_dp2").tables;
  ASSERT_GE(tables.ranks.size(), 2);
  EXPECT_EQ(tables.ranks[0].precision_index, 0);
  EXPECT_EQ(tables.ranks[1].precision_index, 1);
  const Tables backward_fault = test::run_and_read_result("fault_no_dgrad_allreduce", "gpt_1").tables;
  const auto get_precision_index = [&](std::string_view path) {
    return std::ranges::find(backward_fault.modules, intern(path), &ModuleRow::module)->precision_index;
  };
  EXPECT_EQ(get_precision_index("decoder.layers.1.mlp.linear_fc1"), 1);
  EXPECT_EQ(get_precision_index("decoder.layers.2.mlp.linear_fc1"), 0);
}

TEST(RecordedRuns, OverflowLevelIgnoresUninitializedBuffers) {
  const auto find_overflowing_modules = [](const char* run) {
    std::set<std::string_view> modules;
    for (const NodeRow& node : test::run_and_read_result(run, "").tables.nodes) {
      const Overflow level = node.sides[target_side].overflow;
      if (node.direction == Direction::forward && (level == Overflow::critical || level == Overflow::medium))
        modules.insert(get_text(node.module));
    }
    return modules;
  };
  EXPECT_TRUE(find_overflowing_modules("gpt_tp2_pp2").empty());
  EXPECT_TRUE(find_overflowing_modules("fault_nan").contains("decoder.layers.2.self_attention.linear_qkv"));
}

TEST(RecordedRuns, RulesWidenToleranceAndIgnoreModules) {
  const test::TemporaryDirectory scratch;
  const std::string wide_tolerance_config =
      scratch.write_file("loose.json", R"({"tolerances": [{"module": "*", "relative": 0.05}]})");
  EXPECT_EQ(test::run_and_read_result("fault_gelu_tanh", "gpt_1", {"--config", wide_tolerance_config}).summary.verdict,
            Verdict::same);
  const std::string ignore_config =
      scratch.write_file("blind.json", R"({"ignore": [{"module": "*.layers.1.pre_mlp_layernorm"}]})");
  const Summary summary = test::run_and_read_result("gpt_tp2", "gpt_1", {"--config", ignore_config}).summary;
  ASSERT_FALSE(summary.exclusions.empty());
  EXPECT_THAT(summary.headline, testing::HasSubstr(summary.exclusions[0]));
  // A wrong output of an ignored module is still attributed to that module, and not to its parent.
  const Divergence first =
      test::run_and_read_result("fault_norm_eps", "gpt_1", {"--config", ignore_config}).summary.origins.at(0);
  EXPECT_EQ(first.module, "decoder.layers.1.pre_mlp_layernorm");
}

TEST(RecordedRuns, ExampleConfigsAreValid) {
  for (const auto& entry : std::filesystem::directory_iterator(test::get_source_path("configs"))) {
    if (entry.path().extension() != ".json") continue;
    EXPECT_EQ(test::run_and_read_result("gpt_tp2_pp2", "gpt_1", {"--config", entry.path()}).summary.verdict,
              Verdict::same)
        << entry.path();
  }
}

}  // namespace
}  // namespace rankdiff
