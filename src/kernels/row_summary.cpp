// The recorder's CPU kernel: one pass over a matrix gives each row's sketch and statistics. cpu_kernel.py loads it, and
// reference_kernel.py specifies the summary. The order of the sums depends only on the length of a row.
//
// pip compiles this file with whatever compiler a training image has, so it keeps to C++20 and GNU vector types.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "rankdiff/tensor/sketch_angles.hpp"

namespace rankdiff {
namespace {

constexpr double mask_threshold = -1e30;
constexpr int vector_size_bytes = 32;
// Blocks are added in double precision.
constexpr int block_vector_count = 128;
constexpr int prefetch_distance_bytes = 2 * block_vector_count * vector_size_bytes;

// The order of ELEMENT_DTYPES in cpu_kernel.py.
enum class ElementType : uint8_t { float64, float32, float16, bfloat16, int64, int32, int8, uint8 };
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class Element, int lane_count>
struct VectorType {
  // GCC ignores the attribute on an alias of a dependent type.
  typedef Element Type __attribute__((vector_size(sizeof(Element) * lane_count)));  // NOLINT(modernize-use-using)
};
template <class Element, int lane_count>
using Vector = typename VectorType<Element, lane_count>::Type;

template <class Real>
constexpr int lane_count_of = vector_size_bytes / sizeof(Real);
template <class Real>
using Lanes = Vector<Real, lane_count_of<Real>>;
template <class Real>
using Count = std::conditional_t<sizeof(Real) == sizeof(int32_t), int32_t, int64_t>;

template <class Element, int lane_count>
Vector<Element, lane_count> load_vector(const void* address) {
  Vector<Element, lane_count> vector;
  std::memcpy(&vector, address, sizeof(vector));
  return vector;
}

template <class Real, class Element>
Lanes<Real> load_lanes(const Element* elements) {
  constexpr int lane_count = lane_count_of<Real>;
  if constexpr (std::is_enum_v<Element>) {
    using Bits = Vector<uint32_t, lane_count>;
    using Floats = Vector<float, lane_count>;
    Bits bits = __builtin_convertvector(load_vector<uint16_t, lane_count>(elements), Bits) << 16;
    if constexpr (std::is_same_v<Element, Float16>) {
      // Rebias the exponent. A subnormal gets an implicit 1, which a subtraction removes, so flush-to-zero is harmless.
      const Bits magnitude = (bits & 0x7FFF0000) >> 3, normal = magnitude + (112 << 23);
      const Bits subnormal = __builtin_bit_cast(Bits, __builtin_bit_cast(Floats, normal + (1 << 23)) - 0x1p-14F);
      const Bits finite = magnitude < (1 << 23) ? subnormal : normal;
      bits = (bits & 0x80000000) | (magnitude >= (31 << 23) ? magnitude | 0x7F800000 : finite);
    }
    return __builtin_convertvector(__builtin_bit_cast(Floats, bits), Lanes<Real>);
  } else {
    return __builtin_convertvector(load_vector<Element, lane_count>(elements), Lanes<Real>);
  }
}

// The rotation of a column is the product of those of its block, of the block's center, of its vector's distance from
// that center, and of its lane. Two vectors at opposite distances have conjugate rotations, which halves the products.
template <class Real>
struct Basis {
  static constexpr int lane_count = lane_count_of<Real>, block_width = block_vector_count * lane_count;

  Basis() noexcept : block_rotation(get_column_rotation(block_width)) {
    for (int index = 0; index <= block_vector_count; ++index) {
      center_rotations[index] = get_column_rotation((index - 1) * lane_count / 2);
      const Sketch rotation = get_column_rotation(index * lane_count / 2);
      for (int k = 0; k < sketch_width; ++k) distance_rotations[index][k] = static_cast<Real>(rotation[k]);
    }
    for (int lane = 0; lane < lane_count; ++lane) {
      const Sketch rotation = get_column_rotation(lane);
      for (int k = 0; k < sketch_width; ++k) lane_rotations[k][lane] = static_cast<Real>(rotation[k]);
    }
  }

  Sketch block_rotation;
  Sketch center_rotations[block_vector_count + 1]{};                // By the number of whole vectors in the block.
  Real distance_rotations[block_vector_count + 1][sketch_width]{};  // By the distance in half vectors.
  Real lane_rotations[sketch_width][lane_count]{};
};

template <class Real>
const Basis<Real> basis;

// The sums of one block, by lane. The extrema skip NaN.
template <class Real, bool zeroes_masked>
struct BlockSums {
  Lanes<Real> sketch[sketch_width]{}, square_sum{}, sum{};
  Lanes<Real> max = Lanes<Real>{} - std::numeric_limits<Real>::infinity(), min = -max;
  Vector<Count<Real>, lane_count_of<Real>> masked_count{};

  void add_extrema(Lanes<Real> values) {
    max = values > max ? values : max;
    min = values < min ? values : min;
  }

  Lanes<Real> zero_masked(Lanes<Real> values) {
    if constexpr (!zeroes_masked) return values;
    const auto is_masked = values < static_cast<Real>(mask_threshold);
    masked_count -= is_masked;
    return is_masked ? Lanes<Real>{} : values;
  }

  // `left` and `right` are `distance` half vectors before and after the center.
  void add_pair(Lanes<Real> left, Lanes<Real> right, int distance) {
    left = zero_masked(left);
    right = zero_masked(right);
    square_sum += left * left + right * right;
    const Lanes<Real> even = right + left, odd = right - left;
    sum += even;
#pragma GCC unroll 8
    for (int k = 0; k < sketch_width; ++k)
      sketch[k] += (k < sketch_angle_count ? even : odd) * basis<Real>.distance_rotations[distance][k];
  }
};

template <class Real, bool zeroes_masked, class Element>
void scan_block(BlockSums<Real, zeroes_masked>& sums, const Element* elements, int length) {
  constexpr ptrdiff_t lane_count = lane_count_of<Real>;
  const int vector_count = length / lane_count, tail_length = length % lane_count;
  for (int index = 0; index < vector_count / 2; ++index) {
    __builtin_prefetch(reinterpret_cast<const char*>(elements + 2 * lane_count * index) + prefetch_distance_bytes);
    const Lanes<Real> left = load_lanes<Real>(elements + lane_count * index);
    const Lanes<Real> right = load_lanes<Real>(elements + lane_count * (vector_count - 1 - index));
    sums.add_extrema(left);
    sums.add_extrema(right);
    sums.add_pair(left, right, vector_count - 1 - 2 * index);
  }
  if (vector_count % 2 == 1) {
    const Lanes<Real> center = load_lanes<Real>(elements + lane_count * (vector_count / 2));
    sums.add_extrema(center);
    sums.add_pair(Lanes<Real>{}, center, 0);
  }
  if (tail_length > 0) {
    Element repeated[lane_count], padded[lane_count];
    for (int lane = 0; lane < lane_count; ++lane) {
      repeated[lane] = elements[lane_count * vector_count + (lane < tail_length ? lane : 0)];
      padded[lane] = lane < tail_length ? repeated[lane] : Element{};
    }
    sums.add_extrema(load_lanes<Real>(repeated));
    sums.add_pair(Lanes<Real>{}, load_lanes<Real>(padded), vector_count + 1);
  }
}

template <class Element, int lane_count, class Combine>
Element reduce_lanes(Vector<Element, lane_count> vector, Combine combine) {
  if constexpr (lane_count == 2) {
    return combine(vector[0], vector[1]);
  } else {
    Vector<Element, lane_count / 2> halves[2];
    std::memcpy(halves, &vector, sizeof(vector));
    return reduce_lanes<Element, lane_count / 2>(combine(halves[0], halves[1]), combine);
  }
}

struct RowSums {
  Sketch sketch{};
  double square_sum = 0, sum = 0;
  double max = -std::numeric_limits<double>::infinity(), min = std::numeric_limits<double>::infinity();
  int64_t masked_count = 0;
};

// `rotation` is that of the block's first column.
template <class Real, bool zeroes_masked>
void add_block(RowSums& row, const BlockSums<Real, zeroes_masked>& block, int length, const Sketch& rotation) {
  constexpr int lane_count = lane_count_of<Real>;
  constexpr auto add = [](auto left, auto right) { return left + right; };
  row.masked_count += reduce_lanes<Count<Real>, lane_count>(block.masked_count, add);
  row.square_sum += reduce_lanes<Real, lane_count>(block.square_sum, add);
  row.sum += reduce_lanes<Real, lane_count>(block.sum, add);
  Sketch centered, sketch{};
#pragma GCC unroll 4
  for (int real = 0; real < sketch_angle_count; ++real) {
    const int imaginary = sketch_angle_count + real;
    const Lanes<Real> cosines = load_lanes<Real>(basis<Real>.lane_rotations[real]);
    const Lanes<Real> sines = load_lanes<Real>(basis<Real>.lane_rotations[imaginary]);
    const Lanes<Real> x = block.sketch[real], y = block.sketch[imaginary];
    centered[real] = reduce_lanes<Real, lane_count>(x * cosines - y * sines, add);
    centered[imaginary] = reduce_lanes<Real, lane_count>(x * sines + y * cosines, add);
  }
  add_rotated_sketch(centered, basis<Real>.center_rotations[length / lane_count], sketch.data());
  add_rotated_sketch(sketch, rotation, row.sketch.data());
}

template <class Real, class Element>
RowSums scan_row(const Element* elements, int64_t column_count) {
  constexpr int lane_count = lane_count_of<Real>, block_width = Basis<Real>::block_width;
  constexpr auto select_max = [](auto left, auto right) { return left > right ? left : right; };
  constexpr auto select_min = [](auto left, auto right) { return left < right ? left : right; };
  RowSums row;
  Sketch rotation = {1, 1, 1, 1};
  for (int64_t column = 0; column < column_count; column += block_width) {
    const int length = static_cast<int>(std::min<int64_t>(block_width, column_count - column));
    BlockSums<Real, false> block;
    scan_block(block, elements + column, length);
    const Real min = reduce_lanes<Real, lane_count>(block.min, select_min);
    row.min = std::min<double>(row.min, min);
    row.max = std::max<double>(row.max, reduce_lanes<Real, lane_count>(block.max, select_max));
    // Only masks have masked elements, so the first scan has no instructions for them.
    if (min < static_cast<Real>(mask_threshold)) [[unlikely]] {
      BlockSums<Real, true> masked_block;
      scan_block(masked_block, elements + column, length);
      add_block(row, masked_block, length, rotation);
    } else {
      add_block(row, block, length, rotation);
    }
    add_rotated_sketch(std::exchange(rotation, {}), basis<Real>.block_rotation, rotation.data());
  }
  // A sum of squares is NaN exactly if an element is.
  if (std::isnan(row.square_sum)) row.max = row.min = std::numeric_limits<double>::quiet_NaN();
  return row;
}

struct Matrix {
  const void* data;
  int64_t row_count, column_count, row_stride;
};

template <class Element, class Real>
void summarize_matrix(const Matrix& matrix, Real* summary) {
  const int64_t row_count = matrix.row_count;
  for (int64_t index = 0; index < row_count; ++index) {
    const RowSums row =
        scan_row<Real>(static_cast<const Element*>(matrix.data) + index * matrix.row_stride, matrix.column_count);
    for (int k = 0; k < sketch_width; ++k) summary[index * sketch_width + k] = static_cast<Real>(row.sketch[k]);
    Real* statistics = summary + sketch_width * row_count + index;
    statistics[0] = static_cast<Real>(row.square_sum);
    statistics[row_count] = static_cast<Real>(row.sum);
    statistics[2 * row_count] = static_cast<Real>(row.max);
    statistics[3 * row_count] = static_cast<Real>(row.min);
    statistics[4 * row_count] = __builtin_bit_cast(Real, static_cast<Count<Real>>(row.masked_count));
  }
}

template <class Real>
void dispatch_element_type(ElementType type, const Matrix& matrix, Real* summary) {
  switch (type) {
    case ElementType::float64:
      return summarize_matrix<double>(matrix, summary);
    case ElementType::float32:
      return summarize_matrix<float>(matrix, summary);
    case ElementType::float16:
      return summarize_matrix<Float16>(matrix, summary);
    case ElementType::bfloat16:
      return summarize_matrix<BFloat16>(matrix, summary);
    case ElementType::int64:
      return summarize_matrix<int64_t>(matrix, summary);
    case ElementType::int32:
      return summarize_matrix<int32_t>(matrix, summary);
    case ElementType::int8:
      return summarize_matrix<int8_t>(matrix, summary);
    case ElementType::uint8:
      return summarize_matrix<uint8_t>(matrix, summary);
  }
}

[[gnu::flatten]] void summarize_portably(ElementType type, bool is_double, const Matrix& matrix, void* summary) {
  if (is_double) return dispatch_element_type(type, matrix, static_cast<double*>(summary));
  dispatch_element_type(type, matrix, static_cast<float*>(summary));
}

#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2,fma")]] void summarize_with_avx2(ElementType type, bool is_double,
                                                                   const Matrix& matrix, void* summary) {
  summarize_portably(type, is_double, matrix, summary);
}
#endif

}  // namespace
}  // namespace rankdiff

// Writes the summary, in double precision if `is_double`. `row_stride` counts elements. The suffix is the version of
// this interface, so that the library of an earlier build is not called with other arguments.
extern "C" [[gnu::visibility("default")]] void rankdiff_summarize_rows_v1(int element_type, int is_double,
                                                                          const void* data, int64_t row_count,
                                                                          int64_t column_count, int64_t row_stride,
                                                                          void* summary) {
  const auto type = static_cast<rankdiff::ElementType>(element_type);
  const rankdiff::Matrix matrix{data, row_count, column_count, row_stride};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return rankdiff::summarize_with_avx2(type, is_double != 0, matrix, summary);
#endif
  rankdiff::summarize_portably(type, is_double != 0, matrix, summary);
}
