#include <gmock/gmock.h>

#include "rankdiff/import/native/trace.hpp"
#include "support/synthetic_run.hpp"
#include "support/whole_step.hpp"

namespace rankdiff {
namespace {
using enum CallKind;
using testing::ElementsAre;

// Builds a trace of the modules `` (the root), `a` and `b`.
class TraceBuilder {
 public:
  enum Module : uint8_t { root, a, b };
  struct SlotDescription {
    std::string_view name;
    Section section;
    int tensor_id;
  };

  TraceBuilder() {
    trace.header.version = 2;
    trace.modules = {{intern("Module.Net"), {}, intern("Net")},
                     {intern("Module.a.Linear"), intern("a"), intern("Linear"), root},
                     {intern("Module.b.Linear"), intern("b"), intern("Linear"), root}};
  }

  int32_t add_call(TraceCall call, const std::vector<SlotDescription>& slots = {}) {
    call.first_slot = trace.slots.size();
    call.slot_count = slots.size();
    for (const auto& [name, section, tensor_id] : slots) {
      trace.slots.push_back({{intern(name), section}, static_cast<uint32_t>(trace.values.size())});
      trace.values.push_back(test::make_tensor(tensor_id));
    }
    trace.calls.push_back(call);
    return static_cast<int32_t>(trace.calls.size() - 1);
  }

  int32_t add_forward_call(Module module, int32_t parent = no_index, int output_id = 1) {
    return add_call({.module = module, .parent = parent}, {{"output.0", Section::output, output_id}});
  }

  void add_backward_call(int32_t forward_call) {
    add_call({.kind = backward, .module = trace.calls[forward_call].module, .forward_call = forward_call},
             {{"input.0", Section::input, 2}});
  }

  void add_gradient(Module module, int32_t forward_call) {
    add_call({.kind = gradient, .module = module, .forward_call = forward_call},
             {{"parameters_grad.weight", Section::gradient, 3}});
  }

  RankGraph build_graph(int rank = 0) const { return build_trace_graph(trace, rank, rules); }

  Trace trace;
  const Rules rules = get_default_rules();
};
using enum TraceBuilder::Module;

// Each name is indented by the depth of its node.
std::vector<std::string> list_node_names(const auto& nodes) {
  std::vector<std::string> names;
  for (const Node& node : nodes) {
    names.push_back(format_name(node.name));
    for (int32_t ancestor = node.parent; ancestor != no_node; ancestor = nodes[ancestor].parent)
      names.back().insert(0, " ");
  }
  return names;
}

TEST(TraceGraph, EachOutermostCallBeginsAMicroBatchWithTheSameNames) {
  TraceBuilder builder;
  builder.add_call({.kind = shape_inference, .module = root});
  for (int micro_batch = 0; micro_batch < 2; ++micro_batch) {
    const int32_t call = builder.add_call({.module = root}, {{"settings.eps", Section::setting, 1}});
    builder.add_forward_call(a, call);
    builder.add_forward_call(a, call);
  }
  const RankGraph graph = builder.build_graph();
  ASSERT_EQ(graph.slices.size(), 2);
  for (const Slice& slice : graph.slices) {
    EXPECT_THAT(list_node_names(slice.nodes),
                ElementsAre("Module.Net.forward.0", " Module.a.Linear.forward.0", " Module.a.Linear.forward.1"));
    EXPECT_EQ(slice.nodes[0].slot_count, slice.pass.micro_batch == 0 ? 1 : 0);
  }
}

TEST(TraceGraph, EachBackwardPassMirrorsTheForwardTree) {
  TraceBuilder builder;
  const int32_t root_call = builder.add_forward_call(root), a_call = builder.add_forward_call(a, root_call);
  builder.trace.calls[a_call].flags = TraceCall::non_smooth_operator;
  for (int pass = 0; pass < 2; ++pass) {
    builder.add_call({.kind = loss});
    builder.add_backward_call(a_call);
    builder.add_gradient(a, root_call);
  }
  const Slice slice = builder.build_graph().slices.at(1);
  EXPECT_THAT(list_node_names(slice.nodes),
              ElementsAre("Loss.0.backward", "Module.Net.backward.0", " Module.a.Linear.backward.0",
                          "  Module.a.Linear.parameters_grad.0", "Loss.1.backward", "Module.Net.backward.0",
                          " Module.a.Linear.backward.0", "  Module.a.Linear.parameters_grad.1"));
  EXPECT_TRUE(slice.nodes[2].has_non_smooth_operator);
}

TEST(TraceGraph, OnlyRecomputationsThatDifferGetNodesInTheOrderOfTheirReturns) {
  TraceBuilder builder;
  const int32_t root_call = builder.add_forward_call(root), a_call = builder.add_forward_call(a, root_call),
                b_call = builder.add_forward_call(b, root_call);
  builder.add_backward_call(root_call);
  const auto add_recomputation = [&](int32_t original, int32_t parent, int output_id) {
    return builder.add_call({.kind = recomputation,
                             .module = builder.trace.calls[original].module,
                             .parent = parent,
                             .forward_call = original},
                            {{"output.0", Section::output, output_id}});
  };
  const int32_t outer = add_recomputation(root_call, no_index, 7);
  add_recomputation(a_call, outer, 1);
  add_recomputation(b_call, outer, 8);
  const Slice slice = builder.build_graph().slices.at(1);
  EXPECT_THAT(list_node_names(slice.nodes),
              ElementsAre("Module.b.Linear.forward.1", "Module.Net.forward.1", "Module.Net.backward.0"));
  EXPECT_TRUE(slice.nodes[0].is_recomputed);
  EXPECT_EQ(slice.nodes[0].repeated_call_counter, 0);
  EXPECT_EQ(slice.slots[0], (Slot{intern("original.0"), Section::input}));
  EXPECT_TRUE(are_identical(slice.values[0][0], test::make_tensor(1)));
  EXPECT_TRUE(are_identical(slice.values[0][1], test::make_tensor(8)));
}

TEST(TraceGraph, AnUpdateIsNoBackwardPassAndAnIncompleteStepIsUnfinished) {
  TraceBuilder builder;
  builder.add_forward_call(root);
  builder.add_call({.kind = update, .module = a}, {{"updated_buffers.mean", Section::updated_buffer, 1}});
  builder.trace.header.is_incomplete = true;
  const RankGraph graph = builder.build_graph();
  EXPECT_TRUE(graph.slices.at(0).is_unfinished);
  EXPECT_THAT(list_node_names(graph.slices.at(1).nodes), ElementsAre("Module.a.Linear.update.0"));
  const RankProfile profile = build_rank_profile(graph, builder.rules);
  EXPECT_FALSE(profile.has_backward);
  EXPECT_EQ(profile.pass_count, 1);
}

RankGraph build_graph_with_weight(bool calls_module, int rank = 0) {
  TraceBuilder builder;
  const std::vector<TraceBuilder::SlotDescription> weight = {{"parameters.weight", Section::parameter, 5}};
  const int32_t root_call = builder.add_forward_call(root);
  builder.add_forward_call(a, root_call);
  const int32_t b_call = builder.add_call(
      {.kind = calls_module ? forward : state, .module = b, .parent = calls_module ? root_call : no_index}, weight);
  if (calls_module) builder.add_backward_call(b_call);
  builder.add_gradient(b, root_call);
  return builder.build_graph(rank);
}

TEST(TraceGraph, AnUncalledModulePairsWithACalledOne) {
  const RankGraph target = build_graph_with_weight(false);
  EXPECT_THAT(list_node_names(target.slices.at(0).nodes),
              ElementsAre("Module.Net.forward.0", " Module.b.Linear.forward.0", " Module.a.Linear.forward.0"));
  const Rules rules = get_default_rules();
  const test::WholeStepMatch step({target}, {build_graph_with_weight(true)}, rules);
  const auto gradient_link = std::ranges::find(step.match.links, Section::gradient, &Link::section);
  ASSERT_NE(gradient_link, step.match.links.end());
  EXPECT_TRUE(gradient_link->is_paired());
  EXPECT_TRUE(step.match.links.at(gradient_link->weight).is_paired());
}

TEST(TraceGraph, AModuleThatAnotherStageCallsIsNotUncalled) {
  const Rules rules = get_default_rules();
  const test::WholeStepMatch step({build_graph_with_weight(false, 0), build_graph_with_weight(true, 1)},
                                  {build_graph_with_weight(true)}, rules);
  for (const Node& node : step.input.runs[target_side].graph.nodes) EXPECT_FALSE(node.is_uncalled && !node.in_backward);
}

TEST(TraceGraph, CallsOfDifferentSegmentsNeitherUniteNorPair) {
  TraceBuilder target, golden;
  target.add_call({.module = root});
  target.add_call({.segment = 1, .module = root});
  golden.add_call({.module = root});
  golden.add_call({.module = root});
  const test::WholeStepMatch step({target.build_graph()}, {golden.build_graph()}, target.rules);
  EXPECT_THAT(step.match.nodes.counterparts[target_side], ElementsAre(0, no_node));
}

}  // namespace
}  // namespace rankdiff
