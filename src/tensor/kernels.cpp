#include "rankdiff/tensor/kernels.hpp"

#include <hwy/cache_control.h>

#include "tensor/bfloat16_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels.cpp"
#include <hwy/foreach_target.h>

#include "tensor/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankdiff::kernels::HWY_NAMESPACE {
namespace {

// Highway's own float16 promotion loses infinities and NaN on older instruction sets.
template <class Words>
HWY_INLINE auto decode_float16(Words bits) {
  const auto magnitude = hn::And(bits, hn::Set(uint32_tag, 0x7fff));
  const auto sign = hn::ShiftLeft<16>(hn::Xor(bits, magnitude));
  const auto shifted = hn::ShiftLeft<13>(magnitude);
  const auto normal = hn::BitCast(float_tag, hn::Add(shifted, hn::Set(uint32_tag, (127 - 15) << 23)));
  const auto special = hn::BitCast(float_tag, hn::Or(shifted, hn::Set(uint32_tag, 0x7f800000)));
  const auto subnormal = hn::MulSub(normal, hn::Set(float_tag, 2), hn::Set(float_tag, 0x1p-14F));
  auto value = hn::IfThenElse(hn::Lt(normal, hn::Set(float_tag, 0x1p-14F)), subnormal, normal);
  value = hn::IfThenElse(hn::Lt(normal, hn::Set(float_tag, 0x1p16F)), value, special);
  return hn::Or(value, hn::BitCast(float_tag, sign));
}

template <DType dtype, class Lanes>
HWY_INLINE Vector load_as_doubles(Lanes lanes, const StoredRow& row, int64_t index) {
  constexpr int64_t element_bytes = dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
  const char* elements = row.data;
  hwy::Prefetch(elements + row.prefetch_distance_bytes + index * element_bytes);
  if constexpr (dtype == DType::float64) {
    return lanes.load(double_tag, elements, index);
  } else if constexpr (dtype == DType::float32) {
    return hn::PromoteTo(double_tag, lanes.load(float_tag, elements, index));
  } else {
    const auto bits = hn::PromoteTo(uint32_tag, lanes.load(uint16_tag, elements, index));
    if constexpr (dtype == DType::float16) return hn::PromoteTo(double_tag, decode_float16(bits));
    return hn::PromoteTo(double_tag, hn::BitCast(float_tag, hn::ShiftLeft<16>(bits)));
  }
}

// Calls function(std::integral_constant<DType, dtype>), for a `dtype` that the kernels can read directly.
template <class Function>
HWY_INLINE auto dispatch_dtype(DType dtype, Function function) {
  if (dtype == DType::float32) return function(std::integral_constant<DType, DType::float32>());
  if (dtype == DType::bfloat16) return function(std::integral_constant<DType, DType::bfloat16>());
  if (dtype == DType::float16) return function(std::integral_constant<DType, DType::float16>());
  return function(std::integral_constant<DType, DType::float64>());
}

// Fast path for weights and inputs that are equal in both runs, where only the norm is needed. Returns the length, in
// elements, of the leading whole vectors that are equal and finite, and adds their squares to `squares`.
template <DType dtype>
HWY_INLINE int64_t skip_equal_prefix(StoredRow target, StoredRow golden, int64_t count, Vector& squares) {
  int64_t i = 0;
  for (; i + get_lane_count() <= count; i += get_lane_count()) {
    const Vector t = load_as_doubles<dtype>(FullLanes(), target, i), g = load_as_doubles<dtype>(FullLanes(), golden, i);
    if (!hn::AllTrue(double_tag, hn::Eq(hn::Sub(t, g), hn::Zero(double_tag)))) break;
    squares = hn::MulAdd(g, g, squares);
  }
  return i;
}

// Zero padding changes none of the sums, so the last vector needs no mask.
template <DType dtype, bool has_errors>
ErrorSums sum_typed_errors(StoredRow target, StoredRow golden, const double* errors, int64_t count,
                           RatioSettings ratio_settings) {
  const Vector zero = hn::Zero(double_tag);
  Vector squared_error = zero, squared_golden = zero;
  const int64_t equal_count = has_errors ? 0 : skip_equal_prefix<dtype>(target, golden, count, squared_golden);
  Vector squared_target = squared_golden, dot_product = squared_golden;
  Vector max_error = zero, max_ratio = hn::Set(double_tag, ratio_settings.known_max_ratio), max_damped = zero,
         damped_sum = zero;
  Vector indices = hn::Iota(double_tag, static_cast<double>(equal_count)), worst_indices = zero;
  int64_t one_thousandth_count = 0, five_thousandths_count = 0;
  for_each_vector(count - equal_count, [&](auto lanes, int64_t offset) RANKDIFF_STEP {
    const int64_t i = equal_count + offset;
    const Vector t = load_as_doubles<dtype>(lanes, target, i), g = load_as_doubles<dtype>(lanes, golden, i);
    const Vector d = has_errors ? lanes.load(double_tag, errors, i) : hn::Abs(hn::Sub(t, g));
    squared_error = hn::MulAdd(d, d, squared_error);
    squared_target = hn::MulAdd(t, t, squared_target);
    squared_golden = hn::MulAdd(g, g, squared_golden);
    dot_product = hn::MulAdd(t, g, dot_product);

    worst_indices = hn::IfThenElse(hn::Gt(d, max_error), indices, worst_indices);
    max_error = hn::Max(max_error, d);
    indices = hn::Add(indices, hn::Set(double_tag, static_cast<double>(get_lane_count())));

    const Vector golden_magnitude = hn::Abs(g);
    const auto is_zero = hn::Eq(g, zero);
    // Division is the slowest operation, and max_ratio needs one only when it increases.
    const Vector divisor = hn::IfThenElse(is_zero, hn::Set(double_tag, ratio_settings.epsilon), golden_magnitude);
    if (HWY_UNLIKELY(!hn::AllFalse(double_tag, hn::Gt(d, hn::Mul(max_ratio, divisor))))) {
      max_ratio = hn::MaxOfLanes(double_tag, hn::Max(max_ratio, hn::Div(d, divisor)));
    }
    one_thousandth_count += hn::CountTrue(double_tag, hn::Ge(hn::Mul(d, hn::Set(double_tag, 1000)), divisor));
    five_thousandths_count += hn::CountTrue(double_tag, hn::Ge(hn::Mul(d, hn::Set(double_tag, 200)), divisor));

    const Vector damped = hn::IfThenElse(is_zero, d, hn::Div(d, hn::Add(golden_magnitude, hn::Set(double_tag, 1e-7))));
    max_damped = hn::Max(max_damped, damped);
    damped_sum = hn::Add(damped_sum, damped);
  });
  const auto is_worst = hn::Eq(max_error, hn::MaxOfLanes(double_tag, max_error));
  const Vector candidates = hn::IfThenElse(is_worst, worst_indices, indices);
  return {.squared_error = sum_lanes(squared_error),
          .squared_target = sum_lanes(squared_target),
          .squared_golden = sum_lanes(squared_golden),
          .dot_product = sum_lanes(dot_product),
          .max_error = get_max_lane(max_error),
          .worst_index = static_cast<int64_t>(get_min_lane(candidates)),
          .max_ratio = hn::GetLane(max_ratio),
          .above_one_thousandth_count = one_thousandth_count,
          .above_five_thousandths_count = five_thousandths_count,
          .max_damped_ratio = get_max_lane(max_damped),
          .damped_ratio_sum = sum_lanes(damped_sum)};
}

void widen_to_doubles(const StoredRow& row, int64_t count, double* values) {
  dispatch_dtype(row.dtype, [=](auto dtype_constant) RANKDIFF_STEP {
    for_each_vector(count, [=](auto lanes, int64_t i) RANKDIFF_STEP {
      lanes.store(load_as_doubles<decltype(dtype_constant)::value>(lanes, row, i), values + i);
    });
  });
}

ErrorSums sum_stored_errors(const StoredRow& target, const StoredRow& golden, int64_t count,
                            RatioSettings ratio_settings) {
  return dispatch_dtype(target.dtype, [&](auto dtype_constant) RANKDIFF_STEP {
    return sum_typed_errors<decltype(dtype_constant)::value, false>(target, golden, nullptr, count, ratio_settings);
  });
}

SquaredSums sum_stored_squares(const StoredRow& target, const StoredRow& golden, int64_t count) {
  return dispatch_dtype(target.dtype, [&](auto dtype_constant) RANKDIFF_STEP {
    Vector squared_error = hn::Zero(double_tag), squared_golden = squared_error;
    for_each_vector(count, [&](auto lanes, int64_t i) RANKDIFF_STEP {
      const Vector g = load_as_doubles<decltype(dtype_constant)::value>(lanes, golden, i);
      const Vector d = hn::Sub(load_as_doubles<decltype(dtype_constant)::value>(lanes, target, i), g);
      squared_error = hn::MulAdd(d, d, squared_error);
      squared_golden = hn::MulAdd(g, g, squared_golden);
    });
    return SquaredSums{sum_lanes(squared_error), sum_lanes(squared_golden)};
  });
}

ErrorSums sum_errors(const double* target, const double* golden, std::span<const double> errors,
                     RatioSettings ratio_settings) {
  const auto make_row = [](const double* values) {
    return StoredRow{DType::float64, reinterpret_cast<const char*>(values)};
  };
  return sum_typed_errors<DType::float64, true>(make_row(target), make_row(golden), errors.data(), std::ssize(errors),
                                                ratio_settings);
}

bool compute_absolute_errors(const double* target, const double* golden, std::span<double> errors) {
  int64_t finite_count = 0;
  for_each_vector(std::ssize(errors), [&](auto lanes, int64_t i) RANKDIFF_STEP {
    const Vector d = hn::Abs(hn::Sub(lanes.load(double_tag, target, i), lanes.load(double_tag, golden, i)));
    lanes.store(d, errors.data() + i);
    finite_count += hn::CountTrue(double_tag, hn::And(hn::IsFinite(d), lanes.get_mask()));
  });
  return finite_count == std::ssize(errors);
}

void add_scaled_values(std::span<const double> values, double factor, double* sums) {
  for_each_vector(std::ssize(values), [=](auto lanes, int64_t i) RANKDIFF_STEP {
    const Vector value = lanes.load(double_tag, values.data(), i);
    lanes.store(hn::MulAdd(value, hn::Set(double_tag, factor), lanes.load(double_tag, sums, i)), sums + i);
  });
}

SmallValueCounts count_small_values(const double* golden, std::span<const double> errors, double small_threshold,
                                    double error_threshold) {
  SmallValueCounts counts;
  for_each_vector(std::ssize(errors), [&](auto lanes, int64_t i) RANKDIFF_STEP {
    const auto is_small = hn::Lt(hn::Abs(lanes.load(double_tag, golden, i)), hn::Set(double_tag, small_threshold));
    const auto is_wrong = hn::Gt(lanes.load(double_tag, errors.data(), i), hn::Set(double_tag, error_threshold));
    counts.small_count += hn::CountTrue(double_tag, hn::And(is_small, lanes.get_mask()));
    counts.wrong_count += hn::CountTrue(double_tag, hn::And(is_small, is_wrong));
  });
  return counts;
}

}  // namespace
}  // namespace rankdiff::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankdiff::kernels {

HWY_EXPORT(widen_to_doubles);
HWY_EXPORT(sum_stored_errors);
HWY_EXPORT(sum_stored_squares);
HWY_EXPORT(sum_errors);
HWY_EXPORT(compute_absolute_errors);
HWY_EXPORT(add_scaled_values);
HWY_EXPORT(count_small_values);

void ErrorSums::add(const ErrorSums& other) {
  squared_error += other.squared_error;
  squared_target += other.squared_target;
  squared_golden += other.squared_golden;
  dot_product += other.dot_product;
  if (other.max_error > max_error || (other.max_error == max_error && other.worst_index < worst_index)) {
    max_error = other.max_error;
    worst_index = other.worst_index;
  }
  max_ratio = std::max(max_ratio, other.max_ratio);
  above_one_thousandth_count += other.above_one_thousandth_count;
  above_five_thousandths_count += other.above_five_thousandths_count;
  max_damped_ratio = std::max(max_damped_ratio, other.max_damped_ratio);
  damped_ratio_sum += other.damped_ratio_sum;
}

bool can_read_in_place(const TensorView& view) {
  const DType dtype = view.dtype;
  return !view.byte_swapped && view.strides.back() == 1 &&
         (dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float64);
}

// Prefetches in software: the hardware prefetcher stops at page boundaries and cannot predict a shard's next row.
StoredRow make_stored_row(const TensorView& view, const char* first) {
  constexpr int64_t distance_bytes = 4096;
  const int64_t element_bytes = get_size_bytes(view.dtype), row_bytes = view.shape.back() * element_bytes;
  if (view.shape.size() == 1 || row_bytes > 4 * distance_bytes) return {view.dtype, first, distance_bytes};
  const int64_t rows_ahead = (distance_bytes + row_bytes - 1) / row_bytes;
  return {view.dtype, first, rows_ahead * view.strides.end()[-2] * element_bytes};
}

void widen_to_doubles(const StoredRow& row, int64_t count, double* values) {
  HWY_DYNAMIC_DISPATCH(widen_to_doubles)(row, count, values);
}

ErrorSums sum_stored_errors(const StoredRow& target, const StoredRow& golden, int64_t count,
                            RatioSettings ratio_settings) {
  if (target.dtype == DType::bfloat16) {
    if (const auto sums = sum_bfloat16_errors(target, golden, count, ratio_settings.epsilon)) return *sums;
  }
  return HWY_DYNAMIC_DISPATCH(sum_stored_errors)(target, golden, count, ratio_settings);
}

ErrorSums sum_errors(const double* target, const double* golden, std::span<const double> errors,
                     RatioSettings ratio_settings) {
  return HWY_DYNAMIC_DISPATCH(sum_errors)(target, golden, errors, ratio_settings);
}

SquaredSums sum_stored_squares(const StoredRow& target, const StoredRow& golden, int64_t count) {
  if (target.dtype == DType::bfloat16) {
    if (const auto sums = sum_bfloat16_squares(target, golden, count)) return *sums;
  }
  return HWY_DYNAMIC_DISPATCH(sum_stored_squares)(target, golden, count);
}

bool compute_absolute_errors(const double* target, const double* golden, std::span<double> errors) {
  return HWY_DYNAMIC_DISPATCH(compute_absolute_errors)(target, golden, errors);
}

void add_scaled_values(std::span<const double> values, double factor, double* sums) {
  HWY_DYNAMIC_DISPATCH(add_scaled_values)(values, factor, sums);
}

SmallValueCounts count_small_values(const double* golden, std::span<const double> errors, double small_threshold,
                                    double error_threshold) {
  return HWY_DYNAMIC_DISPATCH(count_small_values)(golden, errors, small_threshold, error_threshold);
}

}  // namespace rankdiff::kernels
#endif
