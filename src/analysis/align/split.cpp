#include "rankdiff/analysis/align/split.hpp"

#include <bit>
#include <boost/integer/common_factor_rt.hpp>

namespace rankdiff {
namespace {

using Wide = ExactSize::Wide;

Wide multiply_by_axes(Wide size, const AxisSizes& parts, AxisSet axes) {
  for (; axes != 0; axes &= axes - 1) size *= parts[std::countr_zero(axes)];
  return size;
}

ObservedSize get_observed_size(const ShardShape& shape, int dimension) {
  return {shape.sizes[dimension], {shape.parts[0], shape.parts[1], shape.parts[2], 1}};
}

std::vector<std::array<int, 3>> enumerate_axis_assignments(const ShardShape& shape) {
  std::vector<std::array<int, 3>> assignments = {{-1, -1, -1}};
  for (size_t axis = 0; axis < shape.parts.size(); ++axis) {
    if (shape.parts[axis] == 1) continue;
    std::vector<std::array<int, 3>> extended;
    for (std::array<int, 3> assignment : assignments) {
      for (assignment[axis] = 0; assignment[axis] < std::ssize(shape.sizes); ++assignment[axis])
        extended.push_back(assignment);
    }
    assignments = std::move(extended);
  }
  return assignments;
}

AxisSet get_axes_on_dimension(const std::array<int, 3>& dimensions, int dimension) {
  return (dimensions[0] == dimension ? 1U : 0U) | (dimensions[1] == dimension ? 2U : 0U) |
         (dimensions[2] == dimension ? 4U : 0U);
}

}  // namespace

bool has_same_global_size(const ObservedSize& first, Scaling first_scaling, const ObservedSize& second,
                          Scaling second_scaling) {
  return multiply_by_axes(multiply_by_axes(first.size, first.parts, first_scaling.divides), second.parts,
                          second_scaling.multiplies) ==
         multiply_by_axes(multiply_by_axes(second.size, second.parts, second_scaling.divides), first.parts,
                          first_scaling.multiplies);
}

ExactSize compute_size_under_layout(const ObservedSize& observed, Scaling scaling, const AxisSizes& parts) {
  const Wide numerator =
      multiply_by_axes(multiply_by_axes(observed.size, observed.parts, scaling.divides), parts, scaling.multiplies);
  const Wide denominator =
      multiply_by_axes(multiply_by_axes(1, observed.parts, scaling.multiplies), parts, scaling.divides);
  if (denominator == 1) return {numerator, 1};
  if (numerator % denominator == 0) return {numerator / denominator, 1};
  const Wide common_divisor = boost::integer::gcd(numerator, denominator);
  return {numerator / common_divisor, denominator / common_divisor};
}

std::vector<Splits> enumerate_splits(const ShardShape& first, const ShardShape& second) {
  constexpr size_t max_dimensions = 8;
  std::vector<Splits> found;
  const bool is_split = first.parts != ShardShape{}.parts || second.parts != ShardShape{}.parts;
  if (first.sizes.size() != second.sizes.size() || (is_split && first.sizes.size() > max_dimensions)) return found;
  const auto second_assignments = enumerate_axis_assignments(second);
  for (const auto& a : enumerate_axis_assignments(first)) {
    for (const auto& b : second_assignments) {
      bool fits = true;
      for (int d = 0; fits && d < std::ssize(first.sizes); ++d) {
        fits = has_same_global_size(get_observed_size(first, d), {get_axes_on_dimension(a, d)},
                                    get_observed_size(second, d), {get_axes_on_dimension(b, d)});
      }
      if (fits) found.push_back({a, b});
    }
  }
  return found;
}

}  // namespace rankdiff
