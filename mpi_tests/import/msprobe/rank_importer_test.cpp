#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>

#include "rankdiff/core/file.hpp"
#include "rankdiff/import/catalog.hpp"
#include "rankdiff/trace/causal_order.hpp"
#include "support/files.hpp"
#include "support/runs.hpp"

namespace rankdiff {
namespace {

TEST(RankGraph, ModulePathStartsWithParentPath) {
  for (const char* run : {"gpt_1", "gpt_tp2_pp2_recompute", "conv_1", "l0_tp2_pp2"}) {
    for (const Slice& slice : test::load_rank_graph(run, 0).slices) {
      for (const Node& node : slice.nodes) {
        if (!node.is_module() || node.parent == no_node) continue;
        EXPECT_TRUE(get_text(node.path).starts_with(get_text(slice.nodes[node.parent].path)))
            << run << ": " << format_name(node.name);
        EXPECT_EQ(node.in_backward, node.name.backward || node.is_recomputed);
      }
    }
  }
}

std::string format_passes(const RankGraph& graph) {
  std::string text;
  for (const Slice& slice : graph.slices) {
    const Pass pass = slice.pass;
    text += pass.micro_batch == after_micro_batches
                ? "end"
                : (pass.backward ? "B" : "F") + std::to_string(pass.micro_batch) + std::string(pass.chunk, '\'') + " ";
  }
  return text;
}

TEST(RankGraph, PassesFollowTheSchedule) {
  EXPECT_EQ(format_passes(test::load_rank_graph("gpt_tp2_pp2", 0)), "F0 F1 B0 B1 end");
  EXPECT_EQ(format_passes(test::load_rank_graph("gpt_tp2_pp2", 2)), "F0 B0 F1 B1 end");
  EXPECT_EQ(format_passes(test::load_rank_graph("gpt_tp2_pp2_recompute", 2)), "F0 B0 F1 B1 end");
  EXPECT_EQ(format_passes(test::load_rank_graph("gpt8_pp2_vpp2", 0)), "F0 F1 F0' F1' B0' B1' B0 B1 end");
  EXPECT_EQ(format_passes(test::load_rank_graph("l1_tp2", 0)), "F0 B0 F1 B1 end");
}

TEST(RankGraph, TruncatedDumpWithoutConstructJsonIsNotRecomputation) {
  std::string dump = read_file(list_run(test::get_data_path("gpt_tp2_pp2")).find(0, 2)->path + "/dump.json");
  dump.erase(dump.rfind(',', dump.find("GPTModel.forward.1")));
  const test::TemporaryDirectory temp_directory;
  const std::filesystem::path run = temp_directory / "run";
  std::filesystem::create_directories(run / "step0/rank2");
  std::ofstream(run / "step0/rank2/dump.json") << dump << "}}";
  const RankGraph graph = test::load_rank_graph(run.native(), 2);
  EXPECT_EQ(format_passes(graph), "F0 B0 F1 ");
}

TEST(RankGraph, SendsWithWrongParentMoveToTopLevel) {
  int sends = 0;
  for (const Slice& slice : test::load_rank_graph("gpt_pp4", 1).slices) {
    for (const Message& message : slice.messages) {
      if (message.operation != Operation::send) continue;
      EXPECT_EQ(slice.nodes[message.node].parent, no_node);
      EXPECT_EQ(message.root, slice.pass.backward ? 0 : 2);
      ++sends;
    }
  }
  EXPECT_EQ(sends, 4);
}

TEST(RankGraph, GradientParentIsModuleBackwardCall) {
  int gradients = 0;
  for (const Slice& slice : test::load_rank_graph("gpt_1", 0).slices) {
    for (const Node& node : slice.nodes) {
      if (node.get_kind() != NodeKind::gradient) continue;
      EXPECT_EQ(slice.nodes[node.parent].name, (CallName{node.name.stem, node.name.counter, NodeKind::module, true}));
      ++gradients;
    }
  }
  EXPECT_EQ(gradients, 2 * (4 * 6 + 3));  // two micro-batches; six modules a layer, two embeddings and the last norm
}

TEST(CausalOrder, MessageOrdersEventsAcrossRanks) {
  const std::vector<int> sender = {0}, receiver = {1};
  const Symbol channel = intern_list(std::vector<int64_t>{0, 1});
  const std::vector<Rendezvous> message = {{0, 50, channel, 0, Operation::send},
                                           {1, 5, channel, 0, Operation::receive}};
  EXPECT_EQ(find_preceded_events(std::vector<Event>{{receiver, 6}, {sender, 40}}, message), (std::vector{true, false}));
  EXPECT_EQ(find_preceded_events(std::vector<Event>{{receiver, 6}, {sender, 60}}, message),
            (std::vector{false, false}));
  EXPECT_EQ(find_preceded_events(std::vector<Event>{{receiver, 4}, {sender, 60}}, message),
            (std::vector{false, false}));
}

TEST(CausalOrder, CollectiveOrdersEventsInBothDirections) {
  const std::vector<int> first = {0}, second = {1};
  const std::vector<Rendezvous> all_reduce = {{0, 9, {}, 0, Operation::all_reduce},
                                              {1, 9, {}, 0, Operation::all_reduce}};
  EXPECT_EQ(find_preceded_events(std::vector<Event>{{first, 10}, {second, 8}}, all_reduce), (std::vector{true, false}));
  EXPECT_EQ(find_preceded_events(std::vector<Event>{{first, 8}, {second, 10}}, all_reduce), (std::vector{false, true}));
}

TEST(Links, EverySendHasItsReceiveAndEveryCollectiveAllItsMembers) {
  for (const char* run : {"gpt_tp2_pp2", "gpt_pp4", "stack_pp2"}) {
    std::map<std::tuple<std::string_view, Operation, uint32_t>, std::vector<int>> link_ranks;
    for (const LinkRow& link : test::run_and_read_result(run, "").tables.links) {
      link_ranks[{get_text(link.channel), link.operation == Operation::receive ? Operation::send : link.operation,
                  link.sequence}]
          .push_back(link.rank);
    }
    EXPECT_GE(link_ranks.size(), 2);
    for (const auto& [link, ranks] : link_ranks) {
      const std::string_view channel = std::get<0>(link);
      EXPECT_EQ(ranks.size(), channel.size() == 1 ? 1 : 2) << run << " " << channel;
    }
  }
}

}  // namespace
}  // namespace rankdiff
