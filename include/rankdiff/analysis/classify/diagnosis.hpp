#pragma once

#include "rankdiff/analysis/classify/classification.hpp"

namespace rankdiff {

struct DiagnosisResult {
  Diagnosis code = Diagnosis::none;
  DiagnosisDetails details;
};

// Finds the probable explanation of `root_cause`, whose kind must be final. `slots` is indexed by link.
DiagnosisResult diagnose_root_cause(const Match& match, const Measurements& measurements,
                                    std::span<const SlotVerdict> slots, const RootCause& root_cause);

// Sets the diagnosis of a root cause that was found in sketched rows.
void diagnose_row_fault(const Match& match, const Measurements& measurements, RootCause& root_cause);

}  // namespace rankdiff
