#pragma once

#include <deque>

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/trace/rank_profile.hpp"

namespace rankdiff::test {

// Merges all micro-batches and the update of each of two runs, and links their slots.
class WholeStepMatch {
 public:
  // Each run is a pipeline, with one rank for each stage.
  WholeStepMatch(const std::vector<RankGraph>& target, const std::vector<RankGraph>& golden, const Rules& rules)
      : input{&rules} {
    for (const std::vector<RankGraph>* ranks : {&target, &golden}) {
      Layout& layout = layouts_.emplace_back();
      layout.rank_count = layout.pp = static_cast<int>(ranks->size());
      layout.finalize();
      std::vector<Slice>& slices = slices_.emplace_back();
      int micro_batch_count = 1;
      for (const RankGraph& rank : *ranks) {
        slices.append_range(rank.slices);
        micro_batch_count = std::max(micro_batch_count, build_rank_profile(rank, rules).micro_batch_count);
      }
      std::vector<MicroBatchKey> keys(micro_batch_count + 1, {0, after_micro_batches});
      for (int index = 0; index < micro_batch_count; ++index) keys[index].micro_batch = index;
      deduplicate_slices(slices, layout);
      input.runs.emplace_back(layout, keys, micro_batch_count, merge_slices(slices, keys, layout, rules, {}),
                              ranks->front().properties);
    }
    match = match_runs(input);
  }

  ComparisonInput input;
  Match match;

 private:
  std::deque<Layout> layouts_;
  std::deque<std::vector<Slice>> slices_;
};

}  // namespace rankdiff::test
