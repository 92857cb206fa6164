#include "rankdiff/analysis/align/token_pairs.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace rankdiff {
namespace {

using Sequences = std::vector<std::vector<int64_t>>;

TokenBatch create_packed_batch(const Sequences& sequences, bool with_positions) {
  TokenBatch batch{1};
  for (const auto& sequence : sequences) {
    for (int64_t i = 0; i < std::ssize(sequence); ++i, ++batch.length) {
      batch.ids.push_back(sequence[i]);
      if (with_positions) batch.positions.push_back(i);
    }
  }
  return batch;
}

// Returns a prefill call with left-padded prompts, followed by `decode_steps` calls of one token per row.
std::vector<TokenBatch> create_inference_calls(const Sequences& sequences, int64_t decode_steps) {
  const auto max_length = static_cast<int64_t>(std::ranges::max(sequences, {}, &Sequences::value_type::size).size());
  std::vector<TokenBatch> calls(1 + decode_steps, {std::ssize(sequences), 1});
  calls[0].length = max_length - decode_steps;
  for (const auto& sequence : sequences) {
    for (int64_t column = 0, position = std::ssize(sequence) - max_length; column < max_length; ++column, ++position) {
      TokenBatch& call = calls[std::max<int64_t>(0, column - calls[0].length + 1)];
      call.ids.push_back(position < 0 ? 0 : sequence[position]);
      call.positions.push_back(std::max<int64_t>(position, 0));
      call.is_padding.push_back(position < 0);
    }
  }
  return calls;
}

TEST(TokenPairs, PairsEveryDecodedTokenWithShuffledPackedRows) {
  std::mt19937 random(1);
  for (int iteration = 0; iteration < 200; ++iteration) {
    const int64_t decode_steps = iteration % 4;
    Sequences sequences(1 + random() % 6);
    int64_t tokens = 0;
    for (auto& sequence : sequences) {
      sequence.resize(decode_steps + 1 + random() % 7);
      for (int64_t& id : sequence) id = ++tokens;
    }
    const std::vector<TokenBatch> engine = create_inference_calls(sequences, decode_steps);
    std::ranges::shuffle(sequences, random);
    const std::array calls = {engine, std::vector{create_packed_batch(sequences, iteration % 3 == 0)}};
    const TokenPairs pairs = pair_tokens(calls);
    std::set<int64_t> paired;
    for (const TokenRange& range : pairs.ranges) {
      for (int64_t i = 0; i < range.length; ++i) {
        const auto get_token_id = [&](int side) {
          const auto& [call_index, row, start] = range.locations[side];
          return calls[side][call_index].ids[row * calls[side][call_index].length + start + i];
        };
        ASSERT_EQ(get_token_id(0), get_token_id(1));
        paired.insert(get_token_id(0));
      }
    }
    ASSERT_EQ(std::ssize(paired), tokens);
    ASSERT_EQ(pairs.coverage.unmatched_count + pairs.coverage.unmatched_trailing_count, 0);
  }
}

TEST(TokenPairs, CountsLastTokenAsTrailingAndLongerTailAsUnmatched) {
  const auto compute_coverage = [](const Sequences& longer) {
    return pair_tokens(
               {std::vector{create_packed_batch({{1, 2, 3}}, true)}, std::vector{create_packed_batch(longer, true)}})
        .coverage;
  };
  EXPECT_EQ(compute_coverage({{1, 2, 3, 4}}).unmatched_trailing_count, 1);
  EXPECT_EQ(compute_coverage({{1, 2, 3, 4, 5, 6}}).unmatched_count, 3);
  EXPECT_EQ(compute_coverage({{1, 2, 3}, {7}}).unmatched_count, 1);
}

}  // namespace
}  // namespace rankdiff
