#include "rankdiff/tensor/error_block.hpp"

#include <cmath>

#include "rankdiff/tensor/kernels.hpp"
#include "rankdiff/tensor/widen.hpp"

namespace rankdiff {
namespace {

void read_patch_term(const Patch& patch, const TensorView& term, int64_t begin, int64_t count, double* values) {
  patch.for_each_row(begin, begin + count, [&](int64_t first_index, int64_t length) {
    widen_row(term, patch.get_address(first_index, term), length, values + (first_index - begin));
  });
}

void read_patch_side(const Patch& patch, const Patch::Side& side, int64_t begin, std::span<double> values,
                     double* scratch) {
  const int64_t count = std::ssize(values);
  if (side.terms.size() == 1 && side.scale == 1)
    return read_patch_term(patch, side.terms[0], begin, count, values.data());
  std::ranges::fill(values, 0);
  for (const TensorView& term : side.terms) {
    read_patch_term(patch, term, begin, count, scratch);
    kernels::add_scaled_values({scratch, values.size()}, side.scale, values.data());
  }
}

bool has_wide_integers(const Patch::Side& side) {
  return side.terms.size() == 1 && side.scale == 1 && exceeds_double_precision(side.terms[0].dtype);
}

}  // namespace

void NonFiniteCounts::add(const NonFiniteCounts& other) {
  shared += other.shared;
  target_only += other.target_only;
  golden_only += other.golden_only;
  first_unshared_index = std::min(first_unshared_index, other.first_unshared_index);
}

ErrorBlock::ErrorBlock(const Patch& patch, int target_side, int golden_side)
    : patch_(patch), target_side_(patch.sides[target_side]), golden_side_(patch.sides[golden_side]) {}

void ErrorBlock::load_block(int64_t begin, int64_t count) {
  begin_ = begin;
  count_ = finite_count_ = count;
  read_patch_side(patch_, target_side_, begin, std::span(target_).first(count), errors_.data());
  read_patch_side(patch_, golden_side_, begin, std::span(golden_).first(count), errors_.data());
  const bool all_finite =
      kernels::compute_absolute_errors(get_target_values(), get_golden_values(), std::span(errors_).first(count));
  if (has_wide_integers(target_side_) || has_wide_integers(golden_side_)) restore_integer_precision();
  if (!all_finite) drop_non_finite();
}

// Two different integers above 2^53 can convert to the same double, so add the rounding errors back.
void ErrorBlock::restore_integer_precision() {
  for (int64_t i = 0; i < count_; ++i) errors_[i] = target_[i] - golden_[i];
  for (const auto& [side, sign] : {std::pair(&target_side_, 1.0), std::pair(&golden_side_, -1.0)}) {
    if (!has_wide_integers(*side)) continue;
    const TensorView& term = side->terms[0];
    patch_.for_each_row(begin_, begin_ + count_, [&, factor = sign](int64_t first_index, int64_t length) {
      add_rounding_remainders(term, patch_.get_address(first_index, term), length, factor,
                              &errors_[first_index - begin_]);
    });
  }
  for (int64_t i = 0; i < count_; ++i) errors_[i] = std::abs(errors_[i]);
}

void ErrorBlock::drop_non_finite() {
  finite_count_ = 0;
  const int64_t unshared_before = non_finite_.count_unshared();
  for (int64_t i = 0; i < count_; ++i) {
    const double t = target_[i], g = golden_[i];
    if (std::isfinite(t) && std::isfinite(g)) {
      target_[finite_count_] = t;
      golden_[finite_count_] = g;
      errors_[finite_count_] = errors_[i];
      finite_offsets_[finite_count_++] = static_cast<int16_t>(i);
    } else if (t == g || (std::isnan(t) && std::isnan(g))) {
      ++non_finite_.shared;
    } else {
      if (non_finite_.count_unshared() == unshared_before) {
        non_finite_.first_unshared_index =
            std::min(non_finite_.first_unshared_index, patch_.get_flat_index(begin_ + i));
      }
      ++(std::isfinite(t) ? non_finite_.golden_only : non_finite_.target_only);
    }
  }
}

double get_value_at(PatchElement patch_element, int side_index) {
  double value = 0, scratch = 0;
  read_patch_side(*patch_element.patch, patch_element.patch->sides[side_index], patch_element.element_index,
                  {&value, 1}, &scratch);
  return value;
}

}  // namespace rankdiff
