// Needs only the kernels and GoogleTest, so that it can be cross-built: see docs/tensor-command.md.
#include "rankdiff/tensor/kernels.hpp"

#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "rankdiff/tensor/report_kernels.hpp"
#include "tensor/tensors.hpp"

namespace rankdiff::kernels {
namespace {

using test::is_close_to;

// Lengths around every vector width, up to 32 lanes.
constexpr std::array<int64_t, 12> lengths = {1, 2, 3, 7, 8, 9, 31, 32, 33, 64, 65, 1001};

class Kernels : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

double decode_16_bits(DType dtype, uint16_t bits) {
  const int fraction_bits = dtype == DType::float16 ? 10 : 7, max_exponent = 0x7fff >> fraction_bits;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const double fraction = std::ldexp(bits & ((1 << fraction_bits) - 1), -fraction_bits);
  const double sign = bits >= 0x8000 ? -1 : 1;
  if (exponent == max_exponent) return fraction == 0 ? sign * HUGE_VAL : std::nan("");
  return sign * std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - max_exponent / 2);
}

// Numbers encoded in `dtype`, and the same numbers as doubles.
struct StoredValues {
  DType dtype;
  std::string bytes;
  std::vector<double> values;

  // Appends the number that is `step` representable values above 2^-10, or zero if `step` is 0.
  void append_value(int step, bool is_negative) {
    const DType half_dtype = dtype == DType::bfloat16 ? dtype : DType::float16;
    const int base_bits = half_dtype == DType::float16 ? 0x1400 : 0x3a80;
    const auto bits = static_cast<uint16_t>((step == 0 ? 0 : base_bits + step) | (is_negative ? 0x8000 : 0));
    const double value = values.emplace_back(decode_16_bits(half_dtype, bits));
    const auto append_bytes = [&](auto element) {
      bytes.append(reinterpret_cast<const char*>(&element), sizeof element);
    };
    if (dtype == half_dtype) append_bytes(bits);
    if (dtype == DType::float32) append_bytes(static_cast<float>(value));
    if (dtype == DType::float64) append_bytes(value);
  }
  StoredRow get_row() const { return {dtype, bytes.data()}; }
};

struct RowPair {
  StoredValues target, golden;
  std::vector<double> errors;

  RowPair(DType dtype, int64_t length, int64_t equal_prefix_length = 0) : target{dtype}, golden{dtype} {
    std::mt19937 generator(length);
    for (int64_t i = 0; i < length; ++i) {
      const int step = generator() % 8 == 0 ? 0 : static_cast<int>(generator() % 2000);
      const bool is_negative = generator() % 2 == 0;
      golden.append_value(step, is_negative);
      target.append_value(i < equal_prefix_length ? step : step + static_cast<int>(generator() % 8), is_negative);
      errors.push_back(std::abs(target.values[i] - golden.values[i]));
    }
  }
};

void expect_reference_sums(const ErrorSums& sums, const RowPair& pair, double relative_tolerance = 1e-12) {
  ErrorSums reference;
  for (size_t i = 0; i < pair.errors.size(); ++i) {
    const double t = pair.target.values[i], g = pair.golden.values[i], d = pair.errors[i];
    const double r = d / (g == 0 ? 0x1p-23 : std::abs(g)), q = g == 0 ? d : d / (std::abs(g) + 1e-7);
    reference.squared_error += d * d;
    reference.squared_target += t * t;
    reference.squared_golden += g * g;
    reference.dot_product += t * g;
    reference.max_ratio = std::max(reference.max_ratio, r);
    reference.above_one_thousandth_count += r < 0.001 ? 0 : 1;
    reference.above_five_thousandths_count += r < 0.005 ? 0 : 1;
    reference.max_damped_ratio = std::max(reference.max_damped_ratio, q);
    reference.damped_ratio_sum += q;
  }
  for (const auto sum :
       {&ErrorSums::squared_error, &ErrorSums::squared_target, &ErrorSums::squared_golden, &ErrorSums::dot_product,
        &ErrorSums::max_ratio, &ErrorSums::max_damped_ratio, &ErrorSums::damped_ratio_sum}) {
    EXPECT_THAT(sums.*sum, is_close_to(reference.*sum, relative_tolerance));
  }
  EXPECT_EQ(sums.max_error, std::ranges::max(pair.errors));
  EXPECT_EQ(sums.worst_index, std::ranges::max_element(pair.errors) - pair.errors.begin());
  EXPECT_EQ(sums.above_one_thousandth_count, reference.above_one_thousandth_count);
  EXPECT_EQ(sums.above_five_thousandths_count, reference.above_five_thousandths_count);
}

void expect_reference_stored_sums(const RowPair& pair) {
  const double relative_tolerance = pair.target.dtype == DType::bfloat16 ? 1e-6 : 1e-12;
  const int64_t length = std::ssize(pair.errors);
  expect_reference_sums(sum_stored_errors(pair.target.get_row(), pair.golden.get_row(), length, {0x1p-23}), pair,
                        relative_tolerance);
  const SquaredSums squares = sum_stored_squares(pair.target.get_row(), pair.golden.get_row(), length);
  const auto sum_squares = [](const auto& x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0); };
  EXPECT_THAT(squares.squared_error, is_close_to(sum_squares(pair.errors), relative_tolerance));
  EXPECT_THAT(squares.squared_golden, is_close_to(sum_squares(pair.golden.values), relative_tolerance));
}

TEST_P(Kernels, WidenEvery16BitPattern) {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<double> values(patterns.size());
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    widen_to_doubles({dtype, reinterpret_cast<const char*>(patterns.data())}, std::ssize(patterns), values.data());
    for (const uint16_t bits : patterns) {
      const double expected = decode_16_bits(dtype, bits), actual = values[bits];
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual)
                                       : std::bit_cast<uint64_t>(actual) == std::bit_cast<uint64_t>(expected))
          << "pattern " << bits << " gave " << actual << ", not " << expected;
    }
  }
}

TEST_P(Kernels, SumsMatchScalarReference) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    for (const int64_t length : lengths) {
      for (const int64_t equal_count : {int64_t{0}, length / 2, length}) {
        SCOPED_TRACE(fmt::format("dtype {}, {} elements, {} equal", static_cast<int>(dtype), length, equal_count));
        const RowPair pair(dtype, length, equal_count);
        expect_reference_stored_sums(pair);
        expect_reference_sums(sum_errors(pair.target.values.data(), pair.golden.values.data(), pair.errors, {0x1p-23}),
                              pair);
      }
    }
  }
}

TEST_P(Kernels, Bfloat16SumsAreAccurateAtAnyScale) {
  // The last pair has subnormal numbers, and ratios that overflow fp32.
  for (const auto& [target_shift, golden_shift] :
       {std::pair(0, 0), {110, 110}, {60, 60}, {-60, -60}, {-110, -110}, {-100, 0}, {0, -100}, {30, -117}}) {
    SCOPED_TRACE(fmt::format("times 2^{} and 2^{}", target_shift, golden_shift));
    RowPair pair(DType::bfloat16, 2500);
    for (const auto& [side, shift] : {std::pair(&pair.target, target_shift), {&pair.golden, golden_shift}}) {
      for (size_t i = 0; i < side->values.size(); ++i) {
        uint16_t bits = 0;
        std::memcpy(&bits, &side->bytes[2 * i], 2);
        if (side->values[i] != 0) bits += shift * 128;
        std::memcpy(&side->bytes[2 * i], &bits, 2);
        side->values[i] = decode_16_bits(DType::bfloat16, bits);
      }
    }
    std::ranges::transform(pair.target.values, pair.golden.values, pair.errors.begin(),
                           [](double t, double g) { return std::abs(t - g); });
    expect_reference_stored_sums(pair);
  }
}

TEST_P(Kernels, DetectNonFiniteElementInAnyLane) {
  for (const double non_finite : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
    for (size_t index = 0; index < 67; ++index) {
      std::vector<double> values(67, 1), errors(67);
      values[index] = non_finite;
      const StoredRow row{DType::float64, reinterpret_cast<const char*>(values.data())};
      EXPECT_FALSE(std::isfinite(sum_stored_errors(row, row, 67, {0x1p-52}).squared_error));
      std::vector<uint16_t> bits(67, 0x3f80);
      bits[index] = std::bit_cast<uint32_t>(static_cast<float>(non_finite)) >> 16;
      const StoredRow bfloat16_row{DType::bfloat16, reinterpret_cast<const char*>(bits.data())};
      EXPECT_FALSE(std::isfinite(sum_stored_errors(bfloat16_row, bfloat16_row, 67, {0x1p-23}).squared_error));
      EXPECT_FALSE(compute_absolute_errors(values.data(), values.data(), errors));
    }
  }
}

TEST_P(Kernels, ElementwiseKernelsMatchScalarReferenceAndStayInBounds) {
  constexpr double guard = -7;
  for (const int64_t length : lengths) {
    const RowPair pair(DType::float32, length);
    const std::vector<double>& golden = pair.golden.values;
    std::vector<double> widened(length + 1, guard), errors = widened, sums = widened, ratios = widened;
    widen_to_doubles(pair.golden.get_row(), length, widened.data());
    EXPECT_TRUE(compute_absolute_errors(pair.target.values.data(), golden.data(), std::span(errors).first(length)));
    add_scaled_values(golden, 0.5, sums.data());
    const int64_t within_count = compute_relative_errors(golden.data(), pair.errors, 3e-3, 4e-6, ratios.data());
    int64_t expected_within_count = 0;
    for (int64_t i = 0; i < length; ++i) {
      const double ratio = pair.errors[i] / (std::abs(golden[i]) + 4e-6);
      ASSERT_EQ(std::tie(widened[i], errors[i], sums[i], ratios[i]),
                std::tuple(golden[i], pair.errors[i], guard + 0.5 * golden[i], ratio));
      expected_within_count += pair.errors[i] < 4e-6 || ratio < 3e-3 ? 1 : 0;
    }
    EXPECT_EQ(within_count, expected_within_count);
    EXPECT_THAT((std::array{widened.back(), errors.back(), sums.back(), ratios.back()}), testing::Each(guard));
  }
}

TEST_P(Kernels, SmallValuesAreCounted) {
  for (const int64_t length : lengths) {
    const RowPair pair(DType::float32, length);
    SmallValueCounts reference;
    for (int64_t i = 0; i < length; ++i) {
      if (std::abs(pair.golden.values[i]) >= 0x1p-9) continue;
      ++reference.small_count;
      reference.wrong_count += pair.errors[i] > 0x1p-18 ? 1 : 0;
    }
    const SmallValueCounts counts = count_small_values(pair.golden.values.data(), pair.errors, 0x1p-9, 0x1p-18);
    EXPECT_EQ(std::tie(counts.small_count, counts.wrong_count), std::tie(reference.small_count, reference.wrong_count));
  }
}

TEST_P(Kernels, ReductionsMatchTheStandardLibrary) {
  for (const int64_t length : lengths) {
    std::vector<double> numbers(length), between, copies(length);
    for (int64_t i = 0; i < length; ++i) numbers[i] = static_cast<double>(1 + i * 7 % 11);
    const ValueRange range = compute_value_range(numbers);
    EXPECT_EQ(range.min, std::ranges::min(numbers));
    EXPECT_EQ(range.max, std::ranges::max(numbers));
    EXPECT_EQ(range.sum, std::reduce(numbers.begin(), numbers.end()));
    EXPECT_EQ(sum_squared_deviations(numbers, 3),
              std::accumulate(numbers.begin(), numbers.end(), 0.0,
                              [](double sum, double x) { return sum + (x - 3) * (x - 3); }));
    EXPECT_EQ(count_above(numbers, 4), std::ranges::count_if(numbers, [](double x) { return x > 4; }));
    std::ranges::copy_if(numbers, std::back_inserter(between), [](double x) { return x <= 8; });
    copies.resize(copy_between(numbers, 0, 8, copies.data()));
    EXPECT_EQ(copies, between);

    copies.resize(length);
    const BracketCounts counts = partition_by_bracket(numbers, 3, 8, copies.data());
    const auto count_up_to = [&](double upper_bound) {
      return std::ranges::count_if(numbers, [=](double x) { return x <= upper_bound; });
    };
    EXPECT_EQ(std::tie(counts.below_count, counts.up_to_lower_count, counts.up_to_upper_count),
              std::tuple(count_up_to(2), count_up_to(3), count_up_to(8)));
    std::erase_if(between, [](double x) { return x <= 3 || x == 8; });
    copies.resize(counts.inside_count);
    EXPECT_EQ(copies, between);
  }
}

INSTANTIATE_TEST_SUITE_P(EveryTarget, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& param_info) { return hwy::TargetName(param_info.param); });

}  // namespace
}  // namespace rankdiff::kernels
