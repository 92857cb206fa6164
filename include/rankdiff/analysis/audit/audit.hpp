#pragma once

#include <vector>

#include "rankdiff/analysis/align/run.hpp"
#include "rankdiff/analysis/audit/violation.hpp"

namespace rankdiff {

// A consistency check that one slot fails within its own run.
struct AuditFinding {
  enum class Severity : uint8_t {
    hint,               // not an error by itself, but root cause analysis follows it
    suspect,            // an error unless the slot's consumers agree
    confirmed,          // an error
    independent_error,  // an error that is an origin even if earlier errors exist
  };

  uint32_t slot = 0;
  Reason kind = Reason::value;
  Severity severity = Severity::confirmed;
  std::vector<int> ranks;
  Violation violation;  // has no code for non-finite values
};

struct Audit {
  std::vector<AuditFinding> findings;
  std::vector<Message> pending_messages;  // their other parts belong to other work items
};

// Checks one run without a reference: NaN and Inf, tp replicas, gradient shapes, and collectives.
Audit audit_run(const Run& run);

}  // namespace rankdiff
