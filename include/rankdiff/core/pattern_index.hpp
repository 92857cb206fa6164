#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {

// Finds which of thousands of patterns match a text. A matching text contains every substring of the pattern that has
// no `*`. So each pattern is indexed by its rarest such n-gram, and is tested only if the text contains that n-gram.
class PatternIndex {
 public:
  // Maps each pattern to the ids that find_matching_ids() returns for it.
  using PatternIds = std::map<std::string, std::vector<uint32_t>>;

  explicit PatternIndex(const PatternIds& ids);

  bool empty() const { return entries_.empty(); }
  // The ids of the patterns that match `text`: unordered, and possibly with duplicates.
  std::vector<uint32_t> find_matching_ids(std::string_view text) const;

 private:
  static constexpr size_t filter_bits = 1 << 17;

  std::vector<std::pair<std::string, std::vector<uint32_t>>> entries_;
  FlatMap<uint64_t, std::vector<uint32_t>> entries_by_ngram_;
  std::bitset<filter_bits> filter_;    // by n-gram hash; rejects most n-grams, so its branch predicts well
  std::vector<size_t> ngram_lengths_;  // the distinct lengths of the indexed n-grams
};

}  // namespace rankdiff
