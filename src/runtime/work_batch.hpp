#pragma once

#include "rankdiff/analysis/align/plan.hpp"
#include "rankdiff/runtime/row_writer.hpp"
#include "runtime/worst_values.hpp"

namespace rankdiff {

struct WorkItem {
  int step = 0;
  WorkItemKeys micro_batch_keys;
  std::vector<int> micro_batch_counts;  // by run: the number of each replica
  std::vector<RunProperties> properties;
  bool has_tensors = false;
  bool is_sketched = false;  // it holds a whole step, and all runs have sketches
};

struct WorkItemResult {
  WorkItemReport report;
  int64_t first_row = 0;  // the row of its first node in the result file

  void visit_fields(auto& visit) { visit(report, first_row); }
};

// Collective. Assigns each work item, whose ranks must be loaded, to a coordinator process, which receives its slices,
// classifies it and appends its rows. Returns the results on the root, in the order of the work items.
std::vector<WorkItemResult> run_work_batch(const std::vector<WorkItem>& work_items, Runs& runs, const Rules& rules,
                                           Cluster& cluster, Monitor& monitor, WorstValues& worst_values,
                                           RowWriter& row_writer);

}  // namespace rankdiff
