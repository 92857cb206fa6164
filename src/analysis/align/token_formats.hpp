#pragma once

#include <optional>

#include "rankdiff/analysis/align/token_pairs.hpp"
#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/tensor/sketch.hpp"

namespace rankdiff {

// The dimensions of a tensor that index a call's tokens.
enum class TokenFormat : uint8_t {
  rows_first,
  positions_first,
  flat_by_rows,
  flat_by_positions,
  heads_between,
  last_only
};

// Returns the formats that fit the shapes of all of one side's `micro_batches`, most likely first.
std::vector<TokenFormat> enumerate_token_formats(std::span<const Assembly> micro_batches, Symbol batches);

// Two tensors of equal shape, whose first dimension indexes the tokens that both runs have.
struct PairedTokens {
  std::array<Assembly, 2> sides;
  std::vector<TokenRange> ranges;
  // If either side was sketched, both `sides` are sketches of rows that have this many elements.
  int64_t sketched_columns = 0;
  double golden_norm = NAN;
  SketchBuffers buffers;
};

// Returns nullopt if the runs share no tokens, or if their feature dimensions differ.
std::optional<PairedTokens> gather_tokens(const TensorJob& job,
                                          const std::array<std::vector<Assembly>, 2>& micro_batches,
                                          std::array<TokenFormat, 2> formats);

// Pairs tokens by position when there are no token ids, treating each row of the batch as one sequence.
void pair_tokens_by_position(PairedTokens& tokens);

// Formats the element `index` of `tokens` as the target's row, column and feature indices: "[2, 5, 17] of call 0".
std::string format_token_index(const PairedTokens& tokens, const Extents& index);

// Stores the errors by token position and by TokenArrival in `outcome`.
void measure_tokens(const PairedTokens& tokens, bool are_logits, TensorOutcome& outcome);

}  // namespace rankdiff
