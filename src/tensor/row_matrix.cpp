#include "rankdiff/tensor/row_matrix.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "rankdiff/tensor/widen.hpp"

namespace rankdiff {
namespace {

constexpr double max_masked_value = -1e30;

void add_shifted_sketch(const RowSketch& sketch, const Sketch& rotation, RowSketch& sum) {
  Sketch wide, result;
  std::ranges::copy(sketch, wide.begin());
  std::ranges::copy(sum, result.begin());
  add_rotated_sketch(wide, rotation, result.data());
  std::ranges::copy(result, sum.begin());
}

// The sketches of the unit rows for the first `column_count` columns, cached for each thread.
std::span<const Sketch> get_column_rotations(int64_t column_count) {
  thread_local std::vector<Sketch> rotations;
  while (std::ssize(rotations) < column_count) rotations.push_back(get_column_rotation(std::ssize(rotations)));
  return rotations;
}

void append_row_range(const RowMatrix& source, int64_t first, int64_t count, RowMatrix& destination) {
  destination.sketches.append_range(std::span(source.sketches).subspan(first, count));
  destination.ranks.append_range(std::span(source.ranks).subspan(first, count));
  if (source.has_norms()) destination.squared_norms.append_range(std::span(source.squared_norms).subspan(first, count));
}

}  // namespace

RowMatrix make_zero_rows(Extents row_shape, int64_t column_count) {
  const auto row_count = static_cast<size_t>(count_elements(row_shape));
  return {std::move(row_shape), column_count, std::vector<RowSketch>(row_count), std::vector<float>(row_count),
          std::vector(row_count, RowMatrix::several_ranks)};
}

void add_elements(const TensorView& elements, int64_t first_index, RowMatrix& matrix) {
  std::vector<double> values(elements.shape[0]);
  widen_row(elements, elements.data, std::ssize(values), values.data());
  const std::span<const Sketch> rotations = get_column_rotations(matrix.column_count);
  for (int64_t index = 0; index < std::ssize(values);) {
    const int64_t row = (first_index + index) / matrix.column_count;
    Sketch sum{};
    double squared_norm = 0;
    for (int64_t column = (first_index + index) % matrix.column_count;
         column < matrix.column_count && index < std::ssize(values); ++column, ++index) {
      const double value = values[index] < max_masked_value ? 0 : values[index];
      for (int k = 0; k < sketch_width; ++k) sum[k] += value * rotations[column][k];
      squared_norm += value * value;
    }
    for (int k = 0; k < sketch_width; ++k) matrix.sketches[row][k] += static_cast<float>(sum[k]);
    if (matrix.has_norms()) matrix.squared_norms[row] += static_cast<float>(squared_norm);
  }
}

void add_rows(const RowMatrix& term, float factor, RowMatrix& sum) {
  for (size_t row = 0; row < sum.sketches.size(); ++row) {
    for (int k = 0; k < sketch_width; ++k) sum.sketches[row][k] += factor * term.sketches[row][k];
    if (sum.ranks[row] != term.ranks[row]) sum.ranks[row] = RowMatrix::several_ranks;
  }
  sum.squared_norms.clear();
}

void scale_rows(float factor, RowMatrix& matrix) {
  if (factor == 1) return;
  for (RowSketch& sketch : matrix.sketches) {
    for (float& component : sketch) component *= factor;
  }
  for (float& squared_norm : matrix.squared_norms) squared_norm *= factor * factor;
}

void append_columns(const RowMatrix& right, RowMatrix& left) {
  const Sketch rotation = get_column_rotation(left.column_count);
  if (!right.has_norms()) left.squared_norms.clear();
  for (size_t row = 0; row < left.sketches.size(); ++row) {
    add_shifted_sketch(right.sketches[row], rotation, left.sketches[row]);
    if (left.has_norms()) left.squared_norms[row] += right.squared_norms[row];
    if (left.ranks[row] != right.ranks[row]) left.ranks[row] = RowMatrix::several_ranks;
  }
  left.column_count += right.column_count;
}

RowMatrix merge_consecutive_rows(const RowMatrix& matrix, int64_t factor) {
  Extents row_shape = matrix.row_shape;
  if (!row_shape.empty() && row_shape.back() == factor) {
    row_shape.pop_back();
  } else {
    row_shape = {matrix.get_row_count() / factor};
  }
  RowMatrix merged = make_zero_rows(std::move(row_shape), matrix.column_count * factor);
  if (!matrix.has_norms()) merged.squared_norms.clear();
  for (int64_t part = 0; part < factor; ++part) {
    const Sketch rotation = get_column_rotation(part * matrix.column_count);
    for (int64_t row = 0; row < merged.get_row_count(); ++row) {
      const int64_t source = row * factor + part;
      add_shifted_sketch(matrix.sketches[source], rotation, merged.sketches[row]);
      if (matrix.has_norms()) merged.squared_norms[row] += matrix.squared_norms[source];
      merged.ranks[row] =
          part == 0 || merged.ranks[row] == matrix.ranks[source] ? matrix.ranks[source] : RowMatrix::several_ranks;
    }
  }
  return merged;
}

std::optional<RowMatrix> concatenate_rows(std::span<const RowMatrix> shards, size_t dimension, ShardOrder order) {
  RowMatrix whole{shards[0].row_shape, shards[0].column_count};
  if (dimension >= whole.row_shape.size()) return std::nullopt;
  const int64_t chunk_count = order == ShardOrder::contiguous ? 1 : 2;
  int64_t length = 0;
  for (const RowMatrix& shard : shards) {
    if (shard.row_shape.size() != whole.row_shape.size() || shard.column_count != whole.column_count)
      return std::nullopt;
    whole.row_shape[dimension] = shard.row_shape[dimension];
    if (shard.row_shape != whole.row_shape || shard.row_shape[dimension] % chunk_count != 0) return std::nullopt;
    length += shard.row_shape[dimension];
  }
  whole.row_shape[dimension] = length;
  const int64_t block_count = count_elements({whole.row_shape.begin(), whole.row_shape.begin() + dimension});
  for (int64_t block = 0; block < block_count; ++block) {
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      for (size_t i = 0; i < shards.size(); ++i) {
        const RowMatrix& shard = shards[order == ShardOrder::zigzag && chunk == 1 ? shards.size() - 1 - i : i];
        const int64_t row_count = shard.get_row_count() / (block_count * chunk_count);
        append_row_range(shard, (block * chunk_count + chunk) * row_count, row_count, whole);
      }
    }
  }
  if (!whole.has_norms()) whole.squared_norms.clear();
  return whole;
}

// The candidates are sorted by one component, so the search stops where that component alone is too far away.
std::vector<int64_t> match_nearest_rows(std::span<const RowSketch> first, std::span<const RowSketch> second,
                                        double max_relative_distance) {
  constexpr int64_t max_candidate_count = 4096;
  const auto get_key = [&](int64_t index) { return second[index][0]; };
  auto order = std::views::iota(int64_t{0}, std::ssize(second)) |
               std::views::filter([&](int64_t index) { return std::isfinite(get_key(index)); }) |
               std::ranges::to<std::vector>();
  std::ranges::stable_sort(order, {}, get_key);
  std::vector<int64_t> matches(first.size(), -1);
  std::vector<bool> is_taken(second.size());
  // Close pairs go first, so that a row without a counterpart does not take another row's.
  for (const double relative_distance :
       {max_relative_distance / 64, max_relative_distance / 4, max_relative_distance}) {
    for (const auto& [row, sketch] : std::views::enumerate(first)) {
      if (matches[row] >= 0 || !std::isfinite(sketch[0])) continue;
      double best = relative_distance * relative_distance * estimate_dot_product(sketch, sketch);
      const int64_t start = std::ranges::lower_bound(order, sketch[0], {}, get_key) - order.begin();
      for (const int direction : {1, -1}) {
        for (int64_t i = direction > 0 ? start : start - 1;
             i >= 0 && i < std::ssize(order) && std::abs(i - start) < max_candidate_count; i += direction) {
          const double gap = double{get_key(order[i])} - sketch[0];
          if (gap * gap / sketch_angle_count > best || (best == 0 && matches[row] >= 0)) break;
          const double distance = is_taken[order[i]] ? INFINITY : estimate_squared_distance(sketch, second[order[i]]);
          if (distance > best || (distance == best && matches[row] >= 0)) continue;
          best = distance;
          matches[row] = order[i];
        }
      }
      if (matches[row] >= 0) is_taken[matches[row]] = true;
    }
  }
  return matches;
}

}  // namespace rankdiff
