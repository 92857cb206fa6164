#pragma once

#include <array>
#include <vector>

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/align/token_pairs.hpp"
#include "rankdiff/analysis/measure/tensor_job.hpp"

namespace rankdiff {

// The run that is compared with the golden run (the target or the baseline), then the golden run.
using SidePair = std::array<Side, 2>;

// Returns the operand that `side`, which may be the baseline, has for `link`.
inline const Operand& get_operand(const Match& match, const Link& link, Side side) {
  return side == baseline_side ? match.baseline_operands[match.get_index(link)] : link.operands[side];
}

// The input of one model call. Both are 0 if the micro-batch has no such call.
struct BatchShape {
  int64_t sample_count = 0;
  int64_t length = 0;  // in tokens; 0 if the samples are not sequences of token ids
};

struct SampleIndex {
  int32_t micro_batch = 0;  // an index into Run::micro_batch_keys
  int32_t row = 0, column = 0;
};

struct TokenPair {
  std::array<SampleIndex, 2> indices;
  int32_t position = 0;  // in its sequence
  TokenArrival arrival = TokenArrival::first;
};

// Which sample of one run is which of the other, whatever their order, micro-batch and replica.
struct SamplePairs {
  std::array<std::vector<BatchShape>, 2> shapes;  // by micro-batch
  std::vector<TokenPair> tokens;                  // without padding
  // Empty unless each paired sample fills the same columns of one row in both runs.
  std::vector<std::array<SampleIndex, 2>> samples;
  // By micro-batch of the first run: the other run's micro-batch that holds its first sample, or -1.
  std::vector<int32_t> counterparts;
  bool is_in_order = false;  // each micro-batch holds the samples of its counterpart, in the same order
  bool has_padding = false;

  uint32_t data_link = no_link;  // the input that identifies the samples
  // In tokens if there are any, and otherwise in samples. Samples without an equal counterpart pair in their order.
  int64_t different_count = 0, unmatched_count = 0, unmatched_trailing_count = 0;
  std::array<int64_t, 2> sample_counts{}, duplicate_counts{};
};

// Pairs the samples that the outermost module call at `row` takes in each of the two runs.
SamplePairs pair_samples(const Match& match, int32_t row, SidePair sides, const DumpDirectories& directories);

}  // namespace rankdiff
