#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "rankdiff/analysis/measure/row_comparison.hpp"

namespace rankdiff {

// The comparison of one link's rows, over all micro-batches and ranks of a step.
struct RowMeasurement {
  RowErrors errors;
  std::array<MergedStatistics, 2> statistics;  // by Side; the target's gradients are divided by their factors
  std::array<RowArrangement, 2> arrangements;
  const SamplePairs* samples = nullptr;  // null for a parameter-shaped slot
  // If only some of the target's replicas have these errors: their ranks.
  std::vector<int> replica_ranks;
  double baseline_error = NAN;       // the baseline's relative L2 error against the golden run
  bool depends_on_batching = false;  // the runs split the samples differently, and the tensor has no row for each
  bool has_equal_sizes = false;
  bool is_sharded_over_model = false;
};

// The factor by which the backward passes of one outermost module differ between the runs.
struct BackwardScale {
  uint32_t link = no_link;  // where it was measured
  // By Side and micro-batch: what brings the gradients to a common scale.
  std::array<std::vector<float>, 2> multipliers;
  double min_ratio = 1, max_ratio = 1;  // target over golden
  double uncertainty = 0;               // relative
};

struct RowMeasurements {
  // By link. Links that hold the same tensors in both runs share a measurement, which belongs to the first of them.
  std::vector<std::shared_ptr<const RowMeasurement>> links;
  std::deque<SamplePairs> samples;
  std::vector<BackwardScale> scales;
  std::vector<int32_t> forward_rows;     // by row: the forward call of a backward call, or no_node
  std::array<double, 2> run_epsilons{};  // by Side: of the precision in which that run multiplies
  double epsilon = 0;                    // of the coarsest precision in which either run multiplies
};

// True for the rows of a module call that the analysis compares between the runs.
bool is_module_call(const Match& match, int32_t row);

// Pairs the samples, measures the backward passes' factors, and compares every link, on all threads.
RowMeasurements measure_rows(const Match& match, const DumpDirectories& directories);

// Compares two operands of one run by index. If `second` is null, compares the replicas of `first` that differ most.
RowMeasurement measure_within_run(const Match& match, Side side, const Link& first, const Link* second,
                                  const DumpDirectories& directories);

}  // namespace rankdiff
