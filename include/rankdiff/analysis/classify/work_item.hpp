#pragma once

#include <functional>

#include "rankdiff/analysis/classify/classification.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"

// The first of the three levels of classification: one micro-batch. step.hpp and verdict.hpp have the others.
namespace rankdiff {

struct ClassifiedWorkItem {
  std::vector<Audit> audits;  // by Side; the classification points into them
  Classification classification;
  Tables tables;
  WorkItemReport report;
};

// Formats the explanation of a root cause. It is called here because `match` does not outlive the work item.
using RootCauseFormatter =
    std::function<std::string(const Match&, const Measurements&, const Classification&, const RootCause&)>;

// Audits, classifies and tabulates a measured work item, and reports the data that the step's checks need.
ClassifiedWorkItem classify_work_item(const Match& match, const Measurements& measurements,
                                      const RootCauseFormatter& format_root_cause);

// Does the same for a work item that holds a whole step of runs with sketches, whose rows it reads from `directories`.
ClassifiedWorkItem classify_sketched_step(const Match& match, const DumpDirectories& directories,
                                          const RootCauseFormatter& format_root_cause);

}  // namespace rankdiff
