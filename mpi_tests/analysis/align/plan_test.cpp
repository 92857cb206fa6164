#include "rankdiff/analysis/align/plan.hpp"

#include <gtest/gtest.h>

namespace rankdiff {
namespace {

Layout create_dp_layout(int dp, int ep = 1) {
  Layout layout;
  layout.rank_count = dp;
  layout.ep = ep;
  layout.finalize();
  return layout;
}

// Formats each work item as "replica.micro_batch ... = ...", omitting those after the last micro-batch.
std::vector<std::string> format_work_items(const std::vector<MicroBatchInfo>& runs) {
  std::vector<std::string> texts;
  for (const WorkItemKeys& work_item : plan_step(runs).work_items) {
    std::string text;
    for (const std::vector<MicroBatchKey>& keys : work_item) {
      for (const MicroBatchKey& key : keys)
        text += std::to_string(key.replica) + "." + std::to_string(key.micro_batch) + " ";
      text += &keys == work_item.data() ? "= " : "";
    }
    if (!text.contains('-')) texts.push_back(text);
  }
  return texts;
}

const Layout dp1_layout = create_dp_layout(1), dp2_layout = create_dp_layout(2),
             dp2_ep2_layout = create_dp_layout(2, 2);

TEST(Plan, InfersMicroBatchAssignmentFromInputs) {
  const MicroBatchInfo single_device = {&dp1_layout, 4, 48, {0.1, 0.2, 0.3, 0.4}};
  EXPECT_EQ(format_work_items({{&dp2_layout, 2, 48, {0.1, 0.3}}, single_device}),
            (std::vector<std::string>{"0.0 = 0.0 ", "0.1 = 0.2 ", "1.0 = 0.1 ", "1.1 = 0.3 "}));
  EXPECT_EQ(format_work_items({{&dp2_layout, 2, 48, {0.1, 0.2}}, single_device}),
            (std::vector<std::string>{"0.0 = 0.0 ", "0.1 = 0.1 ", "1.0 = 0.2 ", "1.1 = 0.3 "}));
}

TEST(Plan, InfersAssignmentFromLaterReplicaIfFirstIsMissing) {
  const MicroBatchInfo single_device = {&dp1_layout, 4, 48, {0.1, 0.2, 0.3, 0.4}};
  MicroBatchInfo second_replica = {&dp2_layout, 2, 48, {0.3, 0.4}};
  second_replica.replica = 1;
  EXPECT_EQ(format_work_items({second_replica, single_device})[2], "1.0 = 0.2 ");
  second_replica.means = {0.2, 0.4};
  EXPECT_EQ(format_work_items({second_replica, single_device})[2], "1.0 = 0.1 ");
}

TEST(Plan, PoolsReplicasThatShareExperts) {
  EXPECT_EQ(format_work_items({{&dp2_ep2_layout, 2, 48}, {&dp1_layout, 4, 48}}),
            (std::vector<std::string>{"0.0 1.0 = 0.0 0.1 ", "0.1 1.1 = 0.2 0.3 "}));
}

TEST(Plan, PoolsSmallMicroBatchesAgainstLargeOne) {
  EXPECT_EQ(format_work_items({{&dp2_layout, 1, 48}, {&dp1_layout, 1, 96}}),
            std::vector<std::string>{"0.0 1.0 = 0.0 "});
}

TEST(Plan, ReportsRunWithFewerMicroBatches) {
  EXPECT_EQ(plan_step({{&dp1_layout, 1, 48}, {&dp1_layout, 2, 48}}).short_runs, std::vector{0});
}

}  // namespace
}  // namespace rankdiff
