#include "rankdiff/report/replicas.hpp"

#include <algorithm>
#include <set>

#include "rankdiff/core/text.hpp"

namespace rankdiff {

ReplicaIndex::ReplicaIndex(const ResultFile& result) {
  Tables tables;
  result.read_table(ranks_table, tables);
  ranks_ = std::move(tables.ranks);
  std::erase_if(ranks_, [](const RankRow& row) { return row.side != target_side; });
  std::ranges::sort(ranks_, {}, &RankRow::rank);
}

const std::vector<int>& ReplicaIndex::get_replicas(Symbol ranks) {
  if (const auto cached_entry = cache_.find(ranks); cached_entry != cache_.end()) return cached_entry->second;
  std::set<int> replicas;
  for (const std::string_view range : split(get_text(ranks), ',')) {
    const auto first = parse_integer(range.substr(0, range.find('-')));
    const auto last = parse_integer(range.substr(range.find('-') + 1));
    if (!first || !last) continue;
    auto row = std::ranges::lower_bound(ranks_, *first, {}, &RankRow::rank);
    for (; row != ranks_.end() && row->rank <= *last; ++row) replicas.insert(row->dp);
  }
  return cache_[ranks] = {replicas.begin(), replicas.end()};
}

}  // namespace rankdiff
