#include "rankdiff/analysis/classify/work_item.hpp"

#include <gmock/gmock.h>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using test::make_tensor;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

// Two linear modules, whose outputs are scaled by the given factors.
test::RankBuilder make_linear_pair(double first_factor, double second_factor) {
  const Value hidden = test::scale_value(make_tensor(1), first_factor);
  return test::RankBuilder()
      .add_module("Module.fc1.Linear.forward.0", {make_tensor(0)}, {make_tensor(10)}, {hidden})
      .add_module("Module.fc2.Linear.forward.0", {hidden}, {make_tensor(11)},
                  {test::scale_value(make_tensor(2), second_factor)});
}

TEST(WorkItemClassification, EqualRunsHaveFullCoverageAndNoOrigin) {
  const test::SyntheticComparison comparison(make_linear_pair(1, 1), make_linear_pair(1, 1));
  const WorkItemReport& report = comparison.work_item.report;
  EXPECT_THAT(report.origins, IsEmpty());
  EXPECT_THAT(report.first_inexact_slot, IsEmpty());
  EXPECT_THAT(report.counters.coverage[golden_side].weights, testing::FieldsAre(2, 2));
  EXPECT_THAT(report.counters.coverage[golden_side].outputs, testing::FieldsAre(1, 1));
}

TEST(WorkItemClassification, ReportsFaultyModuleAsOnlyOrigin) {
  const test::SyntheticComparison comparison(make_linear_pair(1.5, 1.5), make_linear_pair(1, 1));
  const auto format_row = [](const Match&, const Measurements&, const Classification&, const RootCause& root_cause) {
    return fmt::format("row {}", root_cause.row);
  };
  const WorkItemReport report = classify_work_item(comparison.match, comparison.measurements, format_row).report;
  ASSERT_THAT(report.origins, SizeIs(1));
  const Origin& origin = report.origins[0];
  EXPECT_EQ(get_text(origin.node.module), "fc1");
  EXPECT_EQ(get_text(origin.slot), "output.0");
  EXPECT_THAT(origin.ranks, ElementsAre(0));
  EXPECT_EQ(origin.explanation, "row 0");
  EXPECT_FALSE(origin.aggregates_micro_batches);
  EXPECT_THAT(report.first_inexact_slot, HasSubstr("fc1"));
}

TEST(WorkItemClassification, ReportsMarginalDifferenceAsUnexplained) {
  const test::SyntheticComparison comparison(make_linear_pair(1.00001, 1), make_linear_pair(1, 1));
  const WorkItemReport& report = comparison.work_item.report;
  EXPECT_THAT(report.origins, IsEmpty());
  EXPECT_GT(report.counters.unexplained_slots, 0);
  EXPECT_THAT(report.first_unexplained_slot, HasSubstr("fc1"));
}

TEST(WorkItemClassification, ReportsWeightsOnlyIfReplicasExist) {
  const test::RankBuilder rank = make_linear_pair(1, 1);
  EXPECT_THAT(test::SyntheticComparison(rank, rank).work_item.report.weights, IsEmpty());
  const test::SyntheticComparison data_parallel(test::SyntheticRun{{rank, rank}}, test::SyntheticRun{{rank}});
  ASSERT_THAT(data_parallel.work_item.report.weights, SizeIs(2));
  const WeightReplica& weight = data_parallel.work_item.report.weights[0];
  EXPECT_EQ(get_text(weight.node.module), "fc1");
  EXPECT_TRUE(are_identical(weight.value, make_tensor(10)));
  EXPECT_THAT(get_list(weight.ranks), ElementsAre(0));
}

}  // namespace
}  // namespace rankdiff
