#pragma once

#include "rankdiff/analysis/audit/audit.hpp"

namespace rankdiff {

// Finds slots that must be replicated over tp, but differ between the tp ranks.
void check_replicas(const Run& run, std::vector<AuditFinding>& findings);

}  // namespace rankdiff
