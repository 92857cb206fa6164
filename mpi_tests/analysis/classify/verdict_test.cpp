#include "rankdiff/analysis/classify/verdict.hpp"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <ranges>

#include "rankdiff/core/error.hpp"
#include "rankdiff/report/limitation_text.hpp"
#include "rankdiff/report/summary_builder.hpp"

namespace rankdiff {
namespace {
using testing::ElementsAre;
using testing::IsEmpty;

// Starts from a fully covered comparison without errors.
class VerdictClassification : public testing::Test {
 protected:
  VerdictClassification() {
    summary.runs.resize(2);
    summary.counters.coverage.fill({.outputs = {1, 1}, .weights = {100, 100}, .gradients = {100, 100}});
    summary.counters.nodes_paired = summary.counters.slots_judged = 500;
  }

  VerdictResult compute_result() const { return compute_verdict(summary, evidence, get_default_rules().thresholds); }
  std::vector<LimitationCode> compute_codes() const {
    return compute_result().limitations | std::views::transform(&Limitation::code) | std::ranges::to<std::vector>();
  }

  Summary summary;
  VerdictEvidence evidence;
};

TEST_F(VerdictClassification, SameRequiresNinetyPercentOfWeights) {
  summary.counters.coverage[golden_side].weights.compared_count = 90;
  EXPECT_EQ(compute_result().verdict, Verdict::same);
  EXPECT_THAT(compute_codes(), IsEmpty());
  summary.counters.coverage[golden_side].weights.compared_count = 89;
  const VerdictResult result = compute_result();
  EXPECT_EQ(result.verdict, Verdict::inconclusive);
  ASSERT_THAT(compute_codes(), ElementsAre(LimitationCode::weight_coverage));
  const Limitation& limitation = result.limitations[0];
  EXPECT_EQ(std::tuple(limitation.side, limitation.count, limitation.total), std::tuple(golden_side, 89, 100));
}

TEST_F(VerdictClassification, ChecksTargetCoverageOnlyIfGoldenCoverageSuffices) {
  summary.counters.coverage[target_side].gradients.compared_count = 89;
  EXPECT_THAT(compute_codes(), ElementsAre(LimitationCode::gradient_coverage));
  summary.counters.coverage[golden_side].outputs.compared_count = 0;
  EXPECT_THAT(compute_codes(), ElementsAre(LimitationCode::output_coverage));
}

TEST_F(VerdictClassification, AttributesLowCoverageToDifferentLevels) {
  summary.counters.coverage[golden_side].weights.compared_count = 0;
  summary.runs[target_side].level = "L1";
  summary.runs[golden_side].level = "mix";
  EXPECT_EQ(compute_result().limitations.at(0).coverage_cause, CoverageCause::different_levels);
}

TEST_F(VerdictClassification, OptimizerInOneRunIsInconclusive) {
  summary.counters.coverage[golden_side].optimizer_calls = {0, 5};
  EXPECT_EQ(compute_result().verdict, Verdict::inconclusive);
  EXPECT_THAT(compute_codes(), ElementsAre(LimitationCode::optimizer_in_one_run));
}

TEST_F(VerdictClassification, ExclusionAllowsSameAndGapDoesNot) {
  record_exclusion(summary, "step 2");
  summary.counters.unmatched_end_tokens = 3;
  EXPECT_EQ(compute_result().verdict, Verdict::same);
  EXPECT_THAT(compute_codes(), ElementsAre(LimitationCode::end_tokens_in_one_run));
  record_gap(summary, LimitationCode::steps_in_one_run, "step 1", "record step 1");
  EXPECT_EQ(compute_result().verdict, Verdict::inconclusive);
}

TEST_F(VerdictClassification, AcceptedSlotsRequireRuleThatMatched) {
  summary.counters.suppressed_slots[std::to_underlying(Reason::accepted)] = 7;
  EXPECT_EQ(compute_result().verdict, Verdict::inconclusive);
  EXPECT_THAT(compute_codes(), ElementsAre(LimitationCode::unused_accept_rules));
  evidence.has_used_accept_rule = true;
  EXPECT_EQ(compute_result().verdict, Verdict::same);
  EXPECT_THAT(compute_codes(), ElementsAre(LimitationCode::accepted_differences));
}

TEST_F(VerdictClassification, ErrorsOverrideStoppedRanksWhichOverrideInconclusiveReasons) {
  summary.counters.unexplained_slots = 1;
  EXPECT_EQ(compute_result().verdict, Verdict::inconclusive);
  summary.stopped_ranks.emplace_back();
  EXPECT_EQ(compute_result().verdict, Verdict::incomplete);
  summary.counters.nodes[std::to_underlying(Status::error)] = 1;
  EXPECT_EQ(compute_result().verdict, Verdict::diverged);
}

TEST_F(VerdictClassification, EmptyComparisonIsAnError) {
  summary.counters.slots_judged = 0;
  EXPECT_EQ(compute_result().empty_comparison, EmptyComparison::no_comparable_values);
  summary.counters.nodes_paired = 0;
  EXPECT_EQ(compute_result().empty_comparison, EmptyComparison::no_common_calls);
  EXPECT_THROW(record_verdict(summary, compute_result()), Error);
}

TEST_F(VerdictClassification, AccumulatesReroutedTokensAndOverflowSteps) {
  WorkItemReport report{.reroutings = {{intern("layers.0"), 2, 64, true}}};
  accumulate_report(report, 0, summary, evidence);
  report.reroutings[0].is_exact = false;
  report.counters.suppressed_slots[std::to_underlying(Reason::shared_overflow)] = 1;
  accumulate_report(report, 1, summary, evidence);
  EXPECT_THAT(summary.reroutings, ElementsAre(testing::FieldsAre(intern("layers.0"), 4, 128, false)));
  EXPECT_THAT(evidence.overflow_steps, ElementsAre(1));
}

TEST_F(VerdictClassification, StoresCodesAndReadsSummariesWithoutThem) {
  summary.counters.unexplained_slots = 1;
  record_verdict(summary, compute_result());
  summary.origins.push_back({.diagnosis = Diagnosis::dropout});
  auto json = nlohmann::json::parse(to_json(summary));
  EXPECT_EQ(json["doubts"][0]["code"], "unexplained_differences");
  EXPECT_EQ(json["first_divergence"]["diagnosis"], "dropout");
  EXPECT_EQ(parse_summary_json(json.dump()).inconclusive_reasons, summary.inconclusive_reasons);
  json["doubts"][0].erase("code");
  json["origins"][0].erase("diagnosis");
  const Summary old_summary = parse_summary_json(json.dump());
  EXPECT_EQ(old_summary.inconclusive_reasons.at(0).code, LimitationCode::unspecified);
  EXPECT_EQ(old_summary.origins.at(0).diagnosis, Diagnosis::none);
}

}  // namespace
}  // namespace rankdiff
