#include "rankdiff/trace/layout.hpp"

#include <gtest/gtest.h>

#include "support/runs.hpp"

namespace rankdiff {
namespace {

Layout make_layout(int ranks, int tp, int pp, int cp, int ep, int etp, std::string_view order = default_order) {
  Layout layout;
  std::tie(layout.rank_count, layout.tp, layout.pp, layout.cp, layout.ep, layout.etp, layout.order) =
      std::tuple(ranks, tp, pp, cp, ep, etp, order);
  layout.finalize();
  return layout;
}

struct RecordedLayout {
  const char* run;
  Layout layout;
  std::vector<std::string_view> axes;  // the axes whose process groups the dump records
};

const std::vector<RecordedLayout> recorded_layouts = {
    {"gpt_tp2_pp2_dp2", make_layout(8, 2, 2, 1, 1, 2), {"tp", "dp", "pp"}},
    {"gpt_tp2_pp2_dp2_reordered", make_layout(8, 2, 2, 1, 1, 2, "tp-cp-ep-pp-dp"), {"tp", "dp", "pp"}},
    {"llama_tp2_cp2_pp2", make_layout(8, 2, 2, 2, 1, 2), {"tp", "cp"}},
    {"moe_ep2", make_layout(2, 1, 1, 1, 2, 1), {"ep"}},
};

TEST(Layout, GroupsMatchRecordedMegatronGroups) {
  for (const auto& [run, layout, axes] : recorded_layouts) {
    for (int rank = 0; rank < layout.rank_count; ++rank) {
      std::set<std::vector<int>> group_ranks, expected;
      for (const Slice& slice : test::load_rank_graph(run, rank).slices) {
        for (const Value& value : slice.values[0]) {
          if (value.kind == ValueKind::group && value.get_shape().size() > 1)
            group_ranks.emplace(value.get_shape().begin(), value.get_shape().end());
        }
      }
      for (const std::string_view axis : axes) expected.insert(layout.get_group(rank, axis));
      EXPECT_EQ(group_ranks, expected) << run << " rank " << rank;
      EXPECT_EQ(layout.get_rank(layout.get_coordinates(rank)), rank);
    }
  }
}

TEST(Layout, IsInferredWithoutFlags) {
  for (const RecordedLayout& recorded_layout : recorded_layouts) {
    const Layout inferred = test::run_and_read_result(recorded_layout.run, "").summary.runs[0].layout.layout;
    EXPECT_EQ(inferred.format_description().substr(0, inferred.format_description().find(", order")),
              recorded_layout.layout.format_description().substr(
                  0, recorded_layout.layout.format_description().find(", order")));
    for (int rank = 0; rank < inferred.rank_count; ++rank)
      EXPECT_EQ(inferred.get_coordinates(rank), recorded_layout.layout.get_coordinates(rank)) << recorded_layout.run;
  }
  EXPECT_EQ(test::run_and_read_result("gpt8_pp2_vpp2", "").summary.runs[0].layout.layout.format_description(),
            "2 ranks: pp 2, vpp 2");
  EXPECT_EQ(test::run_and_read_result("moe4_tp2_ep2_etp1", "").summary.runs[0].layout.layout.etp, 1);
}

TEST(Layout, CountsReplicasPerExpertGroup) {
  EXPECT_EQ(make_layout(16, 2, 1, 1, 4, 2).count_replicas_per_expert_group(), 4);
  EXPECT_EQ(make_layout(16, 2, 1, 1, 4, 1).count_replicas_per_expert_group(), 2);
  EXPECT_EQ(make_layout(16, 2, 1, 2, 2, 2).count_replicas_per_expert_group(), 1);
}

}  // namespace
}  // namespace rankdiff
