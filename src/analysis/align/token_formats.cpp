#include "analysis/align/token_formats.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "rankdiff/tensor/row_errors.hpp"

namespace rankdiff {
namespace {

using enum TokenFormat;

struct BatchShape {
  int64_t rows, length;
};

BatchShape get_batch_shape(Symbol batches, int64_t micro_batch_index) {
  return {get_list(batches)[2 * micro_batch_index], get_list(batches)[2 * micro_batch_index + 1]};
}

bool has_token_format(const Extents& shape, BatchShape batch, TokenFormat format) {
  // Position ids and rotary embeddings may have a single row that is broadcast over the batch.
  const auto has_dimensions = [&](size_t rows, size_t positions) {
    return shape.size() > std::max(rows, positions) && shape[positions] == batch.length &&
           (shape[rows] == batch.rows || shape[rows] == 1);
  };
  switch (format) {
    case rows_first:
      return has_dimensions(0, 1);
    case positions_first:
      return has_dimensions(1, 0);
    case flat_by_rows:
    case flat_by_positions:
      return !shape.empty() && shape[0] == batch.rows * batch.length;
    case heads_between:
      // Excludes attention masks and scores, whose last dimension also indexes tokens.
      return shape.size() == 4 && has_dimensions(0, 2) && shape[3] != batch.length;
    default:
      return shape.size() >= 2 && shape[0] == batch.rows && (shape.size() == 2 || shape[1] == 1);
  }
}

// Returns `length` tokens from `location`, with the token dimension first and all other dimensions of size 1 removed.
Assembly select_tokens(const Assembly& micro_batch, BatchShape batch, TokenFormat format, TokenRange::Location location,
                       int64_t length) {
  const int token_dimension = format == rows_first ? 1 : format == heads_between ? 2 : 0;
  Assembly part;
  if (format == flat_by_positions) {
    for (int64_t i = 0; i < length; ++i)
      append_assembly(part, narrow_dimension(micro_batch, 0, (location.start + i) * batch.rows + location.row, 1), 0);
  } else if (format == flat_by_rows || format == last_only) {
    part = narrow_dimension(micro_batch, 0,
                            format == last_only ? location.row : location.row * batch.length + location.start, length);
  } else {
    const int rows = format == positions_first ? 1 : 0;
    part = narrow_dimension(narrow_dimension(micro_batch, rows, location.row % micro_batch.shape[rows], 1),
                            token_dimension, location.start, length);
  }
  std::vector<int> kept_dimensions = {token_dimension};
  for (int d = 0; d < std::ssize(part.shape); ++d) {
    if (d != token_dimension && part.shape[d] != 1) kept_dimensions.push_back(d);
  }
  return select_dimensions(std::move(part), kept_dimensions);
}

// Shrinks `range` to the last token of its row, or to length 0 if it does not contain that token.
void keep_last_token(TokenRange& range, Side side, BatchShape batch) {
  const int64_t skipped = batch.length - 1 - range.locations[side].start;
  if (skipped >= range.length) {
    range.length = 0;
    return;
  }
  for (TokenRange::Location& location : range.locations) location.start += skipped;
  range.position += skipped;
  range.length = 1;
}

}  // namespace

std::vector<TokenFormat> enumerate_token_formats(std::span<const Assembly> micro_batches, Symbol batches) {
  std::vector<TokenFormat> formats;
  if (2 * micro_batches.size() != get_list(batches).size()) return formats;
  bool has_rows = false;
  for (int64_t micro_batch_index = 0; micro_batch_index < std::ssize(micro_batches); ++micro_batch_index)
    has_rows |= get_batch_shape(batches, micro_batch_index).rows > 1;
  for (const TokenFormat format :
       {rows_first, positions_first, flat_by_rows, flat_by_positions, heads_between, last_only}) {
    bool fits = format == last_only ? formats.empty() : format != flat_by_positions || has_rows;
    for (int64_t micro_batch_index = 0; fits && micro_batch_index < std::ssize(micro_batches); ++micro_batch_index)
      fits =
          has_token_format(micro_batches[micro_batch_index].shape, get_batch_shape(batches, micro_batch_index), format);
    if (fits) formats.push_back(format);
  }
  return formats;
}

std::optional<PairedTokens> gather_tokens(const TensorJob& job,
                                          const std::array<std::vector<Assembly>, 2>& micro_batches,
                                          std::array<TokenFormat, 2> formats) {
  PairedTokens tokens;
  for (TokenRange range : get_token_ranges(job.token_ranges)) {
    const auto get_side_batch = [&](Side side) {
      return get_batch_shape(job.sides[side].batch_shapes, range.locations[side].call_index);
    };
    for (const Side side : {target_side, golden_side}) {
      if (formats[side] == last_only) keep_last_token(range, side, get_side_batch(side));
    }
    if (range.length == 0) continue;
    for (const Side side : {target_side, golden_side}) {
      const TokenRange::Location& location = range.locations[side];
      if (!append_assembly(tokens.sides[side],
                           select_tokens(micro_batches[side][location.call_index], get_side_batch(side), formats[side],
                                         location, range.length),
                           0))
        return std::nullopt;
    }
    if (tokens.sides[target_side].shape != tokens.sides[golden_side].shape) return std::nullopt;
    tokens.ranges.push_back(range);
  }
  if (tokens.ranges.empty()) return std::nullopt;
  return tokens;
}

void pair_tokens_by_position(PairedTokens& tokens) {
  const std::array<Assembly, 2> full_tensors = std::exchange(tokens.sides, {});
  // The batch dimension is unknown, so the longer dimension is assumed to be the sequence.
  const Extents& shape = full_tensors[golden_side].shape;
  const TokenFormat format = shape[1] >= shape[0] ? rows_first : positions_first;
  const BatchShape batch = {std::min(shape[0], shape[1]), std::max(shape[0], shape[1])};
  for (int64_t row = 0; row < batch.rows; ++row) {
    for (const Side side : {target_side, golden_side})
      append_assembly(tokens.sides[side], select_tokens(full_tensors[side], batch, format, {0, row, 0}, batch.length),
                      0);
    tokens.ranges.push_back({.length = batch.length});
  }
}

std::string format_token_index(const PairedTokens& tokens, const Extents& index) {
  int64_t token = index[0];
  auto range = tokens.ranges.begin();
  for (; token >= range->length; ++range) token -= range->length;
  const TokenRange::Location& target_location = range->locations[target_side];
  Extents call_index = {target_location.row, target_location.start + token};
  call_index.insert(call_index.end(), index.begin() + 1, index.end());
  return fmt::format("{} of call {}", format_extents(call_index), target_location.call_index);
}

void measure_tokens(const PairedTokens& tokens, bool are_logits, TensorOutcome& outcome) {
  if (tokens.sides[golden_side].shape.size() != 2) return;
  const bool is_sketch = tokens.sketched_columns > 0;
  std::vector<RowError> rows =
      compute_row_errors(tokens.sides[target_side], tokens.sides[golden_side], are_logits && !is_sketch);
  // A sketch's 8 values estimate a row's norm too poorly, so the mean squared norm of all rows is used instead.
  for (RowError& row : is_sketch ? std::span(rows) : std::span<RowError>())
    row = {row.squared_error / sketch_angle_count,
           outcome.golden_norm * outcome.golden_norm / static_cast<double>(rows.size())};
  std::map<int64_t, RowError> by_position;
  std::array<RowError, 3> by_arrival;
  auto row = rows.begin();
  for (const TokenRange& range : tokens.ranges) {
    for (int64_t i = 0; i < range.length; ++i, ++row) {
      by_position[range.position + i].add(*row);
      by_arrival[range.arrival].add(*row);
    }
  }
  for (const auto& [position, error] : by_position)
    outcome.tokens.push_back(
        {static_cast<int32_t>(position), error.compute_relative_l2(), static_cast<float>(error.log_probability_gap)});
  for (size_t i = 0; i < by_arrival.size(); ++i)
    outcome.error_by_arrival[i] = by_arrival[i].squared_golden > 0 ? by_arrival[i].compute_relative_l2() : NAN;
}

}  // namespace rankdiff
