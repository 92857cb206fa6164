#include "rankdiff/analysis/measure/row_comparison.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace rankdiff {
namespace {

constexpr int64_t row_count = 12, column_count = 32;

std::vector<float> create_random_elements(unsigned seed, int64_t count = row_count * column_count) {
  std::mt19937 generator(seed);
  std::vector<float> elements(count);
  std::ranges::generate(elements, [&] { return std::normal_distribution<float>()(generator); });
  return elements;
}

RowErrors compare_elements(const std::vector<float>& target, const std::vector<float>& golden,
                           RowPairingOptions options) {
  const auto sketch_rows = [](const std::vector<float>& elements) {
    RowMatrix matrix = make_zero_rows({row_count}, std::ssize(elements) / row_count);
    const std::string_view bytes(reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(float));
    add_elements(bind_storage({DType::float32, {std::ssize(elements)}, {1}}, bytes, 0), 0, matrix);
    return MicroBatchRows{matrix};
  };
  options.sufficient_error = 1e-4;
  return compare_rows({sketch_rows(target), sketch_rows(golden)}, options);
}

std::vector<float> reverse_columns(std::vector<float> elements, int64_t first_row) {
  for (int64_t row = first_row; row < row_count; ++row)
    std::ranges::reverse(std::span(elements).subspan(row * column_count, column_count));
  return elements;
}

TEST(RowComparison, ComparesNormsIfAllRowsHaveAnotherColumnOrder) {
  const std::vector<float> golden = create_random_elements(1);
  const RowErrors errors = compare_elements(reverse_columns(golden, 0), golden, {.may_reorder_columns = true});
  EXPECT_TRUE(errors.is_by_norms);
  EXPECT_LT(errors.relative_l2, 1e-6);
}

TEST(RowComparison, KeepsColumnOrderIfOneRowAgrees) {
  const std::vector<float> golden = create_random_elements(1);
  const RowErrors errors = compare_elements(reverse_columns(golden, 1), golden, {.may_reorder_columns = true});
  EXPECT_FALSE(errors.is_by_norms);
  EXPECT_GT(errors.relative_l2, 1);
}

TEST(RowComparison, PairsUnrelatedRowsByIndex) {
  const RowErrors errors =
      compare_elements(create_random_elements(1), create_random_elements(2), {.may_reorder_rows = true});
  EXPECT_EQ(errors.pairing, RowPairing::by_index);
  EXPECT_GT(errors.relative_l2, 1);
}

TEST(RowComparison, ComparesRoutingWeightsInAnyOrder) {
  const std::vector<float> golden = create_random_elements(1, row_count);
  std::vector<float> target(golden.rbegin(), golden.rend());
  const RowPairingOptions routed = {.may_reorder_rows = true, .has_routed_rows = true};
  EXPECT_EQ(compare_elements(target, golden, routed).relative_l2, 0);
  EXPECT_GT(compare_elements(target, golden, {.may_reorder_rows = true}).relative_l2, 0.5);
  for (float& weight : target) weight *= 0.99F;
  EXPECT_NEAR(compare_elements(target, golden, routed).relative_l2, 0.01, 1e-5);
}

TEST(RowComparison, DoesNotTakeAnExpertsTokensForSamples) {
  SamplePairs samples{.shapes = {{{{row_count, 0}}, {{row_count, 0}}}}, .counterparts = {0}, .is_in_order = true};
  std::vector<float> golden;
  for (int32_t row = 0; row < row_count; ++row) {
    samples.samples.push_back({{{0, row}, {0, row}}});
    golden.push_back(0.5F + 0.01F * static_cast<float>(row));
  }
  const std::vector<float> target(golden.rbegin(), golden.rend());
  RowPairingOptions options = {.samples = &samples, .may_reorder_rows = true};
  EXPECT_EQ(compare_elements(target, golden, options).pairing, RowPairing::by_sample);
  options.has_routed_rows = true;
  EXPECT_EQ(compare_elements(target, golden, options).relative_l2, 0);
}

}  // namespace
}  // namespace rankdiff
