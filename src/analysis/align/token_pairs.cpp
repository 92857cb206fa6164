#include "rankdiff/analysis/align/token_pairs.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <ranges>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

struct Token {
  int64_t id = 0;
  TokenRange::Location location;
  TokenArrival arrival = TokenArrival::first;
};

struct TokenSequence {
  std::vector<Token> tokens;
  size_t paired_count = 0;  // number of leading tokens that are paired

  std::span<const Token> get_unpaired_tokens() const { return std::span(tokens).subspan(paired_count); }
};

// Tokens of one row at consecutive positions.
struct SequenceFragment {
  std::vector<Token> tokens;
  int64_t position = -1;  // of the first token; -1 if unknown
  bool follows_padding = false;
};

std::vector<SequenceFragment> split_into_fragments(const TokenBatch& batch, int64_t call_index) {
  std::vector<SequenceFragment> fragments;
  for (int64_t row = 0; row < batch.rows; ++row) {
    const size_t first = fragments.size();
    for (int64_t i = 0, flat_index = row * batch.length; i < batch.length; ++i, ++flat_index) {
      if (!batch.is_padding.empty() && batch.is_padding[flat_index]) continue;
      const int64_t position = batch.positions.empty() ? -1 : batch.positions[flat_index];
      const bool begins_row = fragments.size() == first;
      if (begins_row || (position >= 0 && position - std::ssize(fragments.back().tokens) != fragments.back().position))
        fragments.push_back({{}, position, begins_row && i > 0});
      const TokenArrival arrival = fragments.size() == first + 1 ? TokenArrival::first : TokenArrival::packed;
      fragments.back().tokens.push_back({batch.ids[flat_index], {call_index, row, i}, arrival});
    }
  }
  return fragments;
}

// A fragment continues the earliest sequence that expects its position next. Positions may be unknown or faulty, so in
// a decode step a token may also continue the sequence at the same index in the previous call.
std::vector<TokenSequence> reconstruct_sequences(std::span<const TokenBatch> calls) {
  std::vector<TokenSequence> sequences;
  std::vector<int64_t> next_positions;  // by sequence: its next position
  std::map<int64_t, std::deque<size_t>> sequences_by_position;
  std::vector<size_t> previous_sequences;
  for (int64_t call_index = 0; call_index < std::ssize(calls); ++call_index) {
    std::vector<SequenceFragment> fragments = split_into_fragments(calls[call_index], call_index);
    const bool is_decode_step = calls[call_index].length == 1 && fragments.size() == previous_sequences.size();
    std::vector<size_t> current_sequences;
    for (SequenceFragment& fragment : fragments) {
      std::deque<size_t>& queue = sequences_by_position[fragment.position];
      while (!queue.empty() && next_positions[queue.front()] != fragment.position) queue.pop_front();
      size_t sequence_index = sequences.size();
      if (is_decode_step && fragment.position != 0 &&
          (queue.empty() || next_positions[previous_sequences[current_sequences.size()]] == fragment.position)) {
        sequence_index = previous_sequences[current_sequences.size()];
      } else if (!queue.empty() && !fragment.follows_padding) {
        sequence_index = queue.front();
      } else {
        sequences.emplace_back();
        next_positions.push_back(0);
      }
      std::vector<Token>& tokens = sequences[sequence_index].tokens;
      if (!tokens.empty())
        std::ranges::for_each(fragment.tokens, [](Token& candidate) { candidate.arrival = TokenArrival::decoded; });
      tokens.append_range(fragment.tokens);
      next_positions[sequence_index] = INT64_MIN;
      current_sequences.push_back(sequence_index);
    }
    for (size_t i = 0; i < current_sequences.size(); ++i) {
      const int64_t position = fragments[i].position;
      next_positions[current_sequences[i]] =
          position < 0 ? -1 : std::min(position, INT64_MAX / 2) + std::ssize(fragments[i].tokens);
      if (position >= 0) sequences_by_position[next_positions[current_sequences[i]]].push_back(current_sequences[i]);
    }
    previous_sequences = std::move(current_sequences);
  }
  return sequences;
}

class TokenPairer {
 public:
  explicit TokenPairer(const std::array<std::vector<TokenBatch>, 2>& calls)
      : sequences_{reconstruct_sequences(calls[0]), reconstruct_sequences(calls[1])} {}

  TokenPairs pair_all_sequences() {
    pair_by_token_ids(0, true);
    pair_by_token_ids(0, false);
    pair_by_token_ids(1, false);
    pair_remaining_in_order();
    for (const std::vector<TokenSequence>& side : sequences_) {
      for (const TokenSequence& sequence : side) {
        const auto unpaired = sequence.get_unpaired_tokens();
        const auto equals_last_token = [&](const Token& candidate) { return candidate.id == unpaired.back().id; };
        const bool is_trailing =
            sequence.paired_count > 0 && std::ranges::all_of(unpaired | std::views::drop(1), equals_last_token);
        (is_trailing ? pairs_.coverage.unmatched_trailing_count : pairs_.coverage.unmatched_count) +=
            std::ssize(unpaired);
      }
    }
    return std::move(pairs_);
  }

 private:
  // Searches for the other run's sequences at the start of each sequence of `side`, and again after each match: a row
  // may be packed without position ids, or may continue beyond the other run's last token.
  void pair_by_token_ids(size_t side, bool require_full_match) {
    FlatMap<uint64_t, std::vector<TokenSequence*>> by_ids;
    size_t max_length = 0;
    for (TokenSequence& candidate : sequences_[1 - side] | std::views::reverse) {
      if (candidate.paired_count > 0) continue;
      uint64_t hash = 0;
      for (const Token& token : candidate.tokens) hash = combine_hashes(hash, token.id);
      by_ids[hash].push_back(&candidate);
      max_length = std::max(max_length, candidate.tokens.size());
    }
    for (TokenSequence& sequence : sequences_[side]) {
      for (;;) {
        const auto unpaired = sequence.get_unpaired_tokens();
        std::vector<TokenSequence*>* found = nullptr;
        uint64_t hash = 0;
        for (size_t i = 0; i < std::min(unpaired.size(), max_length); ++i) {
          hash = combine_hashes(hash, unpaired[i].id);
          const auto entry = by_ids.find(hash);
          if (entry != by_ids.end() && !entry->second.empty() && (!require_full_match || i + 1 == unpaired.size()))
            found = &entry.value();
        }
        if (found == nullptr) break;
        side == 0 ? pair_sequences(sequence, *found->back()) : pair_sequences(*found->back(), sequence);
        found->pop_back();
      }
    }
  }

  void pair_remaining_in_order() {
    const auto is_unpaired = [](const TokenSequence& candidate) { return candidate.paired_count == 0; };
    auto target_sequence = sequences_[0].begin(), golden_sequence = sequences_[1].begin();
    while ((target_sequence = std::find_if(target_sequence, sequences_[0].end(), is_unpaired)) != sequences_[0].end() &&
           (golden_sequence = std::find_if(golden_sequence, sequences_[1].end(), is_unpaired)) != sequences_[1].end())
      pair_sequences(*target_sequence, *golden_sequence);
  }

  void pair_sequences(TokenSequence& target, TokenSequence& golden) {
    const auto target_tokens = target.get_unpaired_tokens(), golden_tokens = golden.get_unpaired_tokens();
    const TokenArrival min_arrival =
        target.paired_count + golden.paired_count > 0 ? TokenArrival::packed : TokenArrival::first;
    const size_t count = std::min(target_tokens.size(), golden_tokens.size());
    for (size_t i = 0; i < count; ++i) {
      const auto is_consecutive = [&](std::span<const Token> tokens) {
        const TokenRange::Location &last = tokens[i - 1].location, &next = tokens[i].location;
        return next.call_index == last.call_index && next.row == last.row && next.start == last.start + 1;
      };
      const auto arrival =
          static_cast<int64_t>(std::max({min_arrival, target_tokens[i].arrival, golden_tokens[i].arrival}));
      if (i == 0 || !is_consecutive(target_tokens) || !is_consecutive(golden_tokens))
        pairs_.ranges.push_back(
            {{target_tokens[i].location, golden_tokens[i].location}, 0, static_cast<int64_t>(i), arrival});
      ++pairs_.ranges.back().length;
    }
    target.paired_count += count;
    golden.paired_count += count;
  }

  std::array<std::vector<TokenSequence>, 2> sequences_;
  TokenPairs pairs_;
};

}  // namespace

TokenPairs pair_tokens(const std::array<std::vector<TokenBatch>, 2>& calls) {
  TokenPairs pairs = TokenPairer(calls).pair_all_sequences();
  int64_t paired_count = 0;
  for (const TokenRange& range : pairs.ranges) {
    paired_count += range.length;
    const auto& [target_location, golden_location] = range.locations;
    pairs.coverage.has_same_order &= target_location.call_index == golden_location.call_index &&
                                     target_location.row == golden_location.row &&
                                     target_location.start == golden_location.start;
    // With equal call counts, the statistics are compared call by call.
    if (calls[0].size() == calls[1].size() && target_location.call_index != golden_location.call_index)
      pairs.coverage.has_same_tokens = false;
  }
  for (const std::vector<TokenBatch>& side : calls) {
    int64_t token_count = 0;
    for (const TokenBatch& batch : side) token_count += std::ssize(batch.ids);
    pairs.coverage.has_same_tokens &= token_count == paired_count;
  }
  pairs.coverage.has_same_order &= pairs.coverage.has_same_tokens;
  return pairs;
}

Symbol intern_token_ranges(std::span<const TokenRange> ranges) {
  return intern_list({reinterpret_cast<const int64_t*>(ranges.data()), ranges.size_bytes() / sizeof(int64_t)});
}

std::span<const TokenRange> get_token_ranges(Symbol ranges) {
  const auto numbers = get_list(ranges);
  return {reinterpret_cast<const TokenRange*>(numbers.data()), numbers.size_bytes() / sizeof(TokenRange)};
}

}  // namespace rankdiff
