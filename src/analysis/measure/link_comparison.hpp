#pragma once

#include "rankdiff/analysis/measure/row_measurement.hpp"

namespace rankdiff {

struct LinkContext {
  const Match* match = nullptr;
  const DumpDirectories* directories = nullptr;
  SidePair sides{};
  const SamplePairs* samples = nullptr;
  const BackwardScale* scale = nullptr;  // null unless the link is a gradient that has not been reduced
  double epsilon = 0;
  bool ignores_scale = false;
  bool requires_same_order = false;  // a weight's statistics do not substitute for its rows
  std::optional<Side> gated_side;    // whose tp shards of this weight must each hold a slice of both halves
};

// Assembles both operands of `link` in each way that their ranks permit, and returns the closest comparison. For a link
// that cannot be compared, it sets only the statistics.
RowMeasurement compare_link(const Link& link, const LinkContext& context);

}  // namespace rankdiff
