#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "rankdiff/core/file.hpp"
#include "rankdiff/import/catalog.hpp"
#include "rankdiff/import/msprobe/rank_importer.hpp"
#include "support/files.hpp"
#include "support/runs.hpp"

namespace rankdiff {
namespace {
using Json = nlohmann::ordered_json;

// Copies a single-rank run to `directory` without a random 20% of its API calls. Returns the remaining calls' names.
std::set<std::string> copy_run_dropping_calls(std::string_view run, const std::filesystem::path& directory,
                                              unsigned seed) {
  const std::string source_directory = list_run(test::get_data_path(run)).directories[0].path;
  Json dump = Json::parse(read_file(source_directory + "/dump.json")),
       construct = Json::parse(read_file(source_directory + "/construct.json"));
  std::mt19937 random(seed);
  std::set<std::string> remaining;
  const Json entries = dump["data"];
  for (const auto& [name, entry] : entries.items()) {
    if (name.starts_with("Module.")) continue;
    // Optimizer calls are kept, because an update that only one run makes is reported as a finding.
    if (random() % 5 != 0 || construct.value(name, Json()) == "optimizer") {
      remaining.insert(name);
      continue;
    }
    dump["data"].erase(name);
    construct.erase(name);
  }
  std::filesystem::create_directories(directory);
  std::ofstream(directory / "dump.json") << dump;
  std::ofstream(directory / "construct.json") << construct;
  return remaining;
}

TEST(Pairing, PairsCorrectlyWithTwentyPercentOfCallsMissingOnEachSide) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    const test::TemporaryDirectory scratch;
    const auto target_calls = copy_run_dropping_calls("conv_1", scratch / "target", 2 * seed);
    const auto golden_calls = copy_run_dropping_calls("conv_1", scratch / "golden", 2 * seed + 1);
    const Result result = test::run_and_read_result(scratch / "target", scratch / "golden");
    EXPECT_EQ(result.summary.verdict, Verdict::same);
    EXPECT_EQ(result.summary.counters.nodes[static_cast<int>(Status::warning)], 0);
    int checked_count = 0;
    for (const NodeRow& node : result.tables.nodes) {
      const std::string name = node.sides[target_side].format_full_name();
      // A backward call is assigned to a module through its forward call, so that must exist too.
      const std::string forward = name.ends_with(".backward") ? name.substr(0, name.rfind('.')) + ".forward" : name;
      if (!target_calls.contains(name) || !golden_calls.contains(name) || !target_calls.contains(forward) ||
          !golden_calls.contains(forward))
        continue;
      EXPECT_EQ(node.sides[golden_side].format_full_name(), name) << "seed " << seed;
      ++checked_count;
    }
    EXPECT_GT(checked_count, 30);
  }
}

std::map<std::string, std::string> get_forward_counterparts(const Result& result) {
  std::map<std::string, std::string> counterparts;
  for (const NodeRow& node : result.tables.nodes) {
    if (node.kind == NodeKind::module && node.direction == Direction::forward) {
      counterparts[node.sides[target_side].format_full_name()] = node.sides[golden_side].format_full_name();
    }
  }
  return counterparts;
}

TEST(Pairing, PairsRenamedModulesByClassAndWeights) {
  auto counterparts = get_forward_counterparts(test::run_and_read_result("stack_renamed", "stack_1"));
  EXPECT_EQ(counterparts["Module.blocks.1.ln.LayerNorm.forward.0"], "Module.blocks.1.norm.LayerNorm.forward.0");
  EXPECT_EQ(counterparts["Module.blocks.1.w1.Linear.forward.0"], "Module.blocks.1.up.Linear.forward.0");
  EXPECT_EQ(counterparts["Module.blocks.1.w2.Linear.forward.0"], "Module.blocks.1.down.Linear.forward.0");
}

TEST(Pairing, MappingOverridesInferredPairs) {
  const test::TemporaryDirectory scratch;
  const std::string yaml = scratch.write_file("crossed.yaml", "RenamedBlock:\n  w1: down\n  w2: up\n");
  const std::string json =
      scratch.write_file("crossed.json", R"({"mapping": {"RenamedBlock": {"w1": "down", "w2": "up"}}})");
  for (const std::vector<std::string>& options :
       {std::vector<std::string>{"--layer-mapping", yaml}, {"--config", json}}) {
    auto counterparts = get_forward_counterparts(test::run_and_read_result("stack_renamed", "stack_1", options));
    EXPECT_EQ(counterparts["Module.blocks.1.w1.Linear.forward.0"], "Module.blocks.1.down.Linear.forward.0");
  }
}

TEST(Pairing, ComparesFusedModulesAtTheirBoundaries) {
  for (const auto& [fused, unfused, module] : {std::tuple("stack_fused", "stack_1", "blocks.0.up"),
                                               {"qkv_fused", "qkv_1", "blocks.0.attn.qkv"},
                                               {"experts_grouped", "experts_1", "blocks.0.experts"}}) {
    const Result result = test::run_and_read_result(fused, unfused);
    std::set<Section> passed;
    for (const SlotRow& slot : result.tables.slots) {
      const NodeRow& node = result.tables.nodes[slot.node];
      if (get_text(node.module) != module || node.kind != NodeKind::module || node.direction != Direction::forward)
        continue;
      EXPECT_EQ(slot.status, Status::pass) << module << " " << get_text(slot.name);
      passed.insert(slot.section);
    }
    EXPECT_EQ(passed, (std::set{Section::input, Section::parameter, Section::output})) << module;
  }
}

}  // namespace
}  // namespace rankdiff
