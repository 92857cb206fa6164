#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "rankdiff/core/symbol.hpp"

namespace rankdiff {

// The input tokens of one model call, in row-major order.
struct TokenBatch {
  int64_t rows = 0, length = 0;
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;  // empty if they were not recorded
  std::vector<bool> is_padding;    // empty if no mask was recorded
};

// How a token entered the model: in the first sequence of a row, in a decode step that uses the KV cache, or packed
// after another sequence in its row.
enum class TokenArrival : uint8_t { first, decoded, packed };

// Tokens that are consecutive in one row of each run. All fields are int64_t, so that an array can be interned.
struct TokenRange {
  struct Location {
    int64_t call_index = 0, row = 0, start = 0;
  };
  std::array<Location, 2> locations;  // by side
  int64_t length = 0;
  int64_t position = 0;  // of the first token in its sequence
  int64_t arrival = 0;
};

struct TokenCoverage {
  // Counts of tokens that only one run has. Trailing tokens are a sequence's last token, which an inference engine
  // never feeds back, or padding that no mask marks. unmatched_count covers all others.
  int64_t unmatched_trailing_count = 0, unmatched_count = 0;
  // True if the pooled calls contain exactly the same tokens in both runs, so that their statistics are comparable.
  bool has_same_tokens = true;
  bool has_same_order = true;  // and each token also has the same call, row and column
};

struct TokenPairs {
  std::vector<TokenRange> ranges;
  TokenCoverage coverage;
};

// Reconstructs each run's sequences from its calls, and pairs them by their token ids. Sequences that remain unpaired
// in both runs are paired in order, so that the difference in the input data is reported.
TokenPairs pair_tokens(const std::array<std::vector<TokenBatch>, 2>& calls);

// All tensor jobs of a work item share its token ranges. As an interned list they are sent only once.
Symbol intern_token_ranges(std::span<const TokenRange> ranges);
std::span<const TokenRange> get_token_ranges(Symbol ranges);

}  // namespace rankdiff
