#include <gmock/gmock.h>

#include <random>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using namespace test;

std::string get_layer_name(int number) { return fmt::format("Module.layers.{}.Linear.forward.0", number); }

// A chain of modules in which the output of module i is scaled by `factors[i]`.
RankBuilder make_chain(const std::vector<double>& factors, DType dtype = DType::float32) {
  RankBuilder rank;
  Value value = make_tensor(0, dtype);
  for (int i = 0; i < std::ssize(factors); ++i) {
    const Value output = scale_value(make_tensor(i + 1, dtype), factors[i]);
    rank.add_module(get_layer_name(i), {std::exchange(value, output)}, {make_tensor(100 + i, dtype)}, {output});
  }
  return rank;
}

TEST(Classification, FirstMismatchIsRootCauseAndLaterErrorsAreInherited) {
  std::mt19937 random(5);
  for (int round = 0; round < 20; ++round) {
    const int faulty_index = static_cast<int>(random() % 8);
    std::vector<double> factors(8, 1);
    std::fill(factors.begin() + faulty_index, factors.end(), 1.01);
    const SyntheticComparison comparison(make_chain(factors), make_chain(std::vector<double>(8, 1)));
    ASSERT_EQ(comparison.get_root_cause_name(), get_layer_name(faulty_index));
    for (int i = 0; i < 8; ++i)
      EXPECT_EQ(comparison.work_item.classification.rows[i].cause, i < faulty_index    ? Cause::none
                                                                   : i == faulty_index ? Cause::origin
                                                                                       : Cause::inherited);
  }
}

TEST(Classification, ErrorOnsetIsRootCauseAndExplanationNamesConfirmingMismatch) {
  const std::vector<double> correct_factors(7, 1);
  const SyntheticComparison comparison(make_chain({1, 1.001, 1, 1.011, 1.012, 1.013, 1.2}, DType::bfloat16),
                                       make_chain(correct_factors, DType::bfloat16));
  ASSERT_EQ(comparison.format_verdict(get_layer_name(3), "output.0"), "pass within_tolerance");
  EXPECT_EQ(comparison.get_root_cause_name(), get_layer_name(3));
  EXPECT_TRUE(comparison.work_item.classification.root_causes[0].is_onset);
  EXPECT_THAT(comparison.work_item.report.origins[0].explanation, testing::HasSubstr(get_layer_name(6)));
  // Neither constant round-off nor a single outlier is an onset.
  EXPECT_EQ(SyntheticComparison(make_chain({1.002, 1.003, 1.002, 1.003, 1.002, 1.008, 1.2}, DType::bfloat16),
                                make_chain(correct_factors, DType::bfloat16))
                .get_root_cause_name(),
            get_layer_name(6));
}

TEST(Classification, MarginalErrorIsWarningUnlessConsumerConfirmsIt) {
  const SyntheticComparison marginal_trial(make_chain({1, 1.00001, 1}), make_chain({1, 1, 1}));
  EXPECT_EQ(marginal_trial.format_verdict(get_layer_name(1), "output.0"), "warning value");
  EXPECT_GT(marginal_trial.work_item.report.counters.unexplained_slots, 0);
  EXPECT_EQ(SyntheticComparison(make_chain({1, 1.00001, 1.1}), make_chain({1, 1, 1})).get_root_cause_name(),
            get_layer_name(1));
}

TEST(Classification, UnmatchedCallCanBeRootCause) {
  const auto make_model = [](bool is_faulty) {
    RankBuilder rank = RankBuilder().begin_call("Module.block.Block.forward.0", {make_tensor(0)});
    if (is_faulty) rank.add_call("Torch.clamp.0.forward", {make_tensor(0)}, {make_tensor(7)});
    return rank
        .add_module("Module.block.fc.Linear.forward.0", {make_tensor(is_faulty ? 7 : 0)}, {make_tensor(9)},
                    {make_tensor(is_faulty ? 8 : 1)})
        .end_call({make_tensor(is_faulty ? 8 : 1)});
  };
  EXPECT_EQ(SyntheticComparison(make_model(true), make_model(false)).get_root_cause_name(), "Torch.clamp.0.forward");
  // If no recorded call produced the value, the enclosing module is the root cause.
  EXPECT_EQ(SyntheticComparison(make_model(false), make_model(true)).get_root_cause_name(),
            "Module.block.Block.forward.0");
}

TEST(Classification, MeanNearZeroDoesNotIndicateMissingReduction) {
  for (const auto& [mean, kind] : {std::pair(0.2, Reason::missing_reduction), {0.0, Reason::replica_mismatch}}) {
    const auto make_model = [](int output, double output_mean) {
      Value value = make_tensor(output);
      value.stats.mean = output_mean;
      return RankBuilder()
          .add_module(get_layer_name(0), {make_tensor(0)}, {make_tensor(9)}, {value})
          .add_module(get_layer_name(1), {value}, {make_tensor(10)}, {make_tensor(output + 4)});
    };
    const SyntheticComparison comparison({{make_model(1, mean / 4), make_model(2, mean * 3 / 4)}, 2},
                                         {{make_model(3, mean)}});
    ASSERT_EQ(comparison.get_root_cause_name(), get_layer_name(0));
    EXPECT_EQ(get_name(comparison.work_item.classification.root_causes[0].kind), get_name(kind));
  }
}

TEST(Classification, PrecedenceIsIndependentOfStoredEnumValues) {
  EXPECT_TRUE(has_higher_reason_priority(Reason::update, Reason::parameter));
  EXPECT_TRUE(has_higher_reason_priority(Reason::structure, Reason::update));
  EXPECT_TRUE(has_higher_status_priority(Status::pass, Status::unjudged));
  EXPECT_TRUE(has_higher_status_priority(Status::warning, Status::pass));
}

}  // namespace
}  // namespace rankdiff
