#include "rankdiff/tensor/widen.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/kernels.hpp"

namespace rankdiff {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

// Calls visit(i, element) for `count` elements along the last dimension of `view`.
template <class Stored, class Visit>
void for_each_stored_element(const TensorView& view, const char* first, int64_t count, Visit visit) {
  const int64_t step_bytes = view.strides.back() * static_cast<int64_t>(sizeof(Stored));
  for (int64_t i = 0; i < count; ++i) {
    std::array<char, sizeof(Stored)> bytes;
    std::memcpy(bytes.data(), first + i * step_bytes, sizeof(Stored));
    if (view.byte_swapped) std::ranges::reverse(bytes);
    visit(i, std::bit_cast<Stored>(bytes));
  }
}

template <class Stored>
void convert_elements(const TensorView& view, const char* first, int64_t count, double* values) {
  for_each_stored_element<Stored>(view, first, count,
                                  [&](int64_t i, Stored element) { values[i] = static_cast<double>(element); });
}

// Copies the elements into a contiguous buffer for the SIMD kernel, which holds the only decoder of the 16-bit formats.
template <class Bits>
void gather_and_widen(const TensorView& view, const char* first, int64_t count, double* values) {
  std::array<Bits, 256> gathered;
  const int64_t step_bytes = view.strides.back() * static_cast<int64_t>(sizeof(Bits));
  for (int64_t offset = 0; offset < count; offset += gathered.size()) {
    const int64_t batch_length = std::min(std::ssize(gathered), count - offset);
    for_each_stored_element<Bits>(view, first + offset * step_bytes, batch_length,
                                  [&](int64_t i, Bits bits) { gathered[i] = bits; });
    kernels::widen_to_doubles({view.dtype, reinterpret_cast<const char*>(gathered.data())}, batch_length,
                              values + offset);
  }
}

double decode_byte(DType dtype, int byte) {
  if (dtype == DType::boolean) return byte != 0 ? 1 : 0;
  if (dtype == DType::float8_e8m0fnu) return byte == 0xff ? not_a_number : std::ldexp(1.0, byte - 127);
  const bool has_four_exponent_bits = dtype == DType::float8_e4m3fn || dtype == DType::float8_e4m3fnuz;
  const bool has_unsigned_zero = dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz;
  const int magnitude = byte & 0x7f;
  const double sign = byte == magnitude ? 1 : -1;
  if (has_unsigned_zero && byte == 0x80) return not_a_number;
  if (dtype == DType::float8_e4m3fn && magnitude == 0x7f) return not_a_number;
  if (dtype == DType::float8_e5m2 && magnitude >= 0x7c) return magnitude == 0x7c ? sign * HUGE_VAL : not_a_number;
  const int fraction_bits = has_four_exponent_bits ? 3 : 2;
  const int bias = (has_four_exponent_bits ? 7 : 15) + (has_unsigned_zero ? 1 : 0);
  const int exponent = magnitude >> fraction_bits, leading_one = 1 << fraction_bits;
  const int significand = magnitude % leading_one + (exponent > 0 ? leading_one : 0);
  return sign * std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
}

template <DType dtype>
void decode_with_table(const TensorView& view, const char* first, int64_t count, double* values) {
  static const auto table = [] {
    std::array<double, 256> decoded;
    for (int byte = 0; byte < 256; ++byte) decoded[byte] = decode_byte(dtype, byte);
    return decoded;
  }();
  for_each_stored_element<uint8_t>(view, first, count, [&](int64_t i, uint8_t byte) { values[i] = table[byte]; });
}

auto select_widen_function(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::boolean: return decode_with_table<DType::boolean>;
    case DType::int8: return convert_elements<int8_t>;
    case DType::int16: return convert_elements<int16_t>;
    case DType::int32: return convert_elements<int32_t>;
    case DType::int64: return convert_elements<int64_t>;
    case DType::uint8: return convert_elements<uint8_t>;
    case DType::uint16: return convert_elements<uint16_t>;
    case DType::uint32: return convert_elements<uint32_t>;
    case DType::uint64: return convert_elements<uint64_t>;
    case DType::float8_e4m3fn: return decode_with_table<DType::float8_e4m3fn>;
    case DType::float8_e4m3fnuz: return decode_with_table<DType::float8_e4m3fnuz>;
    case DType::float8_e5m2: return decode_with_table<DType::float8_e5m2>;
    case DType::float8_e5m2fnuz: return decode_with_table<DType::float8_e5m2fnuz>;
    case DType::float8_e8m0fnu: return decode_with_table<DType::float8_e8m0fnu>;
    case DType::float16: case DType::bfloat16: return gather_and_widen<uint16_t>;
    case DType::hifloat32: case DType::float32: return convert_elements<float>;
    case DType::float64: return convert_elements<double>;
    default: fail("dtype {} cannot be converted to real numbers", get_name(dtype));
  }
  // clang-format on
}

template <class Integer>
void add_integer_remainders(const TensorView& view, const char* first, int64_t count, double factor,
                            double* remainders) {
  for_each_stored_element<Integer>(view, first, count, [&](int64_t i, Integer element) {
    // The high and the low part are both exact in a double, and so is the result of each step.
    const Integer low = element & 0xffff;
    const double rounding = static_cast<double>(element - low) - static_cast<double>(element);
    remainders[i] += factor * (rounding + static_cast<double>(low));
  });
}

}  // namespace

void widen_row(const TensorView& view, const char* first, int64_t count, double* values) {
  if (kernels::can_read_in_place(view))
    return kernels::widen_to_doubles(kernels::make_stored_row(view, first), count, values);
  select_widen_function(view.dtype)(view, first, count, values);
}

void add_rounding_remainders(const TensorView& view, const char* first, int64_t count, double factor,
                             double* remainders) {
  const auto add_typed_remainders =
      view.dtype == DType::int64 ? add_integer_remainders<int64_t> : add_integer_remainders<uint64_t>;
  add_typed_remainders(view, first, count, factor, remainders);
}

}  // namespace rankdiff
