#include "rankdiff/tensor/assembly.hpp"

#include <deque>
#include <numeric>

#include "rankdiff/tensor/metrics.hpp"
#include "tensor/tensors.hpp"

namespace rankdiff {
namespace {

using test::make_float_tensor;
using test::make_view;
using test::throws_error_containing;
using Order = ShardSpec::Order;

// A tensor that owns its elements, and is sharded by copying, as in a training framework.
struct DenseTensor {
  Extents shape;
  std::vector<float> values;

  DenseTensor copy_shard(const ShardSpec& shard_spec) const {
    const int64_t chunk_count =
        shard_spec.order == Order::contiguous ? shard_spec.shard_count : 2 * shard_spec.shard_count;
    const int64_t second_chunk = shard_spec.order == Order::zigzag ? chunk_count - 1 - shard_spec.index
                                                                   : shard_spec.shard_count + shard_spec.index;
    DenseTensor part{shape};
    part.shape[shard_spec.dimension] /= shard_spec.shard_count;
    const int64_t chunk_elements =
        get_row_major_strides(shape)[shard_spec.dimension] * shape[shard_spec.dimension] / chunk_count;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t chunk = i / chunk_elements % chunk_count;
      if (chunk == shard_spec.index || chunk == second_chunk) part.values.push_back(values[i]);
    }
    return part;
  }
};

// Splits a tensor into all the shards that `shard_specs` define, and assembles them again.
struct ShardedTensor {
  Assembly assembly;
  std::deque<DenseTensor> shards;  // indexed by Piece::source

  ShardedTensor(const DenseTensor& full_tensor, std::vector<ShardSpec> shard_specs, bool as_partial_sums) {
    add_shards_recursively(full_tensor, shard_specs, 0, as_partial_sums);
  }

  void add_shards_recursively(const DenseTensor& part, std::vector<ShardSpec>& shard_specs, size_t depth,
                              bool as_partial_sums) {
    if (depth < shard_specs.size()) {
      ShardSpec& shard_spec = shard_specs[depth];
      for (shard_spec.index = 0; shard_spec.index < shard_spec.shard_count; ++shard_spec.index) {
        add_shards_recursively(part.copy_shard(shard_spec), shard_specs, depth + 1, as_partial_sums);
      }
      return;
    }
    for (const float weight : as_partial_sums ? std::vector<float>{3, -2} : std::vector<float>{1}) {
      DenseTensor& shard = shards.emplace_back(part);
      for (float& value : shard.values) value *= weight;
      add_shard(assembly, make_view(shard.values, DType::float32, shard.shape), shard_specs,
                static_cast<int>(shards.size() - 1));
    }
  }
};

// Also enlarges `shape` so that the returned specs divide it.
std::vector<ShardSpec> make_random_shard_specs(std::mt19937& generator, Extents& shape) {
  std::vector<ShardSpec> shard_specs(generator() % 4);
  Extents divisors(shape.size(), 1);
  for (ShardSpec& shard_spec : shard_specs) {
    shard_spec = {static_cast<int>(generator() % shape.size()), static_cast<int>(1 + generator() % 3), 0,
                  Order(generator() % 3)};
    divisors[shard_spec.dimension] *= shard_spec.shard_count;
  }
  for (const ShardSpec& shard_spec : shard_specs)
    shape[shard_spec.dimension] = std::lcm(shape[shard_spec.dimension], 2 * divisors[shard_spec.dimension]);
  return shard_specs;
}

TEST(Assembly, RandomShardingsReassembleToTheOriginalTensor) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    DenseTensor full_tensor{Extents(1 + generator() % 4)};
    for (int64_t& size : full_tensor.shape) size = static_cast<int64_t>(1 + generator() % 3);
    if (seed % 8 == 0) full_tensor.shape = {2, 768};  // rows long enough to be read in place
    const std::vector<ShardSpec> target_specs = make_random_shard_specs(generator, full_tensor.shape),
                                 golden_specs = make_random_shard_specs(generator, full_tensor.shape);
    full_tensor.values.resize(count_elements(full_tensor.shape));
    std::iota(full_tensor.values.begin(), full_tensor.values.end(), 1);
    const bool is_partial = generator() % 4 == 0;
    ShardedTensor target(full_tensor, target_specs, is_partial);
    const ShardedTensor golden(full_tensor, golden_specs, generator() % 4 == 0);
    ASSERT_EQ(
        compare_tensors(target.assembly, make_float_tensor(full_tensor.values, full_tensor.shape)).max_absolute_error,
        0);
    ASSERT_EQ(compare_tensors(target.assembly, golden.assembly).max_absolute_error, 0);

    // A single wrong element is reported at its index, and attributed to its source.
    const size_t source = generator() % target.shards.size();
    float& corrupted_value = target.shards[source].values[generator() % target.shards[source].values.size()];
    const double original_value = corrupted_value / (!is_partial ? 1.0 : source % 2 == 0 ? 3.0 : -2.0);
    corrupted_value += 0.5;
    const TensorMetrics metrics = compare_tensors(target.assembly, golden.assembly);
    EXPECT_EQ(std::tuple(metrics.worst_index, metrics.worst_target, metrics.worst_golden),
              std::tuple(original_value - 1, original_value + 0.5, original_value));
    for (size_t other_source = 0; other_source < target.shards.size(); ++other_source) {
      const bool overlaps = is_partial ? other_source / 2 == source / 2 : other_source == source;
      EXPECT_EQ(metrics.sources[other_source].squared_error, overlaps ? 0.25 : 0);
      EXPECT_EQ(metrics.sources[other_source].element_count, target.shards[other_source].values.size());
    }
  }
}

TEST(Assembly, SequenceParallelShardNestsInsideZigzagShard) {
  const std::vector<float> shard = {1, 2};
  Assembly assembly;
  add_shard(assembly, make_view(shard, DType::float32), std::vector<ShardSpec>{{0, 2, 1, Order::zigzag}, {-1, 2, 1}},
            0);
  const std::vector<float> expected = {0, 0, 0, 0, 1, 2, 0, 0};
  EXPECT_EQ(compare_tensors(assembly, make_float_tensor(expected)).max_absolute_error, 0);
}

TEST(Assembly, OnlyRowMajorViewsAreReshaped) {
  const std::vector<float> values(24);
  const TensorView view = make_view(values, DType::float32, {4, 6});
  EXPECT_EQ(reshape_view(view, {2, 3, 4})->strides, (Extents{12, 4, 1}));
  EXPECT_EQ(reshape_view(narrow_dimension(view, 0, 1, 2), {12})->data, view.data + 24);
  EXPECT_FALSE(reshape_view(view, {5, 5}));
  EXPECT_FALSE(reshape_view(narrow_dimension(view, 1, 0, 3), {12}));
}

TEST(Assembly, RejectsInconsistentShardsAndShapes) {
  const std::vector<float> values(3);
  const TensorView shard = make_view(values, DType::float32);
  Assembly assembly;
  const auto make_add_shard_call = [&](ShardSpec shard_spec) {
    return [&, shard_spec] { add_shard(assembly, shard, {&shard_spec, 1}, 0); };
  };
  EXPECT_THAT(make_add_shard_call({0, 2, 0, Order::halves}), throws_error_containing("size 6", "4"));
  EXPECT_THAT(make_add_shard_call({1, 2, 0}), throws_error_containing("[3]", "dimension 1"));
  EXPECT_THAT(make_add_shard_call({0, 2, 2}), throws_error_containing("[3]", "2 of 2"));
  make_add_shard_call({0, 2, 0})();
  EXPECT_THAT(make_add_shard_call({0, 3, 1}), throws_error_containing("[9]", "[6]"));
  EXPECT_THAT([&] { compare_tensors(assembly, make_float_tensor(values)); }, throws_error_containing("[6]", "[3]"));
  assembly.pieces[0].origin = {4};
  EXPECT_THAT([&] { compare_tensors(assembly, assembly); }, throws_error_containing("[3]", "[4]", "[6]"));
}

}  // namespace
}  // namespace rankdiff
