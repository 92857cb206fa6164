#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

namespace rankdiff {

struct AlignmentItem {
  uint64_t key = 0;     // only items with equal keys can be paired
  uint64_t anchor = 0;  // items whose anchor is unique in both sequences are paired first; 0 for none
};

// Scores the pair (index in the first sequence, index in the second). 0 means that only their keys are equal.
using Affinity = std::function<int(size_t, size_t)>;
inline constexpr int max_affinity = 8, no_affinity = -2;  // no_affinity forbids the pair

// Pairs the items of two sequences, preserving their order. Returns index pairs that increase in both sequences. Runs
// in near-linear time.
std::vector<std::pair<size_t, size_t>> align_sequences(std::span<const AlignmentItem> first,
                                                       std::span<const AlignmentItem> second, const Affinity& affinity);

}  // namespace rankdiff
