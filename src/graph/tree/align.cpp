// Unique anchors split the sequences into gaps, as in patience diff. Dynamic programming aligns each gap.
#include "rankdiff/graph/tree/align.hpp"

#include <algorithm>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

using IndexPair = std::pair<size_t, size_t>;

constexpr size_t window_size = 96;
constexpr size_t max_table_size = 4 * window_size * window_size;
constexpr int max_recursion_depth = 6;

struct Gap {
  size_t first_begin, first_end, second_begin, second_end;

  size_t get_first_size() const { return first_end - first_begin; }
  size_t get_second_size() const { return second_end - second_begin; }
};

// Given `pairs` sorted by their first index, returns the longest subsequence whose second index also increases.
std::vector<IndexPair> find_longest_increasing_pairs(const std::vector<IndexPair>& pairs) {
  std::vector<size_t> tails, predecessors(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto tail =
        std::ranges::lower_bound(tails, pairs[i].second, {}, [&](size_t index) { return pairs[index].second; });
    predecessors[i] = tail == tails.begin() ? i : tail[-1];
    if (tail == tails.end()) {
      tails.push_back(i);
    } else {
      *tail = i;
    }
  }
  std::vector<IndexPair> increasing(tails.size());
  for (size_t length = tails.size(), index = tails.empty() ? 0 : tails.back(); length > 0;
       index = predecessors[index]) {
    increasing[--length] = pairs[index];
  }
  return increasing;
}

class SequenceAligner {
 public:
  SequenceAligner(std::span<const AlignmentItem> first, std::span<const AlignmentItem> second, const Affinity& affinity)
      : first_(first), second_(second), affinity_(affinity) {}

  std::vector<IndexPair> compute_pairs() {
    split_at_anchors({0, first_.size(), 0, second_.size()}, 0);
    return std::move(pairs_);
  }

 private:
  std::vector<IndexPair> find_unique_anchors(const Gap& gap) const {
    constexpr size_t absent = SIZE_MAX, repeated = SIZE_MAX - 1;
    FlatMap<uint64_t, IndexPair> anchor_indices;
    anchor_indices.reserve(gap.get_first_size());
    for (size_t i = gap.first_begin; i < gap.first_end; ++i) {
      if (first_[i].anchor == 0) continue;
      const auto [entry, inserted] = anchor_indices.try_emplace(first_[i].anchor, i, absent);
      if (!inserted) entry.value().first = repeated;
    }
    for (size_t j = gap.second_begin; j < gap.second_end; ++j) {
      const auto entry = anchor_indices.find(second_[j].anchor);
      if (entry != anchor_indices.end()) entry.value().second = entry->second.second == absent ? j : repeated;
    }
    std::vector<IndexPair> unique_pairs;
    for (const auto& [anchor, pair] : anchor_indices) {
      if (pair.first < repeated && pair.second < repeated && first_[pair.first].key == second_[pair.second].key) {
        unique_pairs.push_back(pair);
      }
    }
    std::ranges::sort(unique_pairs);
    return find_longest_increasing_pairs(unique_pairs);
  }

  // Recurses into the gaps between anchors: an anchor that repeats in `gap` may be unique in a smaller gap.
  void split_at_anchors(Gap gap, int depth) {
    if (gap.get_first_size() == 0 || gap.get_second_size() == 0) return;
    const bool is_small = depth > 0 && gap.get_first_size() * gap.get_second_size() <= window_size;
    const std::vector<IndexPair> anchors =
        is_small || depth == max_recursion_depth ? std::vector<IndexPair>() : find_unique_anchors(gap);
    if (anchors.empty()) return align_in_windows(gap);
    for (const auto& [i, j] : anchors) {
      split_at_anchors({gap.first_begin, i, gap.second_begin, j}, depth + 1);
      pairs_.emplace_back(i, j);
      gap.first_begin = i + 1;
      gap.second_begin = j + 1;
    }
    split_at_anchors(gap, depth + 1);
  }

  // Aligns a long gap one window at a time, keeping only the first half of each window's pairs.
  void align_in_windows(Gap gap) {
    while (gap.get_first_size() * gap.get_second_size() > max_table_size) {
      const size_t rows = std::min(window_size, gap.get_first_size()),
                   columns = std::min(window_size, gap.get_second_size());
      const size_t previous_count = pairs_.size();
      align_gap({gap.first_begin, gap.first_begin + rows, gap.second_begin, gap.second_begin + columns});
      if (pairs_.size() == previous_count) {
        (gap.get_first_size() > gap.get_second_size() ? gap.first_begin : gap.second_begin) += window_size / 2;
        continue;
      }
      pairs_.resize(previous_count + (pairs_.size() - previous_count + 1) / 2);
      gap.first_begin = pairs_.back().first + 1;
      gap.second_begin = pairs_.back().second + 1;
    }
    align_gap(gap);
  }

  void align_gap(const Gap& gap) {
    const size_t width = gap.get_second_size() + 1;
    best_scores_.assign((gap.get_first_size() + 1) * width, 0);  // best score for each pair of suffixes
    const auto compute_gain = [&](size_t i, size_t j) {
      i += gap.first_begin;
      j += gap.second_begin;
      return first_[i].key == second_[j].key ? affinity_(i, j) - no_affinity : 0;
    };
    for (size_t i = gap.get_first_size(); i-- > 0;) {
      for (size_t j = gap.get_second_size(); j-- > 0;) {
        const size_t cell = i * width + j;
        best_scores_[cell] = std::max(
            {best_scores_[cell + 1], best_scores_[cell + width], best_scores_[cell + width + 1] + compute_gain(i, j)});
      }
    }
    for (size_t i = 0, j = 0; i < gap.get_first_size() && j < gap.get_second_size();) {
      const size_t cell = i * width + j;
      const int pair_gain = compute_gain(i, j);
      if (pair_gain > 0 && best_scores_[cell] == best_scores_[cell + width + 1] + pair_gain) {
        pairs_.emplace_back(gap.first_begin + i++, gap.second_begin + j++);
      } else if (best_scores_[cell] == best_scores_[cell + width]) {
        ++i;
      } else {
        ++j;
      }
    }
  }

  std::span<const AlignmentItem> first_, second_;
  const Affinity& affinity_;
  std::vector<IndexPair> pairs_;
  std::vector<int> best_scores_;
};

}  // namespace

std::vector<std::pair<size_t, size_t>> align_sequences(std::span<const AlignmentItem> first,
                                                       std::span<const AlignmentItem> second,
                                                       const Affinity& affinity) {
  return SequenceAligner(first, second, affinity).compute_pairs();
}

}  // namespace rankdiff
