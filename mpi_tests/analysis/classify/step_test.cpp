#include "rankdiff/analysis/classify/step.hpp"

#include <gmock/gmock.h>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;
using testing::SizeIs;

constexpr int rank_count = 3, rows_per_work_item = 100, call_count = 50;

// Step 1 of one healthy run with dp 3. Each test plants a fault in its reports or profiles.
class StepClassification : public testing::Test {
 protected:
  StepClassification() {
    layout.rank_count = rank_count;
    layout.finalize();
    profiles.fill(
        {.is_empty = false, .has_modules = true, .micro_batch_count = 1, .pass_count = 2, .call_count = call_count});
    StepRun& run = context.runs.emplace_back(StepRun{.layout = &layout, .micro_batch_count = 1});
    for (int rank = 0; rank < rank_count; ++rank) run.ranks.push_back({rank, true, &profiles[rank]});
  }

  void add_report(WorkItemReport report) {
    data.add_report(std::move(report), rows_per_work_item * std::ssize(data.first_rows));
  }
  void add_weight(int rank, const Value& value) {
    add_report({.weights = {{.value = value,
                             .node = {.row = 5, .module = intern("fc")},
                             .slot = intern("parameters.weight"),
                             .ranks = intern_rank_list({rank})}}});
  }
  void add_all_reduce(int rank) {
    add_report({.pending_messages = {{.message = {.rank = rank, .time = 10, .operation = Operation::all_reduce}}}});
  }
  void add_drift(double median_error) {
    context.has_previous_step = context.has_compared_gradients = true;
    add_report({.first_drifted_weight = {{.kind = Reason::parameter}}, .median_weight_error = median_error});
  }
  StepResult compute_result() const { return classify_step(data, context, history); }

  Layout layout;
  std::array<RankProfile, rank_count> profiles;
  StepData data{std::array{rank_count}};
  StepContext context{.step = 1, .thresholds = get_default_rules().thresholds};
  StepHistory history;
};

TEST_F(StepClassification, HealthyStepHasNoFindings) {
  for (int rank = 0; rank < rank_count; ++rank) {
    add_weight(rank, test::make_tensor(1));
    add_all_reduce(rank);
  }
  EXPECT_THAT(data.weight_variants, ElementsAre(SizeIs(1)));
  const StepResult result = compute_result();
  EXPECT_THAT(result.origins, IsEmpty());
  EXPECT_THAT(result.amendments, IsEmpty());
  EXPECT_THAT(result.stopped_ranks, IsEmpty());
  EXPECT_THAT(result.gaps, IsEmpty());
}

TEST_F(StepClassification, BlamesReplicaWithDifferentWeight) {
  for (int rank = 0; rank < rank_count; ++rank) add_weight(rank, test::make_tensor(rank == 1 ? 2 : 1));
  const StepResult result = compute_result();
  ASSERT_THAT(result.origins, SizeIs(1));
  const Origin& origin = result.origins[0].origin;
  EXPECT_EQ(origin.kind, Reason::replica_mismatch);
  EXPECT_THAT(origin.ranks, ElementsAre(1));
  EXPECT_EQ(origin.violation.code, ViolationCode::replica_weights);
  EXPECT_EQ(origin.violation.tensors[0].norm, test::make_tensor(2).stats.norm);
  ASSERT_THAT(result.amendments, SizeIs(1));
  EXPECT_THAT(result.amendments[0].after,
              FieldsAre(rows_per_work_item + 5, Status::error, Cause::origin, Reason::replica_mismatch, intern("1")));
}

TEST_F(StepClassification, DetectsGradientScaleChangeBetweenMicroBatches) {
  for (const double scale : {2, 2, 1}) add_report({.scale_origin = {{.kind = Reason::scale}}, .gradient_scale = scale});
  const StepResult result = compute_result();
  EXPECT_EQ(result.gradient_scale, 2);
  ASSERT_THAT(result.origins, SizeIs(1));
  const Origin& origin = result.origins[0].origin;
  EXPECT_EQ(origin.node.row, 2 * rows_per_work_item);
  EXPECT_EQ(origin.violation.code, ViolationCode::gradient_scale_change);
  EXPECT_EQ(std::pair(origin.violation.expected, origin.violation.actual), std::pair(2.0, 1.0));
}

TEST_F(StepClassification, DistinguishesSkippedCollectiveFromStoppedRank) {
  add_all_reduce(0);
  add_all_reduce(1);
  const StepResult skipped = compute_result();
  ASSERT_THAT(skipped.origins, SizeIs(1));
  EXPECT_EQ(skipped.origins[0].origin.violation.code, ViolationCode::collective_skipped);
  EXPECT_THAT(skipped.origins[0].origin.ranks, ElementsAre(2));

  profiles[2].call_count = 9;
  profiles[2].last_call = "Torch.add.3.forward";
  const StepResult stopped = compute_result();
  EXPECT_THAT(stopped.origins, IsEmpty());
  EXPECT_THAT(stopped.stopped_ranks, ElementsAre(FieldsAre(target_side, 1, 2, "Torch.add.3.forward")));
}

TEST_F(StepClassification, ReportsRankWithFewerPassesAndTruncatedDump) {
  profiles[1].pass_count = 1;
  profiles[2].last_call_with_values = "Torch.mul.0.forward";
  const StepResult result = compute_result();
  EXPECT_THAT(result.stopped_ranks, ElementsAre(FieldsAre(target_side, 1, 1, "")));
  ASSERT_THAT(result.gaps, SizeIs(1));
  EXPECT_EQ(result.gaps[0].code, LimitationCode::truncated_dump);
  EXPECT_THAT(result.gaps[0].numbers, ElementsAre(2));
}

TEST_F(StepClassification, DriftAfterBitwiseEqualStepIsUpdateError) {
  add_drift(2);
  const StepResult result = compute_result();
  ASSERT_THAT(result.origins, SizeIs(1));
  EXPECT_EQ(result.origins[0].origin.kind, Reason::update);
  EXPECT_EQ(result.origins[0].step, 0);
  EXPECT_EQ(result.origins[0].update_evidence, UpdateEvidence::next_step_weights);
}

TEST_F(StepClassification, ToleratesGradualDriftButNotJump) {
  add_drift(8);
  history = {.median_weight_errors = {4, 2}, .first_inexact_slot = "output.0"};
  const StepResult gradual = compute_result();
  EXPECT_THAT(gradual.origins, IsEmpty());
  EXPECT_THAT(gradual.history.median_weight_errors, ElementsAre(8, 4));

  history.median_weight_errors = {0.5, 0.5};
  const StepResult jump = compute_result();
  ASSERT_THAT(jump.origins, SizeIs(1));
  EXPECT_EQ(jump.origins[0].origin.violation.code, ViolationCode::weight_drift_jump);
  EXPECT_EQ(jump.origins[0].origin.violation.actual, 16);
}

TEST_F(StepClassification, AttributesOptimizerCallToItsWeight) {
  constexpr uint64_t weight_fingerprint = 42;
  add_report({.weight_names = {{weight_fingerprint, intern("fc"), intern("parameters.bias")}}});
  add_report({.origins = {{.kind = Reason::argument, .weight_fingerprint = weight_fingerprint}}});
  const StepResult result = compute_result();
  ASSERT_THAT(result.origins, SizeIs(1));
  EXPECT_EQ(result.origins[0].update_evidence, UpdateEvidence::optimizer_call);
  EXPECT_EQ(get_text(result.origins[0].origin.node.module), "fc");
  EXPECT_EQ(result.origins[0].step, 1);
}

TEST_F(StepClassification, OrdersOriginsByProgramOrderAcrossMicroBatches) {
  // With pipelining, a rank runs the forward pass of micro-batch 1 before the backward pass of micro-batch 0.
  add_report({.origins = {{.node = {.micro_step = 0}, .ranks = {0}, .time = 30}}});
  add_report({.origins = {{.node = {.micro_step = 1}, .ranks = {0}, .time = 20}}});
  const StepResult result = compute_result();
  ASSERT_THAT(result.origins, SizeIs(2));
  EXPECT_EQ(result.origins[0].origin.node.micro_step, 1);
}

TEST_F(StepClassification, OnlyArgumentErrorsAreOriginsAfterFaultyStep) {
  history.origin_count = 1;
  add_report(
      {.origins = {{.node = {.row = 1}, .kind = Reason::value}, {.node = {.row = 2}, .kind = Reason::argument}}});
  const StepResult result = compute_result();
  ASSERT_THAT(result.origins, SizeIs(1));
  EXPECT_EQ(result.origins[0].origin.kind, Reason::argument);
  ASSERT_THAT(result.amendments, SizeIs(1));
  EXPECT_EQ(result.amendments[0].after.cause, Cause::inherited);
  EXPECT_EQ(result.history.origin_count, 2);
}

}  // namespace
}  // namespace rankdiff
