#include <gmock/gmock.h>

#include <random>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using namespace test;
using testing::ElementsAre;
using testing::IsEmpty;

// Returns the sources of a slot over edges of `edge_kind`, formatted as "Torch.add.0.forward output.0".
std::vector<std::string> format_sources(const SyntheticComparison& comparison, std::string_view node,
                                        std::string_view slot, EdgeKind edge_kind) {
  const rankdiff::Run& run = comparison.get_target();
  std::vector<std::string> names;
  for (const Flow::Source& source : run.flow.get_sources(
           run.flow.get_vertex(comparison.match.links[comparison.find_link(node, slot)].locations[0].slot))) {
    const uint32_t source_slot = run.flow.get_slot(source.vertex);
    if (source.edge_kind == edge_kind)
      names.push_back(format_name(run.graph.nodes[run.flow.get_node(source.vertex)].name) +
                      (source_slot == no_slot ? "" : " " + std::string(get_text(run.get_slot(source_slot).name))));
  }
  return names;
}

TEST(Flow, LinksValueToItsProducerNotToPreviousCall) {
  const SyntheticComparison comparison(
      {{RankBuilder()
            .add_call("Torch.mul.0.forward", {make_tensor(0)}, {make_tensor(1)})
            .add_call("Torch.exp.0.forward", {make_tensor(0)}, {make_tensor(2)})
            .add_call("Torch.add.0.forward", {reshape_value(make_tensor(1), {128, 32}), make_tensor(2)},
                      {make_tensor(3)})}},
      SyntheticRun{});
  EXPECT_THAT(format_sources(comparison, "Torch.add.0.forward", "input.0", EdgeKind::same_value),
              ElementsAre("Torch.mul.0.forward output.0"));
  EXPECT_THAT(format_sources(comparison, "Torch.add.0.forward", "input.1", EdgeKind::same_value),
              ElementsAre("Torch.exp.0.forward output.0"));
  EXPECT_THAT(format_sources(comparison, "Torch.add.0.forward", "output.0", EdgeKind::call),
              ElementsAre("Torch.add.0.forward"));
}

TEST(Flow, AssumesEdgeAcrossUnrecordedCode) {
  const SyntheticComparison comparison(
      {{RankBuilder()
            .add_module("Module.a.A.forward.0", {make_tensor(0)}, {}, {make_tensor(1)})
            .add_module("Module.b.B.forward.0", {make_tensor(2)}, {}, {make_tensor(3)})}},
      SyntheticRun{});
  EXPECT_THAT(format_sources(comparison, "Module.b.B.forward.0", "input.0", EdgeKind::same_value), IsEmpty());
  EXPECT_THAT(format_sources(comparison, "Module.b.B.forward.0", "input.0", EdgeKind::assumed),
              ElementsAre("Module.a.A.forward.0 output.0"));
}

TEST(Flow, DoesNotLinkDifferentNormsOrZeroTensors) {
  Value other = make_tensor(1);
  other.stats.norm *= 1.1;
  const Value zeros = scale_value(make_tensor(0), 0);
  const SyntheticComparison comparison({{RankBuilder()
                                             .add_call("Torch.mul.0.forward", {make_tensor(0)}, {make_tensor(1), zeros})
                                             .add_call("Torch.add.0.forward", {other, zeros}, {make_tensor(3)})}},
                                       SyntheticRun{});
  for (const char* slot : {"input.0", "input.1"})
    EXPECT_THAT(format_sources(comparison, "Torch.add.0.forward", slot, EdgeKind::same_value), IsEmpty());
}

TEST(Flow, LinksReceiveToSendEvenIfValueDiffers) {
  const RankBuilder sender = RankBuilder()
                                 .add_module("Module.a.A.forward.0", {make_tensor(0)}, {}, {make_tensor(1)})
                                 .add_call("Distributed.send.0.forward", {make_tensor(1), make_integer(1)}, {});
  const RankBuilder receiver =
      RankBuilder()
          .add_call("Distributed.recv.0.forward", {make_tensor(9), make_integer(0)}, {make_tensor(2)})
          .add_module("Module.b.B.forward.0", {make_tensor(2)}, {}, {make_tensor(3)});
  const SyntheticComparison comparison({{sender, receiver}, 1, 2}, SyntheticRun{});
  EXPECT_THAT(format_sources(comparison, "Distributed.recv.0.forward", "output.0", EdgeKind::same_value),
              ElementsAre("Distributed.send.0.forward input.0"));
}

TEST(Flow, FindsLossAtStartOfBackwardPass) {
  const SyntheticComparison comparison({{RankBuilder()
                                             .add_module("Module.a.A.forward.0", {make_tensor(0)}, {}, {make_tensor(1)})
                                             .add_call("Tensor.sum.0.forward", {make_tensor(1)}, {make_scalar(5)})
                                             .add_call("Tensor.mean.0.forward", {make_tensor(1)}, {make_scalar(7)})
                                             .add_call("Tensor.sum.0.backward", {make_scalar(0.5)}, {make_tensor(2)})}},
                                       SyntheticRun{});
  const rankdiff::Run& run = comparison.get_target();
  ASSERT_TRUE(run.loss.exists());
  EXPECT_EQ(run.get_value(run.loss.value).stats.max, 5);
  EXPECT_EQ(run.get_value(run.loss.seed).stats.max, 0.5);
}

TEST(Flow, RecoversRandomProgramWithDistinctValues) {
  std::mt19937 random(3);
  for (int iteration = 0; iteration < 20; ++iteration) {
    RankBuilder rank;
    std::vector<std::array<int, 2>> arguments;
    for (int call = 0; call < 30; ++call) {
      arguments.push_back({static_cast<int>(random() % (call + 1)), static_cast<int>(random() % (call + 1))});
      rank.add_call(fmt::format("Torch.op.{}.forward", call),
                    {make_tensor(arguments[call][0]), make_tensor(arguments[call][1])}, {make_tensor(call + 1)});
    }
    const SyntheticComparison comparison({{rank}}, SyntheticRun{});
    for (int call = 0; call < 30; ++call) {
      for (const int i : {0, 1}) {
        const auto found = format_sources(comparison, fmt::format("Torch.op.{}.forward", call),
                                          fmt::format("input.{}", i), EdgeKind::same_value);
        const int value = arguments[call][i];
        EXPECT_EQ(found, value == 0 ? std::vector<std::string>()
                                    : std::vector{fmt::format("Torch.op.{}.forward output.0", value - 1)});
      }
    }
  }
}

}  // namespace
}  // namespace rankdiff
