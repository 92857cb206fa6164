#include "rankdiff/graph/merge/pooling.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "rankdiff/analysis/measure/merged_statistics.hpp"

namespace rankdiff {
namespace {

Value create_value(const std::vector<double>& elements) {
  const auto count = static_cast<int64_t>(elements.size());
  const double sum = std::accumulate(elements.begin(), elements.end(), 0.0);
  const double sum_of_squares = std::inner_product(elements.begin(), elements.end(), elements.begin(), 0.0);
  return {.stats = {std::ranges::max(elements), std::ranges::min(elements), sum / static_cast<double>(count),
                    std::sqrt(sum_of_squares)},
          .list = intern_list({&count, 1}),
          .dtype = DType::float64,
          .known_fields = known_extremes | known_mean | known_norm};
}

enum class Distribution { replicate, shard, sum };

std::vector<std::vector<double>> distribute_tensor(const std::vector<double>& full_tensor, uint32_t part_count,
                                                   Distribution mode, std::mt19937& random) {
  std::vector<std::vector<double>> pieces(part_count, full_tensor);
  const auto length = static_cast<ptrdiff_t>(full_tensor.size() / part_count);
  for (uint32_t i = 0; i < part_count; ++i) {
    if (mode == Distribution::shard)
      pieces[i].assign(full_tensor.begin() + i * length, full_tensor.begin() + (i + 1) * length);
    for (size_t k = 0; mode == Distribution::sum && i > 0 && k < full_tensor.size(); ++k) {
      pieces[i][k] = std::normal_distribution()(random);
      pieces[0][k] -= pieces[i][k];
    }
  }
  return pieces;
}

TEST(Pooling, RecoversStatisticsUnderAnyPlacement) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 200; ++trial) {
    const Grid grid = {1, 1 + static_cast<uint32_t>(random() % 4), 1 + static_cast<uint32_t>(random() % 4)};
    const auto over_cp = static_cast<Distribution>(random() % 3), over_tp = static_cast<Distribution>(random() % 3);
    std::vector<double> full_tensor(size_t{grid.size()} * (2 + random() % 5));
    for (double& element : full_tensor) element = std::normal_distribution(0.3)(random);
    std::vector<Value> values;
    const std::mt19937 replica_generator = random;
    for (const std::vector<double>& row : distribute_tensor(full_tensor, grid.outer, over_cp, random)) {
      if (over_cp == Distribution::replicate) random = replica_generator;
      for (const std::vector<double>& piece : distribute_tensor(row, grid.inner, over_tp, random))
        values.push_back(create_value(piece));
    }
    std::vector<Member> cells;
    cells.reserve(values.size());
    for (const Value& value : values) cells.push_back({&value, static_cast<int32_t>(cells.size())});

    const Members members({cells.data(), grid});
    const MergedStatistics statistics = merge_member_statistics(
        members, members.enumerate_hypotheses({over_cp == Distribution::sum, over_tp == Distribution::sum})[0]);
    const Statistics expected = create_value(full_tensor).stats;
    const bool is_partial =
        (over_cp == Distribution::sum && grid.outer > 1) || (over_tp == Distribution::sum && grid.inner > 1);
    ASSERT_EQ(statistics.element_count, full_tensor.size()) << "trial " << trial;
    ASSERT_NEAR(statistics.stats.mean, expected.mean, 1e-12) << "trial " << trial;
    ASSERT_EQ(statistics.is_sum, is_partial);
    ASSERT_LE(statistics.min_norm, expected.norm * (1 + 1e-6)) << "trial " << trial;
    ASSERT_GE(statistics.max_norm, expected.norm * (1 - 1e-6)) << "trial " << trial;
    if (is_partial) continue;
    EXPECT_EQ(statistics.stats.max, expected.max);
    EXPECT_EQ(statistics.stats.min, expected.min);
    EXPECT_NEAR(statistics.stats.norm, expected.norm, 1e-12);
  }
}

TEST(Pooling, PropagatesNanFromAnyRank) {
  for (size_t nan_rank = 0; nan_rank < 3; ++nan_rank) {
    StatisticsPool pool;
    for (size_t rank = 0; rank < 3; ++rank) {
      Value value = create_value({1.0 * static_cast<double>(rank), -2});
      if (rank == nan_rank) value.stats = {NAN, NAN, NAN, NAN};
      pool.add(value);
    }
    EXPECT_TRUE(std::isnan(pool.get_stats().max) && std::isnan(pool.get_stats().min) &&
                std::isnan(pool.get_stats().norm));
  }
}

TEST(Pooling, IdenticalMembersYieldReplicaAndShardHypotheses) {
  const Value zeros = create_value({0, 0, 0});
  const std::vector<Member> cells = {{&zeros, 0}, {&zeros, 1}};
  const Hypotheses hypotheses = Members({cells.data(), {1, 1, 2}}).enumerate_hypotheses({});
  ASSERT_EQ(hypotheses.size(), 2);
  EXPECT_EQ(hypotheses[0].element_count, 3);
  EXPECT_EQ(hypotheses[1].element_count, 6);
}

}  // namespace
}  // namespace rankdiff
