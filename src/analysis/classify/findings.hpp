#pragma once

#include "analysis/classify/context.hpp"

namespace rankdiff {

// How strongly a mismatch indicates a fault before its consumers are considered. `decide_finding` has the table.
enum class Confidence : uint8_t {
  none,
  hint,        // not a fault by itself, but used to trace back to one
  possible,    // the parallel layouts or the code may explain the mismatch
  suspected,   // the same code produced a different result from the same inputs
  presumed,    // an error unless a consumer agrees, also across an assumed edge
  end_result,  // an error unless a consumer agrees across recorded edges
  marginal,    // just above the tolerance
  proven,
};

// The evidence against one link, combined from its measurement and the audits.
struct Finding {
  Confidence confidence = Confidence::none;
  Reason kind = Reason::value;
  Side side = target_side;
  bool is_independent_fault = false;
  bool is_from_audit = false;  // an audit of a single run found it
  Symbol faulty_ranks{};
  const Violation* violation = nullptr;

  bool exists() const { return confidence != Confidence::none && confidence != Confidence::hint; }
};

// The result is indexed by link.
std::vector<Finding> collect_findings(const ClassificationContext& context, std::span<const Audit> audits);

}  // namespace rankdiff
