#include "rankdiff/tensor/bitwise_equality.hpp"

#include <array>
#include <cstring>

#include "rankdiff/tensor/reduce_patch.hpp"

namespace rankdiff {
namespace {

struct EqualityResult {
  bool is_equal = true;

  void add(const EqualityResult& other) { is_equal = is_equal && other.is_equal; }
};

bool is_row_bitwise_equal(const Patch& patch, int64_t first_index, int64_t count) {
  const TensorView &left = patch.sides[0].terms[0], &right = patch.sides[1].terms[0];
  const char *left_row = patch.get_address(first_index, left), *right_row = patch.get_address(first_index, right);
  const int64_t element_bytes = get_size_bytes(left.dtype), left_stride = left.strides.back(),
                right_stride = right.strides.back();
  const bool has_same_byte_order = left.byte_swapped == right.byte_swapped;
  if (has_same_byte_order && left_stride == 1 && right_stride == 1)
    return std::memcmp(left_row, right_row, count * element_bytes) == 0;
  for (int64_t i = 0; i < count; ++i) {
    const std::string_view a(left_row + i * left_stride * element_bytes, element_bytes),
        b(right_row + i * right_stride * element_bytes, element_bytes);
    if (has_same_byte_order ? a != b : !std::equal(a.begin(), a.end(), b.rbegin())) return false;
  }
  return true;
}

}  // namespace

bool is_bitwise_equal(const TensorView& first, const TensorView& second) {
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  const Assembly left = make_assembly(first), right = make_assembly(second);
  return std::ranges::all_of(make_overlay(std::array{&left, &right}).patches, [](const Patch& patch) {
    const auto compare_range = [&](int64_t begin, int64_t end) {
      EqualityResult result;
      patch.for_each_row(begin, end, [&](int64_t first_index, int64_t count) {
        result.is_equal = result.is_equal && is_row_bitwise_equal(patch, first_index, count);
      });
      return result;
    };
    return reduce_patch<EqualityResult>(patch, compare_range).is_equal;
  });
}

}  // namespace rankdiff
