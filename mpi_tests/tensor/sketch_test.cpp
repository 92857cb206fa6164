#include "rankdiff/tensor/sketch.hpp"

#include <gtest/gtest.h>

#include <complex>
#include <numbers>
#include <random>

namespace rankdiff {
namespace {

using Matrix = std::vector<std::vector<float>>;

// Computes the sketches from their definition, in the recorder's layout: `part_count` sketches per row.
std::vector<float> compute_stored_sketch(const Matrix& rows, int part_count) {
  const std::array angle_turns = {std::sqrt(50.0), std::sqrt(10.0), std::numbers::sqrt3, std::numbers::phi};
  std::vector<float> numbers;
  for (const std::vector<float>& row : rows) {
    for (size_t start = 0, length = row.size() / part_count; start < row.size(); start += length) {
      std::array<std::complex<double>, sketch_angle_count> sums{};
      for (size_t j = 0; j < length; ++j) {
        for (int k = 0; k < sketch_angle_count; ++k)
          sums[k] +=
              std::polar(1.0, 2 * std::numbers::pi * angle_turns[k] * static_cast<double>(j)) * double{row[start + j]};
      }
      for (const auto sum : sums) numbers.push_back(static_cast<float>(sum.real()));
      for (const auto sum : sums) numbers.push_back(static_cast<float>(sum.imag()));
    }
  }
  return numbers;
}

// Returns the indices that the shard `shard_spec` holds of a dimension of `size`.
std::vector<int> get_shard_indices(int size, const ShardSpec& shard_spec) {
  const int chunk_length = size / shard_spec.shard_count / 2;
  const int first_chunk = shard_spec.order == ShardSpec::Order::contiguous ? 2 * shard_spec.index : shard_spec.index;
  const int second_chunk = shard_spec.order == ShardSpec::Order::contiguous ? first_chunk + 1
                           : shard_spec.order == ShardSpec::Order::halves
                               ? shard_spec.shard_count + shard_spec.index
                               : 2 * shard_spec.shard_count - 1 - shard_spec.index;
  std::vector<int> indices;
  for (const int chunk_index : {first_chunk, second_chunk}) {
    for (int i = 0; i < chunk_length; ++i) indices.push_back(chunk_index * chunk_length + i);
  }
  return indices;
}

class Sketches : public ::testing::Test {
 protected:
  Matrix make_random_matrix(int rows, int columns) {
    Matrix matrix(rows, std::vector<float>(columns));
    for (std::vector<float>& row : matrix) std::ranges::generate(row, [&] { return normal_(generator_); });
    return matrix;
  }

  void add_sketched_shard(Assembly& assembly, const Matrix& matrix, const std::array<ShardSpec, 2>& shard_specs,
                          int part_count) {
    Matrix shard;
    for (const int row : get_shard_indices(static_cast<int>(matrix.size()), shard_specs[0])) {
      shard.emplace_back();
      for (const int column : get_shard_indices(static_cast<int>(matrix[0].size()), shard_specs[1]))
        shard.back().push_back(matrix[row][column]);
    }
    const Extents shape = {std::ssize(shard), std::ssize(shard[0])};
    const auto* data =
        reinterpret_cast<const char*>(storage_.emplace_back(compute_stored_sketch(shard, part_count)).data());
    add_shard(assembly, {DType::float32, shape, get_row_major_strides(shape)}, shard_specs, 0,
              {data, shape[1], part_count});
  }

  // Estimates the L2 distance between `sketched` and `golden` from their sketches.
  std::optional<double> estimate_distance(const Assembly& sketched, const Matrix& golden) {
    std::vector<float>& flat = storage_.emplace_back();
    for (const std::vector<float>& row : golden) flat.append_range(row);
    const Assembly elements = make_assembly({DType::float32, sketched.shape, get_row_major_strides(sketched.shape),
                                             reinterpret_cast<const char*>(flat.data())});
    SketchBuffers buffers;
    const auto target_sketch = sketch_rows(sketched, 1, buffers), golden_sketch = sketch_rows(elements, 1, buffers);
    if (!target_sketch || !golden_sketch) return std::nullopt;
    TensorMetrics metrics = compare_tensors(*target_sketch, *golden_sketch);
    estimate_from_sketches(metrics, NAN);
    return metrics.euclidean_distance;
  }

  std::mt19937 generator_{1};
  std::normal_distribution<float> normal_;
  std::deque<std::vector<float>> storage_;
};

TEST_F(Sketches, ShardsAndPartialSumsCombineToFullTensorSketch) {
  for (int trial = 0; trial < 60; ++trial) {
    const int row_shard_count = 1 + trial % 2, column_shard_count = 1 + trial % 3, term_count = 1 + trial % 5 / 3;
    const int rows = 4 * row_shard_count, columns = 2 * column_shard_count * static_cast<int>(1 + generator_() % 20);
    const bool is_gated = generator_() % 2 == 0, is_zigzag = generator_() % 2 == 0;
    Matrix sum(rows, std::vector<float>(columns));
    Assembly assembly;
    for (int term = 0; term < term_count; ++term) {
      const Matrix part = make_random_matrix(rows, columns);
      for (int i = 0; i < rows * columns; ++i) sum[i / columns][i % columns] += part[i / columns][i % columns];
      for (int i = 0; i < row_shard_count * column_shard_count; ++i) {
        add_sketched_shard(assembly, part,
                           {{{0, row_shard_count, i % row_shard_count,
                              is_zigzag ? ShardSpec::Order::zigzag : ShardSpec::Order::contiguous},
                             {1, column_shard_count, i / row_shard_count,
                              is_gated ? ShardSpec::Order::halves : ShardSpec::Order::contiguous}}},
                           is_gated || trial % 7 == 0 ? 2 : 1);
      }
    }
    EXPECT_LT(estimate_distance(assembly, sum).value_or(1), 1e-4) << trial;
    // The error of a single wrong element is measured exactly, at any position.
    sum[generator_() % rows][generator_() % columns] += 3;
    EXPECT_NEAR(estimate_distance(assembly, sum).value_or(0), 3, 1e-3) << trial;
  }
}

TEST_F(Sketches, NoiseIsEstimatedWithinAFactorOfOneAndAHalf) {
  for (int trial = 0; trial < 100; ++trial) {
    const Matrix noise = make_random_matrix(16, 64);
    Assembly assembly;
    add_sketched_shard(assembly, noise, {{{0}, {1}}}, 1);
    const double ratio =
        estimate_distance(assembly, Matrix(16, std::vector<float>(64))).value_or(0) / std::sqrt(16 * 64);
    EXPECT_TRUE(ratio > 1 / 1.5 && ratio < 1.5) << ratio;
  }
}

TEST_F(Sketches, GatedShardsRequireOneSketchPerHalf) {
  const Matrix matrix = make_random_matrix(2, 16);
  Assembly assembly;
  for (const int index : {0, 1})
    add_sketched_shard(assembly, matrix, {{{0}, {1, 2, index, ShardSpec::Order::halves}}}, 1);
  EXPECT_EQ(estimate_distance(assembly, matrix), std::nullopt);
}

}  // namespace
}  // namespace rankdiff
