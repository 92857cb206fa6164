#include "rankdiff/analysis/classify/diagnosis.hpp"

#include <gmock/gmock.h>

#include "rankdiff/analysis/classify/parallel_size.hpp"
#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using namespace test;

constexpr std::string_view first_linear = "Module.fc.Linear.forward.0", second_linear = "Module.head.Linear.forward.0";

const RootCause& get_first_root_cause(const SyntheticComparison& comparison) {
  return comparison.work_item.classification.root_causes.at(0);
}
std::string_view get_diagnosis_name(const SyntheticComparison& comparison) {
  return get_name(get_first_root_cause(comparison).diagnosis);
}

RankBuilder make_linear(const Value& output, const Value& weight = make_tensor(50)) {
  return RankBuilder().add_module(first_linear, {make_tensor(0)}, {weight}, {output});
}

// Changes only the Max, so that the difference is not a constant factor.
Value scale_max(Value value, double factor) {
  value.stats.max *= factor;
  return value;
}

TEST(Diagnosis, DropoutInFusedAttentionNeedsANonZeroRate) {
  const auto make_model = [](double rate, int output) {
    return RankBuilder()
        .begin_call("Module.attention.Attention.forward.0", {make_tensor(0)}, {make_tensor(50)})
        .begin_call("Functional.attend.0.forward", {make_tensor(0)})
        .add_keyword_argument("dropout_p", make_real(rate))
        .end_call({make_tensor(output)})
        .end_call({make_tensor(output)});
  };
  EXPECT_EQ(get_diagnosis_name(SyntheticComparison(make_model(0.1, 1), make_model(0.1, 2))), "dropout");
  EXPECT_EQ(get_diagnosis_name(SyntheticComparison(make_model(0, 1), make_model(0, 2))), "none");
}

TEST(Diagnosis, BatchStatisticsNeedDifferentMicroBatchCounts) {
  const auto make_model = [](const Value& output) {
    return RankBuilder().add_module("Module.norm.BatchNorm1d.forward.0", {make_tensor(0)},
                                    {reshape_value(make_tensor(50), {128})}, {output});
  };
  SyntheticComparison comparison(make_model(scale_max(make_tensor(1), 2)), make_model(make_tensor(1)));
  EXPECT_EQ(get_diagnosis_name(comparison), "none");
  comparison.input.runs[target_side].micro_batch_keys.push_back({1, 0});
  EXPECT_EQ(diagnose_root_cause(comparison.match, comparison.measurements, comparison.work_item.classification.slots,
                                get_first_root_cause(comparison))
                .code,
            Diagnosis::batch_statistics);
}

TEST(Diagnosis, MatmulPrecisionFollowsFromTheSizeOfTheError) {
  const auto diagnose_error = [](double max_factor) {
    return get_diagnosis_name(
        SyntheticComparison(make_linear(scale_max(make_tensor(1), max_factor)), make_linear(make_tensor(1))));
  };
  EXPECT_EQ(diagnose_error(1.0005), "matmul_tf32");
  EXPECT_EQ(diagnose_error(1.05), "matmul_fp8");
  EXPECT_EQ(diagnose_error(10), "none");
}

TEST(Diagnosis, ScaleFactorEqualsAParallelSize) {
  const auto make_trial = [](double factor) {
    const RankBuilder rank = make_linear(scale_value(make_tensor(1), factor));
    return SyntheticComparison({{rank, rank}, 2}, {{make_linear(make_tensor(1))}});
  };
  const SyntheticComparison halved = make_trial(0.5);
  ASSERT_EQ(get_diagnosis_name(halved), "parallel_size_factor");
  const ParallelSizeFactor& factor = get_first_root_cause(halved).details.parallel_size;
  EXPECT_EQ(factor.side, target_side);
  EXPECT_EQ(factor.axis, "tp");
  EXPECT_EQ(factor.size, 2);
  EXPECT_TRUE(factor.is_reciprocal);
  EXPECT_THAT(halved.work_item.report.origins.at(0).explanation,
              testing::AllOf(testing::HasSubstr("output.0"), testing::HasSubstr("0.5"), testing::HasSubstr("tp")));
  EXPECT_EQ(get_diagnosis_name(make_trial(3)), "none");
}

TEST(Diagnosis, WeightWasCastToBfloat16) {
  Value original = make_tensor(0), rounded = original;
  original.stats.max = 1.001, original.stats.min = -2.001;
  rounded.stats.max = 1, rounded.stats.min = -2;
  const SyntheticComparison comparison(make_linear(make_tensor(1), rounded), make_linear(make_tensor(1), original));
  ASSERT_EQ(get_diagnosis_name(comparison), "weight_cast");
  EXPECT_EQ(get_first_root_cause(comparison).details.weights.cast_side, target_side);
  EXPECT_EQ(get_first_root_cause(comparison).details.weights.cast_dtype, DType::bfloat16);
}

TEST(Diagnosis, WeightEqualsAnotherGoldenWeight) {
  const auto make_model = [](int first_weight) {
    return make_linear(make_tensor(1), make_tensor(first_weight))
        .add_module(second_linear, {make_tensor(1)}, {make_tensor(52)}, {make_tensor(2)});
  };
  const SyntheticComparison comparison(make_model(52), make_model(50));
  ASSERT_EQ(get_diagnosis_name(comparison), "wrong_weight");
  const WeightComparison& weights = get_first_root_cause(comparison).details.weights;
  EXPECT_EQ(weights.similar_link, comparison.find_link(second_linear, "parameters.weight"));
  EXPECT_EQ(weights.compared_count, 2);
  EXPECT_EQ(weights.differing_count, 1);
  EXPECT_EQ(weights.identical_count, 1);
}

TEST(Diagnosis, ErrorStartIsTheFirstMismatchingTokenAfterPositionOne) {
  SyntheticComparison comparison(make_linear(make_tensor(1)), make_linear(make_tensor(1)));
  const auto find_error_start = [&](int first_position) {
    TensorOutcome outcome = {.is_compared = true, .row = {.relative_l2 = 0.2}};
    for (int position = 0; position < 8; ++position)
      outcome.tokens.push_back({position, position < first_position ? 0.0F : 0.2F});
    comparison.reclassify_with_elements({{comparison.find_link(first_linear, "output.0"), outcome}});
    return get_first_root_cause(comparison).details.error_start;
  };
  EXPECT_EQ(find_error_start(5).value_or(ErrorStart{}).position, 5);
  EXPECT_FALSE(find_error_start(1).has_value());
}

TEST(ParallelSize, MatchesASizeOrItsReciprocalWithinTolerance) {
  constexpr std::array sizes = {2.0, 4.0};
  const auto match_factor = [&](double factor) {
    return match_parallel_size(factor, sizes, measured_factor_tolerance).transform([](ParallelSizeMatch match) {
      return std::pair(static_cast<int>(match.index), match.is_reciprocal);
    });
  };
  EXPECT_EQ(match_factor(4.01), std::pair(1, false));
  EXPECT_EQ(match_factor(0.5), std::pair(0, true));
  for (const double factor : {3.0, 0.0, -2.0, double{NAN}}) EXPECT_FALSE(match_factor(factor).has_value()) << factor;
  EXPECT_FALSE(match_parallel_size(4.01, sizes, argument_factor_tolerance).has_value());
}

}  // namespace
}  // namespace rankdiff
