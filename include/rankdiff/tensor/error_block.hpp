#pragma once

#include <array>
#include <limits>
#include <span>
#include <utility>

#include "rankdiff/tensor/overlay.hpp"

namespace rankdiff {

// Counts of the elements that are NaN or infinite in the target or the golden tensor.
struct NonFiniteCounts {
  int64_t shared = 0;       // NaN on both sides, or infinite with the same sign
  int64_t target_only = 0;  // the target is not finite, and the golden value differs from it
  int64_t golden_only = 0;  // the golden value is not finite, and the target is finite
  int64_t first_unshared_index = std::numeric_limits<int64_t>::max();  // row-major

  int64_t count_unshared() const { return target_only + golden_only; }
  int64_t count_total() const { return shared + count_unshared(); }
  void add(const NonFiniteCounts& other);
};

// A range of a patch's target and golden elements, converted to contiguous doubles and small enough to stay in the L1
// cache. Non-finite elements are counted and then removed.
class ErrorBlock {
 public:
  static constexpr int64_t capacity = 1024;

  // Calls visit(block) for each block of the patch's elements [begin, end). Returns their non-finite counts.
  template <class Visit>
  static NonFiniteCounts for_each_block(const Patch& patch, int target_side, int golden_side, int64_t begin,
                                        int64_t end, Visit visit) {
    ErrorBlock block(patch, target_side, golden_side);
    for (; begin < end; begin += capacity) {
      block.load_block(begin, std::min(capacity, end - begin));
      if (block.finite_count_ > 0) visit(std::as_const(block));
    }
    return block.non_finite_;
  }

  const double* get_target_values() const { return target_.data(); }
  const double* get_golden_values() const { return golden_.data(); }
  // |target - golden|, exact for 64-bit integers too.
  std::span<const double> get_errors() const { return {errors_.data(), static_cast<size_t>(finite_count_)}; }
  // Maps the index `i` in the target, golden and error arrays to the element's index in the patch.
  int64_t get_element_index(int64_t i) const { return begin_ + (finite_count_ == count_ ? i : finite_offsets_[i]); }

 private:
  ErrorBlock(const Patch& patch, int target_side, int golden_side);
  void load_block(int64_t begin, int64_t count);
  void restore_integer_precision();
  void drop_non_finite();

  alignas(64) std::array<double, capacity> target_, golden_, errors_;
  std::array<int16_t, capacity> finite_offsets_;
  const Patch& patch_;
  const Patch::Side &target_side_, &golden_side_;
  int64_t begin_ = 0, count_ = 0, finite_count_ = 0;
  NonFiniteCounts non_finite_;
};

double get_value_at(PatchElement patch_element, int side_index);

}  // namespace rankdiff
