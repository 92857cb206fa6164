#include "rankdiff/tensor/report_kernels.hpp"

#include <array>
#include <bit>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/report_kernels.cpp"
#include <hwy/foreach_target.h>

#include "tensor/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankdiff::kernels::HWY_NAMESPACE {
namespace {

int64_t compute_relative_errors(const double* golden, std::span<const double> errors, double rtol, double atol,
                                double* ratios) {
  int64_t within_count = 0;
  for_each_vector(std::ssize(errors), [&](auto lanes, int64_t i) RANKDIFF_STEP {
    const Vector d = lanes.load(double_tag, errors.data(), i);
    const auto is_exact = hn::Eq(d, hn::Zero(double_tag));
    const Vector divisor = hn::Add(hn::Abs(lanes.load(double_tag, golden, i)), hn::Set(double_tag, atol));
    const Vector r = hn::IfThenZeroElse(is_exact, hn::Div(d, divisor));
    lanes.store(r, ratios + i);
    const auto is_close = hn::Or(hn::Lt(d, hn::Set(double_tag, atol)), hn::Lt(r, hn::Set(double_tag, rtol)));
    within_count += hn::CountTrue(double_tag, hn::And(hn::Or(is_close, is_exact), lanes.get_mask()));
  });
  return within_count;
}

ValueRange compute_value_range(std::span<const double> numbers) {
  Vector min_values = hn::Set(double_tag, HUGE_VAL), max_values = hn::Zero(double_tag), sum = hn::Zero(double_tag);
  for_each_vector(std::ssize(numbers), [&](auto lanes, int64_t i) RANKDIFF_STEP {
    const Vector number = lanes.load(double_tag, numbers.data(), i);
    min_values = hn::IfThenElse(lanes.get_mask(), hn::Min(min_values, number), min_values);
    max_values = hn::Max(max_values, number);
    sum = hn::Add(sum, number);
  });
  return {get_min_lane(min_values), get_max_lane(max_values), sum_lanes(sum)};
}

double sum_squared_deviations(std::span<const double> numbers, double mean) {
  Vector sum = hn::Zero(double_tag), other_sum = sum;
  for_each_vector(std::ssize(numbers), [&](auto lanes, int64_t i) RANKDIFF_STEP {
    const Vector number = lanes.load(double_tag, numbers.data(), i);
    const Vector deviation = hn::IfThenElseZero(lanes.get_mask(), hn::Sub(number, hn::Set(double_tag, mean)));
    // Alternates between two accumulators, so that no addition depends on the previous one.
    const Vector added = hn::MulAdd(deviation, deviation, other_sum);
    other_sum = sum;
    sum = added;
  });
  return sum_lanes(hn::Add(sum, other_sum));
}

int64_t count_above(std::span<const double> numbers, double threshold) {
  int64_t count = 0;
  for_each_vector(std::ssize(numbers), [&](auto lanes, int64_t i) RANKDIFF_STEP {
    const auto is_above = hn::Gt(lanes.load(double_tag, numbers.data(), i), hn::Set(double_tag, threshold));
    count += hn::CountTrue(double_tag, hn::And(is_above, lanes.get_mask()));
  });
  return count;
}

// Few numbers match, so this builds a bit mask for 64 numbers and copies the matches one by one. Highway's Compress is
// several times slower.
template <class Predicate>
HWY_INLINE int64_t copy_matching(std::span<const double> numbers, double* copies, Predicate predicate) {
  int64_t count = 0;
  const auto copy_group = [&](const double* group, int64_t size) RANKDIFF_STEP {
    uint64_t matches = 0;
    for_each_vector(size, [&](auto lanes, int64_t i) RANKDIFF_STEP {
      std::array<uint8_t, 8> bits{};
      hn::StoreMaskBits(double_tag, predicate(lanes.load(double_tag, group, i), lanes), bits.data());
      for (int64_t lane = 0; lane < get_lane_count(); lane += 8) matches |= uint64_t{bits[lane / 8]} << (i + lane);
    });
    for (; matches != 0; matches &= matches - 1) copies[count++] = group[std::countr_zero(matches)];
  };
  int64_t offset = 0;
  for (; offset + 64 <= std::ssize(numbers); offset += 64) copy_group(numbers.data() + offset, 64);
  copy_group(numbers.data() + offset, std::ssize(numbers) - offset);
  return count;
}

int64_t copy_between(std::span<const double> numbers, double lower_bound, double upper_bound, double* copies) {
  return copy_matching(numbers, copies, [&](Vector number, auto lanes) RANKDIFF_STEP {
    const auto is_inside =
        hn::And(hn::Ge(number, hn::Set(double_tag, lower_bound)), hn::Le(number, hn::Set(double_tag, upper_bound)));
    return hn::And(is_inside, lanes.get_mask());
  });
}

// Counts the numbers above each bound and subtracts, because the zero padding is never above a bound.
BracketCounts partition_by_bracket(std::span<const double> numbers, double lower_bound, double upper_bound,
                                   double* copies) {
  const Vector lower = hn::Set(double_tag, lower_bound), upper = hn::Set(double_tag, upper_bound);
  const Vector just_below_lower = hn::Set(double_tag, std::nextafter(lower_bound, 0));
  Vector at_least_lower = hn::Zero(double_tag), above_lower = at_least_lower, above_upper = at_least_lower;
  const auto increment_counts = [](Vector& counts, auto mask) RANKDIFF_STEP {
    counts = hn::IfThenElse(mask, hn::Add(counts, hn::Set(double_tag, 1)), counts);
  };
  const int64_t inside_count = copy_matching(numbers, copies, [&](Vector number, auto /*lanes*/) RANKDIFF_STEP {
    const auto is_above_lower = hn::Gt(number, lower);
    increment_counts(at_least_lower, hn::Gt(number, just_below_lower));
    increment_counts(above_lower, is_above_lower);
    increment_counts(above_upper, hn::Gt(number, upper));
    return hn::And(is_above_lower, hn::Lt(number, upper));
  });
  const auto count_remaining = [&](Vector counts) RANKDIFF_STEP {
    return std::ssize(numbers) - static_cast<int64_t>(sum_lanes(counts));
  };
  return {lower_bound > 0 ? count_remaining(at_least_lower) : 0, count_remaining(above_lower), inside_count,
          count_remaining(above_upper)};
}

}  // namespace
}  // namespace rankdiff::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankdiff::kernels {

HWY_EXPORT(compute_relative_errors);
HWY_EXPORT(compute_value_range);
HWY_EXPORT(sum_squared_deviations);
HWY_EXPORT(count_above);
HWY_EXPORT(copy_between);
HWY_EXPORT(partition_by_bracket);

int64_t compute_relative_errors(const double* golden, std::span<const double> errors, double rtol, double atol,
                                double* ratios) {
  return HWY_DYNAMIC_DISPATCH(compute_relative_errors)(golden, errors, rtol, atol, ratios);
}

ValueRange compute_value_range(std::span<const double> numbers) {
  return HWY_DYNAMIC_DISPATCH(compute_value_range)(numbers);
}

double sum_squared_deviations(std::span<const double> numbers, double mean) {
  return HWY_DYNAMIC_DISPATCH(sum_squared_deviations)(numbers, mean);
}

int64_t count_above(std::span<const double> numbers, double threshold) {
  return HWY_DYNAMIC_DISPATCH(count_above)(numbers, threshold);
}

int64_t copy_between(std::span<const double> numbers, double lower_bound, double upper_bound, double* copies) {
  return HWY_DYNAMIC_DISPATCH(copy_between)(numbers, lower_bound, upper_bound, copies);
}

BracketCounts partition_by_bracket(std::span<const double> numbers, double lower_bound, double upper_bound,
                                   double* copies) {
  return HWY_DYNAMIC_DISPATCH(partition_by_bracket)(numbers, lower_bound, upper_bound, copies);
}

}  // namespace rankdiff::kernels
#endif
