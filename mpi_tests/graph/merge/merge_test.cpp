#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <set>

#include "rankdiff/core/file.hpp"
#include "rankdiff/import/catalog.hpp"
#include "rankdiff/import/msprobe/rank_importer.hpp"
#include "rankdiff/runtime/job.hpp"
#include "support/files.hpp"
#include "support/runs.hpp"

namespace rankdiff {
namespace {

std::vector<std::string> get_forward_modules(const Result& result) {
  std::vector<std::string> modules;
  for (const NodeRow& node : result.tables.nodes) {
    if (node.kind == NodeKind::module && node.direction == Direction::forward)
      modules.emplace_back(get_text(node.module));
  }
  return modules;
}

TEST(Merge, JoinsStagesAndChunksIntoSingleDeviceTree) {
  for (const auto& [parallel_run, single_device_run] : {std::pair("gpt_pp4", "gpt_1"),
                                                        {"gpt_pp2_uneven", "gpt_1"},
                                                        {"gpt8_pp2_vpp2", "gpt8_1"},
                                                        {"stack_pp2", "stack_1"}}) {
    EXPECT_EQ(get_forward_modules(test::run_and_read_result(parallel_run, "")),
              get_forward_modules(test::run_and_read_result(single_device_run, "")))
        << parallel_run;
  }
}

// A module that spans stages has one row, with the name that its first stage recorded.
TEST(Merge, EveryRecordedCallHasARow) {
  for (const char* run : {"gpt_tp2_pp2_recompute", "llama_tp2_cp2_pp2", "stack_pp2"}) {
    const Result result = test::run_and_read_result(run, "");
    for (const RankDirectory& directory : list_run(test::get_data_path(run)).directories) {
      std::multiset<std::string> rows;
      for (const NodeRow& node : result.tables.nodes) {
        const NodeSide& side = node.sides[target_side];
        if (!is_empty(side.ranks) && Selection("ranks", get_text(side.ranks)).contains(directory.rank))
          rows.insert(fill_pattern(get_text(node.recorded_name), side.call));
      }
      const auto construct = nlohmann::json::parse(read_file(directory.path + "/construct.json"));
      for (const auto& [name, parent] : construct.items()) {
        EXPECT_EQ(rows.count(name), name == "megatron_micro_step_number" ? 0 : 1)
            << run << " rank " << directory.rank << " " << name;
      }
    }
  }
}

Placement get_tp_placement(const Result& result, std::string_view module, NodeKind kind, std::string_view name) {
  for (const SlotRow& slot : result.tables.slots) {
    const NodeRow& node = result.tables.nodes[slot.node];
    if (get_text(node.module) == module && node.kind == kind && get_text(slot.name) == name)
      return slot.sides[target_side].tp_placement;
  }
  return Placement::absent;
}

// The expected placements are those of Megatron's tensor and sequence parallelism.
TEST(Merge, RecordsPlacementWithOrWithoutGoldenRun) {
  using enum Placement;
  constexpr std::string_view row_parallel = "decoder.layers.1.mlp.linear_fc2",
                             norm = "decoder.layers.1.input_layernorm";
  for (const char* golden : {"gpt_1", ""}) {
    const Result tp_result = test::run_and_read_result("gpt_tp2", golden),
                 sp_result = test::run_and_read_result("gpt_tp2_sp", golden);
    EXPECT_EQ(get_tp_placement(tp_result, row_parallel, NodeKind::module, "parameters.weight"), sharded);
    EXPECT_EQ(get_tp_placement(tp_result, row_parallel, NodeKind::module, "parameters.bias"), replicated);
    EXPECT_EQ(get_tp_placement(tp_result, row_parallel, NodeKind::module, "output.0"), replicated);
    EXPECT_EQ(get_tp_placement(tp_result, norm, NodeKind::gradient, "parameters_grad.weight"), replicated);
    EXPECT_EQ(get_tp_placement(sp_result, row_parallel, NodeKind::module, "output.0"), sharded);
    EXPECT_EQ(get_tp_placement(sp_result, norm, NodeKind::gradient, "parameters_grad.weight"), partial);
    EXPECT_EQ(get_tp_placement(test::run_and_read_result("stack_tp2", *golden != 0 ? "stack_1" : ""), "blocks.0.down",
                               NodeKind::module, "output.0"),
              partial);
  }
}

TEST(Merge, AssignsGlobalExpertIndices) {
  const std::vector<std::string> parallel_run = get_forward_modules(test::run_and_read_result("moe_ep2", "")),
                                 single_device_run = get_forward_modules(test::run_and_read_result("moe_1", ""));
  EXPECT_EQ(std::set(parallel_run.begin(), parallel_run.end()),
            std::set(single_device_run.begin(), single_device_run.end()));
}

}  // namespace
}  // namespace rankdiff
