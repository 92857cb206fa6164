#pragma once

#include "rankdiff/analysis/classify/classification.hpp"
#include "rankdiff/analysis/measure/row_measurement.hpp"

namespace rankdiff {

// How far apart the two runs' values of a weight or a buffer are. The step's check compares that across steps.
struct WeightDistance {
  uint32_t link = no_link;
  double before = 0;  // when the step began
  double after = 0;   // the most that this step's update can have made of it; NaN if no update was recorded
  double rounding = 0;
  double drift_limit = 0;  // what round-off may add up to over the steps so far, if the last one was not recorded
};

struct RowClassification {
  Classification classification;
  Measurements measurements;  // for the result's tables
  std::vector<WeightDistance> weight_distances;
  std::vector<RootCause> drifted_weights;  // as root causes, in case the step's check finds them to be
  Counters counters;                       // those that only the rows tell
};

// Classifies a work item that holds a whole step of runs with sketches. `audits` is indexed by Side.
RowClassification classify_by_rows(const Match& match, std::span<const Audit> audits,
                                   const DumpDirectories& directories);

}  // namespace rankdiff
