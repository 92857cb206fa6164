#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

// Infers which tensor dimension a parallel axis splits. Used to assemble shards, and by `rankdiff shapes`.
namespace rankdiff {

// Sizes of the parallel axes that may divide or multiply a dimension.
using AxisSizes = std::array<int64_t, 4>;

// Bit mask of parallel axes.
using AxisSet = unsigned;

inline bool has_axis(AxisSet axes, size_t axis) { return (axes >> axis & 1) != 0; }

// The axes by whose sizes a dimension's global size is divided and multiplied to give its size on one rank.
struct Scaling {
  AxisSet divides = 0, multiplies = 0;

  bool operator==(const Scaling&) const = default;
};

// A dimension's size on one rank under one layout. `size` times the product of `parts` must fit in 127 bits.
struct ObservedSize {
  int64_t size = 0;
  AxisSizes parts = {1, 1, 1, 1};
};

// A rational size, in lowest terms.
struct ExactSize {
  __extension__ using Wide = __int128;
  Wide numerator = 0, denominator = 1;

  bool operator==(const ExactSize&) const = default;
  bool is_integer() const { return denominator == 1; }
};

// True if `first` and `second` have the same global size under their scalings.
bool has_same_global_size(const ObservedSize& first, Scaling first_scaling, const ObservedSize& second,
                          Scaling second_scaling);

// Returns the size of `observed` under a layout with axis sizes `parts`. If all of them are 1, this is the global size.
ExactSize compute_size_under_layout(const ObservedSize& observed, Scaling scaling, const AxisSizes& parts);

struct ShardShape {
  std::vector<int64_t> sizes;
  std::array<int64_t, 3> parts = {1, 1, 1};
};

// By side and axis: the dimension that the axis splits, or -1 if the axis has size 1.
using Splits = std::array<std::array<int, 3>, 2>;

// Returns all splits under which `first` and `second` have the same global shape, lower dimensions first. There are
// several if sizes coincide.
std::vector<Splits> enumerate_splits(const ShardShape& first, const ShardShape& second);

}  // namespace rankdiff
