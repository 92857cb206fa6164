#include "tensor/bfloat16_kernels.hpp"

#include <hwy/cache_control.h>

#include <bit>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/bfloat16_kernels.cpp"
#include <hwy/foreach_target.h>

#include "tensor/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankdiff::kernels::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> fp32_tag;
constexpr hn::Rebind<uint32_t, decltype(fp32_tag)> fp32_bits_tag;
constexpr hn::Rebind<uint16_t, decltype(fp32_tag)> bfloat16_bits_tag;
using FloatVector = hn::Vec<decltype(fp32_tag)>;

// Each lane rounds this many times per block, so a sum's relative error is below 1e-5, and typically about 1e-7.
constexpr int64_t vectors_per_block = 128;

HWY_INLINE FloatVector load_as_floats(const char* elements) {
  const auto bits = hn::LoadU(bfloat16_bits_tag, reinterpret_cast<const uint16_t*>(elements));
  return hn::BitCast(fp32_tag, hn::ShiftLeft<16>(hn::PromoteTo(fp32_bits_tag, bits)));
}

// Pads with zeros, which change none of the sums.
HWY_INLINE FloatVector load_padded_floats(const char* elements, int64_t count) {
  uint16_t padded[hn::MaxLanes(fp32_tag)] = {};
  std::memcpy(padded, elements, count * sizeof(uint16_t));
  return load_as_floats(reinterpret_cast<const char*>(padded));
}

HWY_INLINE int64_t get_float_lane_count() { return static_cast<int64_t>(hn::Lanes(fp32_tag)); }

// Calls step(t, g) for each vector of the elements [begin, end).
template <class Step>
HWY_INLINE void for_each_vector_pair(StoredRow target, StoredRow golden, int64_t begin, int64_t end, Step step) {
  int64_t i = begin;
  for (; i + get_float_lane_count() <= end; i += get_float_lane_count()) {
    hwy::Prefetch(target.data + 2 * i + target.prefetch_distance_bytes);
    hwy::Prefetch(golden.data + 2 * i + golden.prefetch_distance_bytes);
    step(load_as_floats(target.data + 2 * i), load_as_floats(golden.data + 2 * i));
  }
  if (i < end) step(load_padded_floats(target.data + 2 * i, end - i), load_padded_floats(golden.data + 2 * i, end - i));
}

HWY_INLINE double sum_float_lanes(FloatVector vector) { return hn::GetLane(hn::SumOfLanes(fp32_tag, vector)); }
HWY_INLINE double get_max_float_lane(FloatVector vector) { return hn::GetLane(hn::MaxOfLanes(fp32_tag, vector)); }

ErrorSums sum_block(StoredRow target, StoredRow golden, int64_t begin, int64_t end, float epsilon) {
  const FloatVector zero = hn::Zero(fp32_tag);
  FloatVector squared_error = zero, squared_target = zero, squared_golden = zero, dot_product = zero;
  FloatVector max_error = zero, max_ratio = zero, max_damped = zero, damped_sum = zero;
  FloatVector offsets = hn::Iota(fp32_tag, 0), worst_offsets = zero;
  int64_t one_thousandth_count = 0, five_thousandths_count = 0;
  const auto accumulate_vector = [&](FloatVector t, FloatVector g) RANKDIFF_STEP {
    const FloatVector d = hn::Abs(hn::Sub(t, g)), golden_magnitude = hn::Abs(g);
    squared_error = hn::MulAdd(d, d, squared_error);
    squared_target = hn::MulAdd(t, t, squared_target);
    squared_golden = hn::MulAdd(g, g, squared_golden);
    dot_product = hn::MulAdd(t, g, dot_product);

    worst_offsets = hn::IfThenElse(hn::Gt(d, max_error), offsets, worst_offsets);
    max_error = hn::Max(max_error, d);
    offsets = hn::Add(offsets, hn::Set(fp32_tag, static_cast<float>(get_float_lane_count())));

    const auto is_zero = hn::Eq(g, zero);
    const FloatVector ratio = hn::Div(d, hn::IfThenElse(is_zero, hn::Set(fp32_tag, epsilon), golden_magnitude));
    max_ratio = hn::Max(max_ratio, ratio);
    one_thousandth_count += hn::CountTrue(fp32_tag, hn::Ge(ratio, hn::Set(fp32_tag, 0.001F)));
    five_thousandths_count += hn::CountTrue(fp32_tag, hn::Ge(ratio, hn::Set(fp32_tag, 0.005F)));

    const FloatVector damped =
        hn::IfThenElse(is_zero, d, hn::Div(d, hn::Add(golden_magnitude, hn::Set(fp32_tag, 1e-7F))));
    max_damped = hn::Max(max_damped, damped);
    damped_sum = hn::Add(damped_sum, damped);
  };
  for_each_vector_pair(target, golden, begin, end, accumulate_vector);
  const auto is_worst = hn::Eq(max_error, hn::MaxOfLanes(fp32_tag, max_error));
  const FloatVector first_worst = hn::MinOfLanes(fp32_tag, hn::IfThenElse(is_worst, worst_offsets, offsets));
  return {.squared_error = sum_float_lanes(squared_error),
          .squared_target = sum_float_lanes(squared_target),
          .squared_golden = sum_float_lanes(squared_golden),
          .dot_product = sum_float_lanes(dot_product),
          .max_error = get_max_float_lane(max_error),
          .worst_index = begin + static_cast<int64_t>(hn::GetLane(first_worst)),
          .max_ratio = get_max_float_lane(max_ratio),
          .above_one_thousandth_count = one_thousandth_count,
          .above_five_thousandths_count = five_thousandths_count,
          .max_damped_ratio = get_max_float_lane(max_damped),
          .damped_ratio_sum = sum_float_lanes(damped_sum)};
}

ErrorSums sum_blocks(const StoredRow& target, const StoredRow& golden, int64_t count, float epsilon) {
  const int64_t block_length = vectors_per_block * get_float_lane_count();
  ErrorSums sums;
  for (int64_t begin = 0; begin < count; begin += block_length)
    sums.add(sum_block(target, golden, begin, std::min(begin + block_length, count), epsilon));
  return sums;
}

SquaredSums sum_squares(const StoredRow& target, const StoredRow& golden, int64_t count) {
  const int64_t block_length = vectors_per_block * get_float_lane_count();
  SquaredSums sums;
  for (int64_t begin = 0; begin < count; begin += block_length) {
    FloatVector squared_error = hn::Zero(fp32_tag), squared_golden = squared_error;
    for_each_vector_pair(target, golden, begin, std::min(begin + block_length, count),
                         [&](FloatVector t, FloatVector g) RANKDIFF_STEP {
                           const FloatVector d = hn::Sub(t, g);
                           squared_error = hn::MulAdd(d, d, squared_error);
                           squared_golden = hn::MulAdd(g, g, squared_golden);
                         });
    sums = {sums.squared_error + sum_float_lanes(squared_error), sums.squared_golden + sum_float_lanes(squared_golden)};
  }
  return sums;
}

}  // namespace
}  // namespace rankdiff::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankdiff::kernels {
namespace {

// A square that underflows in fp32 is below 2^-126. No row has enough of them to affect a sum of at least this size.
constexpr double min_safe_sum = 0x1p-70;

double get_bfloat16_element(const StoredRow& row, int64_t index) {
  uint16_t bits = 0;
  std::memcpy(&bits, row.data + 2 * index, sizeof bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace

HWY_EXPORT(sum_blocks);
HWY_EXPORT(sum_squares);

std::optional<ErrorSums> sum_bfloat16_errors(const StoredRow& target, const StoredRow& golden, int64_t count,
                                             double epsilon) {
  ErrorSums sums = HWY_DYNAMIC_DISPATCH(sum_blocks)(target, golden, count, static_cast<float>(epsilon));
  const double squares = sums.squared_error + sums.squared_target + sums.squared_golden;
  if (!std::isfinite(squares + sums.dot_product + sums.max_ratio)) return std::nullopt;
  if (std::min(sums.squared_target, sums.squared_golden) < min_safe_sum ||
      (sums.max_error > 0 && sums.squared_error < min_safe_sum))
    return std::nullopt;
  // fp32 rounds the difference of two numbers of very different magnitude, so recompute the maximum in double.
  sums.max_error =
      std::abs(get_bfloat16_element(target, sums.worst_index) - get_bfloat16_element(golden, sums.worst_index));
  return sums;
}

std::optional<SquaredSums> sum_bfloat16_squares(const StoredRow& target, const StoredRow& golden, int64_t count) {
  const SquaredSums sums = HWY_DYNAMIC_DISPATCH(sum_squares)(target, golden, count);
  if (!std::isfinite(sums.squared_error + sums.squared_golden) ||
      std::min(sums.squared_error, sums.squared_golden) < min_safe_sum)
    return std::nullopt;
  return sums;
}

}  // namespace rankdiff::kernels
#endif
