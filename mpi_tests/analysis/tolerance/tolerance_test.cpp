#include "rankdiff/analysis/tolerance/tolerance.hpp"

#include <gtest/gtest.h>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using namespace test;
using TensorUse = RoundOffModel::TensorUse;

const RoundOff constants = get_default_rules().round_off;
const double fp32 = get_epsilon(DType::float32), bf16 = get_epsilon(DType::bfloat16);

double get_extremes_tolerance(const RoundOffModel& model, TensorUse use = TensorUse::activation,
                              double epsilon = fp32) {
  return model.compute_tolerance(use, epsilon).relative[extremes_measure];
}

TEST(Tolerance, InitialValuesMatchTheDocumentation) {
  const RoundOffModel model(constants, 0);
  EXPECT_NEAR(get_extremes_tolerance(model), 8e-6, 5e-7);
  EXPECT_NEAR(get_extremes_tolerance(model, TensorUse::activation, bf16), 1.6e-2, 1e-3);
  EXPECT_DOUBLE_EQ(get_extremes_tolerance(model, TensorUse::weight_gradient),
                   4 * get_extremes_tolerance(model, TensorUse::activation_gradient));
}

TEST(Tolerance, LowPrecisionWidensLaterActivationsButNotWeights) {
  RoundOffModel model(constants, 0);
  model.record_storage_precision(bf16);
  EXPECT_GT(get_extremes_tolerance(model), bf16);
  EXPECT_LT(get_extremes_tolerance(model, TensorUse::weight), 1e-5);
}

TEST(Tolerance, InheritedErrorIsCapped) {
  RoundOffModel model(constants, 0);
  const double first = get_extremes_tolerance(model);
  for (int i = 0; i < 100; ++i) model.record_error({get_extremes_tolerance(model), 0, 0, 0});
  EXPECT_DOUBLE_EQ(get_extremes_tolerance(model), constants.input_ceiling * first);
}

TEST(Deviation, NormalizesEachStatisticByItsOwnScale) {
  const Tolerance tolerance = {{1e-3, 1e-3, 1e-3}};
  const MergedStatistics golden = read_value_statistics(make_tensor(0));
  MergedStatistics target = golden;
  target.stats.mean += 0.01;  // the RMS is 1
  EXPECT_EQ(compute_deviation(target, golden, 1, tolerance).worst_measure, mean_measure);
  EXPECT_NEAR(compute_deviation(target, golden, 1, tolerance).error, 0.01, 1e-9);
  EXPECT_TRUE(compute_deviation(read_value_statistics(scale_value(make_tensor(0), 2)), golden, 2, tolerance)
                  .is_within_tolerance());
}

TEST(Deviation, MeanNearZeroIsUninformativeButNormsBoundASum) {
  const auto make_zero_mean = [](Value value) {
    value.stats.mean = 1e-9;
    return read_value_statistics(value);
  };
  const Tolerance tolerance = {{1e-5, 1e-5, 1e-5}};
  MergedStatistics sum = make_zero_mean(make_tensor(0));
  sum.add(make_zero_mean(scale_value(make_tensor(0), 0.5)));
  EXPECT_FALSE(compute_deviation(sum, make_zero_mean(make_tensor(0)), 1, tolerance).is_mean_informative);
  for (const auto& [factor, fits] : {std::pair(0.4, false), {0.6, true}, {1.4, true}, {1.6, false}})
    EXPECT_EQ(
        compute_deviation(sum, make_zero_mean(scale_value(make_tensor(0), factor)), 1, tolerance).is_within_tolerance(),
        fits)
        << factor;
}

TEST(Tolerance, AllowsNormRoundOffOnlyOnCpu) {
  const Value golden = test::reshape_value(test::make_tensor(1), {4096, 4096});
  Value target = golden;
  target.stats.norm *= 1.0005;
  Tolerance tolerance{{1e-5, 1e-5, 1e-5}};
  EXPECT_TRUE(compute_deviation(read_value_statistics(target), read_value_statistics(golden), 1, tolerance)
                  .is_within_tolerance());
  tolerance.has_exact_norms = true;
  EXPECT_FALSE(compute_deviation(read_value_statistics(target), read_value_statistics(golden), 1, tolerance)
                   .is_within_tolerance());
}

}  // namespace
}  // namespace rankdiff
