#include "rankdiff/shapes/law.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <random>
#include <ranges>

namespace rankdiff {
namespace {
using testing::ElementsAre;
using testing::IsEmpty;

class LawTest : public testing::Test {
 protected:
  Law fit_samples(std::vector<ObservedSize> observed_sizes) {
    observed_sizes_ = std::move(observed_sizes);
    std::vector<DimensionSample> samples;
    samples.reserve(observed_sizes_.size());
    for (const ObservedSize& observed : observed_sizes_)
      samples.push_back(
          {observed.size, &std::ranges::find(observed_sizes_, observed.parts, &ObservedSize::parts)->parts});
    return fit_law(samples);
  }

  static std::vector<std::string> predict_sizes(const Law& law, const AxisSizes& layout) {
    std::vector<ExactSize> possible;
    compute_possible_sizes(law, layout, possible);
    return possible | std::views::transform(format_exact_size) | std::ranges::to<std::vector>();
  }

 private:
  std::vector<ObservedSize> observed_sizes_;
};

TEST_F(LawTest, RecoversRandomLawsAndPredictsOtherLayouts) {
  std::mt19937_64 random(7);
  const auto pick_random = [&](std::vector<int64_t> choices) { return choices[random() % choices.size()]; };
  for (int trial = 0; trial < 2000; ++trial) {
    const bool by_tp = pick_random({0, 1}) != 0, by_cp = pick_random({0, 1}) != 0, by_length = pick_random({0, 1}) != 0;
    const int64_t ep_power = pick_random({0, 1, -1}), base = static_cast<int64_t>(1 + random() % 999) * 24 * 24 * 24;
    const auto get_size_at = [&](const AxisSizes& layout) {
      return base * (by_length ? layout[3] : 1) * (ep_power > 0 ? layout[2] : 1) / (ep_power < 0 ? layout[2] : 1) /
             (by_tp ? layout[0] : 1) / (by_cp ? layout[1] : 1);
    };
    const auto make_random_layout = [&] {
      return AxisSizes{pick_random({1, 2, 3, 8}), pick_random({1, 2, 4, 6}), pick_random({1, 2, 4, 12}),
                       pick_random({100, 512, 4096})};
    };
    // A base layout, and for each axis a layout that differs from it only in that axis.
    std::vector<AxisSizes> layouts(5, make_random_layout());
    for (size_t axis = 0; axis < 4; ++axis) {
      while (layouts[axis][axis] == layouts[4][axis]) layouts[axis][axis] = make_random_layout()[axis];
    }
    std::ranges::shuffle(layouts, random);
    std::vector<ObservedSize> observed_sizes(layouts.size());
    std::ranges::transform(layouts, observed_sizes.begin(),
                           [&](const AxisSizes& layout) { return ObservedSize{get_size_at(layout), layout}; });
    const Law law = fit_samples(observed_sizes);
    ASSERT_EQ(format_law(law),
              fmt::format("{}{}{}{}{}", base, by_length ? "*seq" : "", by_tp ? "/tp" : "", by_cp ? "/cp" : "",
                          ep_power > 0   ? "*ep"
                          : ep_power < 0 ? "/ep"
                                         : ""));
    const AxisSizes other = make_random_layout();
    ASSERT_THAT(predict_sizes(law, other), ElementsAre(std::to_string(get_size_at(other))));
  }
}

TEST_F(LawTest, PredictsNoSizeForUnvariedAxis) {
  const Law law = fit_samples({{64, {1, 1, 1, 1}}, {64, {2, 1, 1, 1}}});
  EXPECT_EQ(law.kind, LawKind::constant);
  EXPECT_THAT(predict_sizes(law, {8, 1, 1, 1}), ElementsAre("64"));
  EXPECT_THAT(predict_sizes(law, {1, 2, 1, 1}), IsEmpty());
  EXPECT_EQ(format_law(fit_samples({{64, {2, 1, 1, 1}}})), "64?");
}

TEST_F(LawTest, CorrelatedAxesAreUndetermined) {
  const Law law = fit_samples({{64, {1, 1, 1, 1}}, {32, {2, 2, 1, 1}}});
  EXPECT_EQ(law.kind, LawKind::undetermined);
  EXPECT_EQ(format_law(law), "64/tp|64/cp");
  EXPECT_THAT(predict_sizes(law, {4, 4, 1, 1}), ElementsAre("16"));
  EXPECT_THAT(predict_sizes(law, {4, 1, 1, 1}), ElementsAre("16", "64"));
}

TEST_F(LawTest, PaddedAndDataDependentSizesAreIrregular) {
  EXPECT_EQ(fit_samples({{9016, {1, 1, 1, 1}}, {1128, {8, 1, 1, 1}}}).kind, LawKind::irregular);
  EXPECT_EQ(fit_samples({{9016, {1, 1, 1, 64}}, {1128, {8, 1, 1, 32}}}).kind, LawKind::irregular);
  const Law law = fit_samples({{12, {1, 1, 1, 1}}, {13, {1, 1, 1, 1}}, {24, {1, 1, 2, 1}}});
  EXPECT_EQ(law.kind, LawKind::irregular);
  EXPECT_THAT(predict_sizes(law, {1, 1, 4, 1}), IsEmpty());
}

TEST_F(LawTest, FitsSequenceLengthScaling) {
  EXPECT_EQ(format_law(fit_samples({{64, {1, 1, 1, 64}}, {32, {1, 2, 1, 64}}, {96, {1, 1, 1, 96}}})), "seq/cp");
  EXPECT_EQ(format_law(fit_samples({{16, {1, 1, 1, 64}}, {24, {1, 1, 1, 96}}})), "seq/4");
  const Law law = fit_samples({{66, {1, 1, 1, 64}}, {33, {2, 1, 1, 64}}, {98, {1, 1, 1, 96}}});
  EXPECT_EQ(format_law(law), "f(seq)/tp");
  EXPECT_THAT(predict_sizes(law, {2, 1, 1, 96}), ElementsAre("49"));
  EXPECT_THAT(predict_sizes(law, {2, 1, 1, 80}), IsEmpty());
}

TEST_F(LawTest, ZeroIsConstant) { EXPECT_EQ(format_law(fit_samples({{0, {1, 1, 1, 1}}, {0, {2, 1, 1, 1}}})), "0"); }

TEST_F(LawTest, IsExactAtTheLimits) {
  const AxisSizes one = {1, 1, 1, 1}, wide = {65536, 1, 1, 1};
  EXPECT_EQ(fit_samples({{max_dimension_size - 1, one}, {1 << 24, wide}}).kind, LawKind::irregular);
  const Law law = fit_samples({{max_dimension_size, {65536, 65536, 1, 1}},
                               {max_dimension_size, {1, 1, 1, 1}},
                               {max_dimension_size, max_axis_sizes}});
  EXPECT_EQ(format_law(law), "1099511627776");
  EXPECT_THAT(predict_sizes(fit_samples({{100, one}, {50, {2, 1, 1, 1}}}), {8, 1, 1, 1}), ElementsAre("25/2"));
}

TEST(SplitTest, EqualSizesAllowMultipleSplits) {
  EXPECT_THAT(enumerate_splits({{16, 32}, {1, 1, 2}}, {{32, 32}}), ElementsAre(Splits{{{-1, -1, 0}, {-1, -1, -1}}}));
  EXPECT_EQ(enumerate_splits({{16, 16}, {1, 2, 2}}, {{32, 32}}).size(), 2);
  EXPECT_THAT(enumerate_splits({{16, 32}, {1, 1, 4}}, {{32, 32}}), IsEmpty());
}

}  // namespace
}  // namespace rankdiff
