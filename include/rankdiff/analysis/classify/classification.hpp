#pragma once

#include "rankdiff/analysis/audit/audit.hpp"
#include "rankdiff/analysis/classify/diagnosis_code.hpp"
#include "rankdiff/analysis/classify/diagnosis_details.hpp"
#include "rankdiff/analysis/measure/measurement.hpp"

// Classifies the links and rows of one work item, and finds its root causes. docs/judging.md has the rules.
namespace rankdiff {

struct SlotVerdict {
  Status status = Status::unmatched;
  Reason reason = Reason::no_partner;  // the kind of an error, or the suppression of a mismatch
  Side side = target_side;             // the run that has the fault
  bool is_suppressed = false;
  Symbol faulty_ranks{};                 // a list of the faulty ranks; empty for all ranks that hold the slot
  const Violation* violation = nullptr;  // of an audit finding; points into the audits
};

struct RowVerdict {
  Status status = Status::unjudged;
  Reason reason = Reason::no_data;
  Cause cause = Cause::none;
  Symbol faulty_ranks{};
};

// The call that produced a wrong value from correct inputs.
struct RootCause {
  int32_t row = 0;
  // The first wrong value. If it is an input that no recorded call produced, it belongs to a call inside `row`.
  uint32_t link = no_link;
  uint32_t first_mismatch = no_link;       // the first link from `link` on that shows the mismatch
  uint32_t confirming_mismatch = no_link;  // the link that confirms the mismatch
  bool is_independent_fault = false;       // wrong regardless of earlier errors, as a weight or a constant is
  bool is_onset = false;                   // the error jumps at `link`, but only a later link confirms it

  // The description of the fault.
  Reason kind = Reason::value;
  Side side = target_side;
  std::vector<int> ranks;  // of the run `side`
  double factor = NAN;     // for the kind `scale`: actual over expected value, measured at `scaled_link`
  uint32_t scaled_link = no_link, argument_link = no_link;
  DiagnosisDetails details;
  Diagnosis diagnosis = Diagnosis::none;
};

struct Classification {
  std::vector<SlotVerdict> slots;  // indexed by link
  std::vector<RowVerdict> rows;
  std::vector<RootCause> root_causes;   // in causal order
  std::vector<std::string> used_rules;  // the `accept` rules that matched
};

// `audits` is indexed by Side.
Classification classify_links(const Match& match, const Measurements& measurements, std::span<const Audit> audits);

}  // namespace rankdiff
