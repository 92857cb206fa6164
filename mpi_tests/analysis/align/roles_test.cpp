#include <gtest/gtest.h>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using namespace test;

// A row-parallel layer, and a norm whose weight is replicated.
RankBuilder create_layer_rank(int rank) {
  return RankBuilder()
      .begin_call("Module.fc.Row.forward.0", {make_tensor(rank)}, {make_tensor(10 + rank)})
      .add_call("Torch.matmul.0.forward", {make_tensor(rank)}, {make_tensor(2 + rank)})
      .add_call("Distributed.all_reduce.0.forward", {make_tensor(2 + rank)}, {make_tensor(5)})
      .end_call({make_tensor(5)})
      .add_module("Module.norm.Norm.forward.0", {make_tensor(5)}, {reshape_value(make_tensor(12), {128})},
                  {make_tensor(6)})
      .add_call("Module.norm.Norm.backward.0", {make_tensor(7)}, {make_tensor(8)})
      .add_gradient("Module.norm.Norm", reshape_value(make_tensor(20 + rank), {128}))
      .add_call("Module.fc.Row.backward.0", {make_tensor(8)}, {make_tensor(30 + rank)})
      .add_gradient("Module.fc.Row", make_tensor(40 + rank));
}

TEST(Roles, DistinguishesPartialSumsFromShardsAndReplicas) {
  const SyntheticComparison comparison({{create_layer_rank(0), create_layer_rank(1)}, 2}, SyntheticRun{});
  const auto get_placement_name = [&](std::string_view node, std::string_view slot) {
    return get_name(comparison.measurements[comparison.find_link(node, slot)].statistics[0].placement);
  };
  EXPECT_EQ(get_placement_name("Module.fc.Row.forward.0", "input.0"), "sharded");
  EXPECT_EQ(get_placement_name("Torch.matmul.0.forward", "output.0"),
            "partial");  // because it is the input of the all-reduce
  EXPECT_EQ(get_placement_name("Module.fc.Row.forward.0", "output.0"), "replicated");
  EXPECT_EQ(get_placement_name("Module.norm.Norm.parameters_grad.0", "parameters_grad.weight"), "partial");
  EXPECT_EQ(get_placement_name("Module.fc.Row.parameters_grad.0", "parameters_grad.weight"), "sharded");
}

}  // namespace
}  // namespace rankdiff
