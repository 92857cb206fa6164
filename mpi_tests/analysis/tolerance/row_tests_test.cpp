// Tests the three tests on tensors whose noise and faults are planted element by element.
#include "rankdiff/analysis/tolerance/row_tests.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numbers>
#include <random>

namespace rankdiff {
namespace {

constexpr int column_count = 64, seed_count = 40;
constexpr double noise = 0.02;

using RowFactor = std::function<double(int row)>;

// Both tensors get independent noise, so that their difference has the relative error `relative_noise`.
RowMeasurement measure_noisy_rows(unsigned seed, int row_count, double relative_noise, const RowFactor& get_factor) {
  std::mt19937 generator(seed);
  std::normal_distribution<double> normal;
  RowMeasurement measurement;
  measurement.errors.pairing = RowPairing::by_token;
  for (int row = 0; row < row_count; ++row) {
    const double row_scale = std::exp(0.3 * normal(generator)), deviation = relative_noise / std::numbers::sqrt2;
    RowError& error = measurement.errors.rows.emplace_back();
    for (int column = 0; column < column_count; ++column) {
      const double exact = normal(generator);
      const double target = row_scale * get_factor(row) * (exact + deviation * normal(generator));
      const double golden = row_scale * (exact + deviation * normal(generator));
      error.target += static_cast<float>(target * target);
      error.golden += static_cast<float>(golden * golden);
      error.difference += static_cast<float>((target - golden) * (target - golden));
    }
  }
  return measurement;
}

class RowTestsTest : public testing::Test {
 protected:
  // Tests the output of a matmul in bf16, whose input carries the same noise.
  RowTestResult test_output(unsigned seed, int row_count, double output_noise, const RowFactor& get_factor) const {
    const RowMeasurement input = measure_noisy_rows(seed + seed_count, row_count, noise, [](int) { return 1; });
    return test_rows(measure_noisy_rows(seed, row_count, output_noise, get_factor),
                     test_rows(input, {}, computation_, limits_).profile, computation_, limits_);
  }

  RowLimits limits_ = get_default_rules().row_limits;
  Computation computation_ = {.gain = limits_.linear_gain,
                              .row_gain = limits_.row_factor * limits_.linear_gain,
                              .slope_gain = 1,
                              .rounding = 0x1p-8,
                              .epsilon = 0x1p-7,
                              .mixes_rows = false};
};

TEST_F(RowTestsTest, InheritedNoisePassesAndIsMeasured) {
  for (unsigned seed = 0; seed < seed_count; ++seed) {
    const RowTestResult result = test_output(seed, 256, noise, [](int) { return 1; });
    EXPECT_TRUE(result.passes()) << seed;
    EXPECT_NEAR(result.get_outcome(RowTest::l2).value, noise, noise / 10) << seed;
    EXPECT_LT(std::abs(result.slope), 4 * result.slope_error) << seed;
  }
}

TEST_F(RowTestsTest, SlopeFindsAFactorBelowTheNoise) {
  for (unsigned seed = 0; seed < seed_count; ++seed) {
    const RowTestResult result = test_output(seed, 256, noise, [](int) { return 1.01; });
    EXPECT_LT(result.get_outcome(RowTest::l2).get_ratio(), 1) << seed;
    EXPECT_GT(result.get_outcome(RowTest::slope).get_ratio(), 1) << seed;
    EXPECT_NEAR(result.slope, 0.01, 0.001) << seed;
  }
}

TEST_F(RowTestsTest, WorstRowFindsOneWrongToken) {
  for (unsigned seed = 0; seed < seed_count; ++seed) {
    const int wrong_row = static_cast<int>(seed) * 6;
    const RowTestResult result = test_output(seed, 256, noise, [&](int row) { return row == wrong_row ? 0 : 1; });
    EXPECT_EQ(result.find_worst_test(), RowTest::worst_row) << seed;
    EXPECT_EQ(result.worst_row, wrong_row);
    EXPECT_EQ(result.failed_row_count, 1) << seed;
  }
}

TEST_F(RowTestsTest, L2FindsNoiseThatTheInputsDidNotCarry) {
  const RowTestResult result = test_output(0, 256, 6 * noise, [](int) { return 1; });
  EXPECT_GT(result.get_outcome(RowTest::l2).get_ratio(), 1);
}

TEST_F(RowTestsTest, OutlierOfTheInputWidensNoOtherRow) {
  const auto zero_rows = [](int last_row) { return [=](int row) { return row <= last_row ? 0 : 1; }; };
  const ErrorProfile inputs =
      test_rows(measure_noisy_rows(1, 256, noise, zero_rows(0)), {}, computation_, limits_).profile;
  EXPECT_TRUE(test_rows(measure_noisy_rows(2, 256, noise, zero_rows(0)), inputs, computation_, limits_).passes());
  const RowTestResult result =
      test_rows(measure_noisy_rows(2, 256, noise, zero_rows(1)), inputs, computation_, limits_);
  EXPECT_FALSE(result.passes());
  EXPECT_EQ(result.worst_row, 1);
}

TEST_F(RowTestsTest, IntegersMayChangeOnlyAsOftenAsScoresTie) {
  const auto test_changes = [&](int changed_count, double score_error) {
    RowMeasurement measurement;
    measurement.errors.rows.resize(1000, {.target = 1, .golden = 1});
    for (int row = 0; row < changed_count; ++row) measurement.errors.rows[row].difference = 1;
    return test_selection(measurement, {}, score_error, limits_).passes();
  };
  EXPECT_TRUE(test_changes(0, 0));
  EXPECT_FALSE(test_changes(1, 0));
  EXPECT_FALSE(test_changes(1, 1e-7));
  EXPECT_TRUE(test_changes(20, 0.004));
  EXPECT_FALSE(test_changes(200, 0.004));
}

}  // namespace
}  // namespace rankdiff
