#pragma once

#include <array>
#include <span>
#include <vector>

#include "rankdiff/tensor/sketch.hpp"
#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

using RowSketch = std::array<float, sketch_width>;

// A tensor as a list of sketched rows. Shards of it can be joined, and partial sums added.
struct RowMatrix {
  static constexpr int32_t several_ranks = -1;

  Extents row_shape;  // the leading dimensions, which count the rows
  int64_t column_count = 1;
  std::vector<RowSketch> sketches;
  std::vector<float> squared_norms;  // by row; empty if unknown, as of a sum
  std::vector<int32_t> ranks;        // by row: the rank that alone holds it, or several_ranks

  int64_t get_row_count() const { return std::ssize(sketches); }
  bool has_norms() const { return squared_norms.size() == sketches.size(); }
};

// Estimates the dot product of two rows from their sketches.
inline double estimate_dot_product(const RowSketch& first, const RowSketch& second) {
  double sum = 0;
  for (int k = 0; k < sketch_width; ++k) sum += double{first[k]} * second[k];
  return sum / sketch_angle_count;
}

inline double estimate_squared_distance(const RowSketch& first, const RowSketch& second) {
  RowSketch difference;
  for (int k = 0; k < sketch_width; ++k) difference[k] = first[k] - second[k];
  return estimate_dot_product(difference, difference);
}

RowMatrix make_zero_rows(Extents row_shape, int64_t column_count);

// Adds the one-dimensional `elements`, which begin at the flat index `first_index` of the tensor, to its rows. Like the
// recorder, it counts masked elements (-inf, or below -1e30) as 0.
void add_elements(const TensorView& elements, int64_t first_index, RowMatrix& matrix);

// Adds `factor` times `term`, which has the same number of rows. The norms become unknown.
void add_rows(const RowMatrix& term, float factor, RowMatrix& sum);

void scale_rows(float factor, RowMatrix& matrix);

// Appends the columns of `right`, which has the same number of rows.
void append_columns(const RowMatrix& right, RowMatrix& left);

// Joins each `factor` consecutive rows into one. `factor` divides the number of rows.
RowMatrix merge_consecutive_rows(const RowMatrix& matrix, int64_t factor);

// How n shards cover a dimension.
enum class ShardOrder : uint8_t {
  contiguous,
  zigzag,  // shard r holds chunks r and 2n - 1 - r, as under context parallelism
  halves,  // shard r holds chunks r and n + r, as of a gated projection
};

// Concatenates `shards` along a dimension of their row shapes. Returns nothing if their shapes do not permit it.
std::optional<RowMatrix> concatenate_rows(std::span<const RowMatrix> shards, size_t dimension, ShardOrder order);

// For each row of `first`, the index of the nearest row of `second` that no other row took, or -1 if none is closer
// than `max_relative_distance` times the row's norm.
std::vector<int64_t> match_nearest_rows(std::span<const RowSketch> first, std::span<const RowSketch> second,
                                        double max_relative_distance);

}  // namespace rankdiff
