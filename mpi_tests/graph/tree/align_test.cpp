#include "rankdiff/graph/tree/align.hpp"

#include <gtest/gtest.h>

#include <random>

namespace rankdiff {
namespace {

// Two copies of one call sequence, each missing a random 20% of the calls. `origins` holds each item's index in the
// full sequence.
struct SubsampledSequences {
  std::array<std::vector<AlignmentItem>, 2> items;
  std::array<std::vector<size_t>, 2> origins;
  size_t common_count = 0;
};

SubsampledSequences create_subsampled_sequences(size_t length, unsigned seed, bool with_anchors) {
  std::mt19937 random(seed);
  SubsampledSequences sequences;
  for (size_t call = 0; call < length; ++call) {
    const AlignmentItem item = {random() % 6, with_anchors && call % 3 == 0 ? call + 1 : 0};
    int kept_count = 0;
    for (const int side : {0, 1}) {
      if (random() % 5 == 0) continue;
      sequences.items[side].push_back(item);
      sequences.origins[side].push_back(call);
      ++kept_count;
    }
    sequences.common_count += kept_count == 2;
  }
  return sequences;
}

size_t count_correct_pairs(const SubsampledSequences& sequences) {
  const auto is_correct = [&](size_t i, size_t j) { return sequences.origins[0][i] == sequences.origins[1][j]; };
  const auto pairs = align_sequences(sequences.items[0], sequences.items[1],
                                     [&](size_t i, size_t j) { return is_correct(i, j) ? 4 : 0; });
  size_t correct_count = 0;
  for (size_t k = 0; k < pairs.size(); ++k) {
    const auto [i, j] = pairs[k];
    EXPECT_EQ(sequences.items[0][i].key, sequences.items[1][j].key);
    EXPECT_TRUE(k == 0 || (pairs[k - 1].first < i && pairs[k - 1].second < j));
    correct_count += is_correct(i, j);
  }
  return correct_count;
}

TEST(Align, FindsPairsWithTwentyPercentMissingOnEachSide) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const SubsampledSequences sequences = create_subsampled_sequences(20 + 100 * seed, seed, seed % 2 == 0);
    EXPECT_GE(count_correct_pairs(sequences) * 100, sequences.common_count * 98) << "seed " << seed;
  }
}

TEST(Align, IgnoresOutOfOrderAnchor) {
  const std::vector<AlignmentItem> first = {{9, 9}, {1, 1}, {2, 2}, {3, 3}}, second = {{1, 1}, {2, 2}, {3, 3}, {9, 9}};
  const std::vector<std::pair<size_t, size_t>> expected = {{1, 0}, {2, 1}, {3, 2}};
  EXPECT_EQ(align_sequences(first, second, [](size_t, size_t) { return 0; }), expected);
}

TEST(Align, SkipsInsertionLongerThanWindow) {
  std::vector<AlignmentItem> first(1000, AlignmentItem{7}), second;
  for (uint64_t i = 0; i < 400; ++i) second.push_back({i % 5});
  first.append_range(second);
  EXPECT_EQ(align_sequences(first, second, [](size_t, size_t) { return 0; }).size(), second.size());
}

}  // namespace
}  // namespace rankdiff
