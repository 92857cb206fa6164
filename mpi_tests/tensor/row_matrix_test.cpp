#include "rankdiff/tensor/row_matrix.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace rankdiff {
namespace {

RowMatrix make_numbered_rows(std::initializer_list<float> numbers) {
  RowMatrix matrix = make_zero_rows({std::ssize(numbers)}, 1);
  for (size_t row = 0; const float number : numbers) matrix.sketches[row++][0] = number;
  return matrix;
}

std::vector<float> join_numbered_rows(ShardOrder order) {
  const std::array shards = {make_numbered_rows({0, 1}), make_numbered_rows({2, 3})};
  std::vector<float> numbers;
  for (const RowSketch& sketch : concatenate_rows(shards, 0, order).value_or(RowMatrix{}).sketches)
    numbers.push_back(sketch[0]);
  return numbers;
}

TEST(RowMatrix, ShardsJoinInEachOrder) {
  EXPECT_EQ(join_numbered_rows(ShardOrder::contiguous), (std::vector<float>{0, 1, 2, 3}));
  EXPECT_EQ(join_numbered_rows(ShardOrder::zigzag), (std::vector<float>{0, 2, 3, 1}));
  EXPECT_EQ(join_numbered_rows(ShardOrder::halves), (std::vector<float>{0, 2, 1, 3}));
}

TEST(RowMatrix, NearestRowsUndoAPermutation) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    std::vector<int64_t> permutation(200);
    std::ranges::iota(permutation, 0);
    std::ranges::shuffle(permutation, generator);
    std::vector<RowSketch> first(permutation.size()), second(permutation.size());
    for (size_t row = 0; row < first.size(); ++row) {
      for (int k = 0; k < sketch_width; ++k) {
        first[row][k] = normal(generator);
        second[permutation[row]][k] = first[row][k] * (1 + 0.01F * normal(generator));
      }
    }
    second[permutation[0]].fill(100);
    permutation[0] = -1;
    EXPECT_EQ(match_nearest_rows(first, second, 0.1), permutation) << seed;
  }
}

}  // namespace
}  // namespace rankdiff
