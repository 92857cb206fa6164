#pragma once

#include <boost/container/small_vector.hpp>
#include <vector>

#include "rankdiff/analysis/classify/classification.hpp"
#include "rankdiff/analysis/tolerance/row_tests.hpp"

// The steps of classify_by_rows: test each link along the flow of data, check each run against itself, and then find
// the root causes.
namespace rankdiff {

using LinkList = boost::container::small_vector<uint32_t, 4>;

struct LinkState {
  enum class Outcome : uint8_t { untested, passes, fails };

  Outcome outcome = Outcome::untested;
  // If untested, why. If it passes, how. If it fails, the kind of error where that is known already.
  Reason reason = Reason::no_partner;
  bool is_suppressed = false;
  bool is_proof = false;        // if it fails, no consumer can refute that
  bool is_contained = false;    // it fails, but what is computed from it agrees
  bool is_independent = false;  // it fails a check that does not depend on earlier errors
  bool is_terminal = false;     // a result of the step, which nothing consumes
  Side side = target_side;      // the run that has the fault
  FaultPattern pattern = FaultPattern::noise;
  uint32_t partial_sum = no_link;  // an unreduced partial sum among its inputs
  LinkList failed_inputs;
  std::vector<int> ranks;  // empty unless a check has singled them out
  RowTestResult test;      // without the errors by row
  const Violation* violation = nullptr;

  bool fails() const { return outcome == Outcome::fails; }
};

struct LinkStates {
  std::vector<LinkState> links;
  std::vector<uint32_t> order;  // the links that were visited, in causal order
};

// row_flow.cpp
LinkStates test_links(const Match& match, const RowMeasurements& measurements);

// row_self_checks.cpp. Adds what each run shows against itself: values that are not finite, recomputations and replicas
// that differ, and the findings of `audits`.
void add_self_checks(const Match& match, const RowMeasurements& measurements, std::span<const Audit> audits,
                     const DumpDirectories& directories, LinkStates& states);

// True if both runs scale their loss or compute in fp16, so that an overflow only makes them skip the step.
bool may_skip_overflow(const Match& match);

// row_root_cause.cpp. Describes the fault whose first wrong value is `link`.
RootCause describe_root_cause(const Match& match, const RowMeasurements& measurements, const LinkStates& states,
                              uint32_t link);

}  // namespace rankdiff
