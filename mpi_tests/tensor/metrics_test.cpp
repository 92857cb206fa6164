#include "rankdiff/tensor/metrics.hpp"

#include <tbb/global_control.h>
#include <tbb/task_arena.h>

#include <cmath>
#include <complex>

#include "rankdiff/tensor/baseline_rules.hpp"
#include "rankdiff/tensor/bitwise_equality.hpp"
#include "rankdiff/tensor/row_squares.hpp"
#include "tensor/tensors.hpp"

namespace rankdiff {
namespace {

using test::is_close_to;
using test::make_float_tensor;
using test::make_view;

TensorMetrics compare_vectors(const std::vector<float>& target, const std::vector<float>& golden) {
  return compare_tensors(make_float_tensor(target), make_float_tensor(golden));
}

TEST(TensorMetrics, MatchClosedFormValues) {
  const TensorMetrics metrics = compare_vectors({3, 5, 1, 0}, {3, 4, 0, 0});
  EXPECT_THAT(metrics.relative_l2, is_close_to(std::sqrt(2) / 5));
  EXPECT_THAT(metrics.cosine, is_close_to(29 / std::sqrt(35) / 5));
  EXPECT_EQ(metrics.golden_norm, 5);
  EXPECT_EQ(metrics.max_relative_error, 8388608);
  EXPECT_EQ(metrics.one_thousandth_ratio, 0.5);
  EXPECT_EQ(std::tie(metrics.worst_index, metrics.worst_target, metrics.worst_golden), std::tuple(1, 5, 4));
  EXPECT_EQ(metrics.target.mare, 1);
  EXPECT_THAT(metrics.target.mere, is_close_to((1 + 1 / 4.0000001) / 4));
  EXPECT_THAT(metrics.target.rmse, is_close_to(std::sqrt(0.5)));
}

TEST(TensorMetrics, HandleZeroAndEmptyTensors) {
  EXPECT_EQ(compare_vectors({0, 0}, {0, 0}).relative_l2, 0);
  EXPECT_EQ(compare_vectors({0, 0}, {0, 0}).cosine, 1);
  EXPECT_EQ(compare_vectors({0, 1}, {0, 0}).relative_l2, HUGE_VAL);
  EXPECT_TRUE(std::isnan(compare_vectors({0, 1}, {0, 0}).cosine));
  EXPECT_EQ(compare_vectors({}, {}).relative_l2, 0);
  EXPECT_EQ(compare_vectors({}, {}).worst_index, -1);
}

TEST(TensorMetrics, NonFiniteElementsAreCountedAndExcluded) {
  // Short rows are read in blocks, and long ones in place.
  for (const size_t length : {8, 3000}) {
    std::vector<float> target = {NAN, INFINITY, INFINITY, NAN, 1, 7, 3, 3},
                       golden = {NAN, INFINITY, -INFINITY, 1, NAN, 4, 3, 3};
    target.insert(target.begin(), length - 8, 0);
    golden.insert(golden.begin(), length - 8, 0);
    const TensorMetrics metrics = compare_vectors(target, golden);
    const NonFiniteCounts& counts = metrics.non_finite;
    EXPECT_EQ(std::tie(counts.shared, counts.target_only, counts.golden_only), std::tuple(2, 2, 1));
    EXPECT_EQ(counts.first_unshared_index, length - 6);
    EXPECT_EQ(metrics.sources[0].unshared_non_finite, 3);
    EXPECT_EQ(metrics.worst_index, length - 3);
    EXPECT_THAT(metrics.relative_l2, is_close_to(3 / std::sqrt(34)));
    EXPECT_THAT(metrics.target.rmse, is_close_to(3 / std::sqrt(length - 5)));
  }
}

TEST(TensorMetrics, DistinguishIntegersBeyondDoublePrecision) {
  const std::vector<int64_t> target = {INT64_MIN, (int64_t{1} << 60) + 3}, golden = {INT64_MIN + 1, int64_t{1} << 60};
  const TensorMetrics metrics =
      compare_tensors(make_assembly(make_view(target, DType::int64)), make_assembly(make_view(golden, DType::int64)));
  EXPECT_THAT(metrics.euclidean_distance, is_close_to(std::sqrt(10)));
  const std::vector<uint64_t> max_value = {UINT64_MAX}, near_max_value = {UINT64_MAX - 5};
  EXPECT_EQ(compare_tensors(make_assembly(make_view(max_value, DType::uint64)),
                            make_assembly(make_view(near_max_value, DType::uint64)))
                .max_absolute_error,
            5);
}

TEST(TensorMetrics, OverflowingSquaresDoNotYieldASmallError) {
  const std::vector<double> target = {2e154, 1}, golden = {1.5e154, 1};
  EXPECT_GE(compare_tensors(make_assembly(make_view(target, DType::float64)),
                            make_assembly(make_view(golden, DType::float64)))
                .relative_l2,
            0.33);
}

TEST(TensorMetrics, IncludeImaginaryParts) {
  const std::vector<std::complex<float>> target = {{3, 0}, {4, 1}};
  const std::vector<float> golden = {3, 4};
  const TensorMetrics metrics =
      compare_tensors(make_assembly(make_view(target, DType::complex64)), make_float_tensor(golden));
  EXPECT_EQ(std::tie(metrics.element_count, metrics.worst_index, metrics.relative_l2), std::tuple(4, 3, 0.2));
}

TEST(TensorMetrics, ApplyAssemblyScale) {
  const std::vector<float> golden = test::generate_normal_numbers(500, 1);
  Assembly target = make_float_tensor(golden);
  target.scale = 4;
  const TensorMetrics metrics = compare_tensors(target, make_float_tensor(golden));
  EXPECT_THAT(metrics.relative_l2, is_close_to(3));
  EXPECT_THAT(metrics.dot_product / (metrics.golden_norm * metrics.golden_norm), is_close_to(4));
}

TEST(TensorMetrics, AreBitwiseEqualForAnyThreadCount) {
  std::vector<float> target = test::generate_normal_numbers(1'400'001, 1), golden(target.rbegin(), target.rend());
  target[700'000] += 100;
  long double squared_error = 0;
  for (size_t i = 0; i < target.size(); ++i) squared_error += std::pow(double{target[i]} - golden[i], 2);

  const tbb::global_control thread_limit(tbb::global_control::max_allowed_parallelism, 5);
  const auto compute_with_threads = [&](int thread_count) {
    const TensorMetrics metrics =
        tbb::task_arena(thread_count).execute([&] { return compare_vectors(target, golden); });
    return std::tuple(metrics.euclidean_distance, metrics.worst_index, metrics.cosine, metrics.target.mere,
                      metrics.max_relative_error);
  };
  const auto single_threaded = compute_with_threads(1);
  EXPECT_THAT(std::get<0>(single_threaded), is_close_to(std::sqrt(squared_error)));
  EXPECT_EQ(std::get<1>(single_threaded), 700'000);
  for (const int thread_count : {2, 3, 5}) EXPECT_EQ(compute_with_threads(thread_count), single_threaded);
}

TEST(RowSquares, AreIndependentOfSharding) {
  constexpr int64_t rows = 3, columns = 300;
  std::vector<float> target = test::generate_normal_numbers(rows * columns, 1),
                     golden = test::generate_normal_numbers(rows * columns, 2);
  target.back() = NAN;
  const TensorView view = make_view(target, DType::float32, {rows, columns});
  for (const int64_t split_column : {0, 1, 150}) {
    Assembly pieces = make_assembly(view);
    if (split_column > 0) {
      pieces.pieces = {
          {.view = narrow_dimension(view, 1, 0, split_column), .origin = {0, 0}},
          {.view = narrow_dimension(view, 1, split_column, columns - split_column), .origin = {0, split_column}}};
    }
    const auto squares = sum_squares_by_row(pieces, make_float_tensor(golden, {rows, columns}));
    for (int64_t row = 0; row < 2; ++row) {
      double error = 0, norm = 0;
      for (int64_t i = row * columns; i < (row + 1) * columns; ++i) {
        error += std::pow(double{target[i]} - golden[i], 2);
        norm += std::pow(double{golden[i]}, 2);
      }
      EXPECT_THAT(squares[row].squared_error, is_close_to(error)) << split_column;
      EXPECT_THAT(squares[row].squared_golden, is_close_to(norm)) << split_column;
    }
    EXPECT_TRUE(std::isnan(squares[2].squared_error));
  }
}

TEST(BitwiseEquality, DetectsSingleBitDifferenceInLargeTensor) {
  const std::vector<float> zeros(600'000);
  std::vector<float> other = zeros;
  EXPECT_TRUE(is_bitwise_equal(make_view(zeros, DType::float32), make_view(other, DType::float32)));
  for (const size_t index : {0, 262'144, 599'999}) {
    other[index] = -0.0F;
    EXPECT_FALSE(is_bitwise_equal(make_view(zeros, DType::float32), make_view(other, DType::float32)));
    other[index] = 0;
  }
}

TEST(BaselineRules, EachRatioHasItsLimit) {
  TensorMetrics metrics{.target = {5, 1.5, 1.6}, .baseline = {{1, 1, 1}}};
  const DualBenchmark verdict = check_dual_benchmark(metrics);
  EXPECT_EQ(std::tuple(verdict.mare.passes, verdict.mere.passes, verdict.rmse.passes, verdict.is_passing()),
            std::tuple(true, true, false, false));
  metrics = {.target = {9e-7, 0, 1e-6}, .baseline = {{0, 0, 0}}};
  EXPECT_TRUE(check_dual_benchmark(metrics).mare.passes);
  EXPECT_FALSE(check_dual_benchmark(metrics).rmse.passes);
}

TEST(BaselineRules, SmallValueLimitsDependOnComputedDtype) {
  std::vector<float> golden(400, 1), target = golden;
  std::fill_n(golden.begin(), 3, 0x1p-9F);
  std::fill_n(target.begin(), 3, 0);
  Assembly assembly = make_float_tensor(target);
  const Assembly exact = make_float_tensor(golden);
  EXPECT_FALSE(check_small_values(compare_tensors(assembly, exact, &exact), 0).applies);
  assembly.computed_dtype = DType::bfloat16;
  const TensorMetrics metrics = compare_tensors(assembly, exact, &exact);
  EXPECT_EQ(std::tie(metrics.small_value_count, metrics.target.small_value_error_count), std::tuple(3, 3));
  EXPECT_FALSE(check_small_values(metrics).is_failing());
  EXPECT_TRUE(check_small_values(metrics, 0).is_failing());
}

}  // namespace
}  // namespace rankdiff
