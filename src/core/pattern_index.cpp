#include "rankdiff/core/pattern_index.hpp"

#include <algorithm>
#include <tuple>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_ngram_length = sizeof(uint64_t);

// Calls visit(key) for each substring of `length` bytes in `text`. `key` is those bytes, packed into an integer.
template <class Visit>
void for_each_ngram(std::string_view text, size_t length, Visit&& visit) {
  if (length == 0) return visit(0);
  const uint64_t mask = UINT64_MAX >> 8 * (max_ngram_length - length);
  uint64_t key = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    key = (key << 8 | static_cast<unsigned char>(text[i])) & mask;
    if (i + 1 >= length) visit(key);
  }
}

// Calls visit(key, length) for each n-gram by which `pattern` can be indexed. There is at least one.
template <class Visit>
void for_each_pattern_ngram(std::string_view pattern, Visit&& visit) {
  for (const std::string_view part : split(pattern, '*')) {
    const size_t length = std::min(part.size(), max_ngram_length);
    for_each_ngram(part, length, [&](uint64_t key) { visit(key, length); });
  }
}

}  // namespace

PatternIndex::PatternIndex(const PatternIds& ids) : entries_(ids.begin(), ids.end()) {
  FlatMap<uint64_t, uint32_t> use_counts;
  for (const auto& entry : entries_)
    for_each_pattern_ngram(entry.first, [&](uint64_t key, size_t) { ++use_counts[key]; });
  for (uint32_t i = 0; i < entries_.size(); ++i) {
    uint64_t best_key = 0;
    size_t best_length = 0, min_use_count = SIZE_MAX;
    for_each_pattern_ngram(entries_[i].first, [&](uint64_t key, size_t length) {
      if (length > 0 && use_counts[key] <= min_use_count)
        std::tie(best_key, best_length, min_use_count) = std::tuple(key, length, use_counts[key]);
    });
    entries_by_ngram_[best_key].push_back(i);
    filter_[combine_hashes(best_key) % filter_bits] = true;
    if (!std::ranges::contains(ngram_lengths_, best_length)) ngram_lengths_.push_back(best_length);
  }
}

std::vector<uint32_t> PatternIndex::find_matching_ids(std::string_view text) const {
  std::vector<uint32_t> found;
  for (const size_t length : ngram_lengths_) {
    for_each_ngram(text, length, [&](uint64_t key) {
      if (!filter_[combine_hashes(key) % filter_bits]) return;
      const auto bucket = entries_by_ngram_.find(key);
      if (bucket == entries_by_ngram_.end()) return;
      for (const uint32_t i : bucket->second) {
        const auto& [pattern, ids] = entries_[i];
        if (matches_pattern(pattern, text)) found.append_range(ids);
      }
    });
  }
  return found;
}

}  // namespace rankdiff
