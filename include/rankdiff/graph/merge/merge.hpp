#pragma once

#include <vector>

#include "rankdiff/graph/tree/merged_graph.hpp"
#include "rankdiff/trace/layout.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {

// Identifies one micro-batch of one data-parallel replica.
struct MicroBatchKey {
  int32_t replica = 0, micro_batch = 0;

  auto operator<=>(const MicroBatchKey&) const = default;
};

// Combines the slices of ranks that made identical calls into one slice. Loaders call this before sending, and
// coordinators call it again. The result does not depend on how the ranks were assigned to loaders.
void deduplicate_slices(std::vector<Slice>& slices, const Layout& layout);

// The other run of a comparison. It is used to infer how many layers this run's missing stages hold.
struct OtherRun {
  std::span<const Slice> slices;
  const Layout* layout = nullptr;
  bool has_equal_layout = true;
};

// Merges deduplicated `slices`, which must outlive the returned graph. If the two runs' layouts differ, a stage whose
// global layer indices cannot be determined is left out.
MergedGraph merge_slices(const std::vector<Slice>& slices, const std::vector<MicroBatchKey>& micro_batch_keys,
                         const Layout& layout, const Rules& rules, const OtherRun& other_run);

}  // namespace rankdiff
