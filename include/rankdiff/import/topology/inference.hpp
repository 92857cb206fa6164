#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rankdiff/core/error.hpp"
#include "rankdiff/trace/layout.hpp"
#include "rankdiff/trace/rank_profile.hpp"

namespace rankdiff {

// The dump does not determine the parallel layout. The message names the options that the user must give.
class AmbiguousLayoutError : public Error {
 public:
  using Error::Error;
};

// Returns the profile of `rank`, and loads the rank if necessary. The inference requests as few ranks as possible.
using ProfileSource = std::function<const RankProfile&(int rank)>;

// `recorded_ranks` must be sorted. Throws Error if an option contradicts the dump, and AmbiguousLayoutError if the dump
// does not determine the layout.
InferredLayout infer_layout(const std::vector<int>& recorded_ranks, const LayoutOptions& options,
                            const ProfileSource& source);

}  // namespace rankdiff
