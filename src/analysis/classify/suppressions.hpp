#pragma once

#include "analysis/classify/consumer_status.hpp"

namespace rankdiff {

// A reason why a mismatch is not a fault. docs/judging.md has the same table, with the required evidence.
struct Suppression {
  enum class Stage : uint8_t {
    immediate,               // the predicate alone is sufficient
    if_consumers_agree,      // the consumers must also agree
    if_no_consumer_differs,  // no consumer may show a mismatch
  };

  Reason reason;
  Stage stage;
  Status status;
  bool (*applies)(const ClassificationContext& context, const Link& link, const Finding& finding);
  bool applies_to_audits = false;  // also applies to findings of a single run's audit
};

// Returns the first suppression of the given `stage` that applies, or null.
const Suppression* find_suppression(Suppression::Stage stage, const ClassificationContext& context, const Link& link,
                                    const Finding& finding);

}  // namespace rankdiff
