#pragma once

#include "analysis/classify/findings.hpp"

namespace rankdiff {

// The combined status of a value's consumers, followed along the flow up to the first informative values.
struct ConsumerStatus {
  bool differs = false;
  bool agrees = false;                // a consumer agrees, and all edges to it were recorded
  bool agrees_if_assumed = false;     // a consumer agrees beyond an assumed edge
  bool has_inexact_replicas = false;  // a consumer agrees, but its replicas are not bitwise equal
  uint16_t differing_call_count = 0;  // the length of the longest chain of mismatching outputs

  ConsumerStatus& operator|=(const ConsumerStatus& other);
  bool has_agreeing_consumer() const { return agrees || agrees_if_assumed; }
};

enum class Decision : uint8_t { error, warning, contained, unconfirmed };

Decision decide_finding(Confidence confidence, const ConsumerStatus& consumer_status);

// The result is indexed by link. Remove suppressed findings before calling this.
std::vector<ConsumerStatus> propagate_consumer_status(const ClassificationContext& context,
                                                      std::span<const Finding> findings);

// Returns the run whose flow is used to follow `link`.
Side get_flow_side(const Match& match, const Link& link, const Finding& finding);

// In a dump without modules, a mismatch that persists for `lasting_calls` calls is a fault, and not a layout effect.
bool is_persistent_mismatch(const ClassificationContext& context, const ConsumerStatus& consumer_status);

}  // namespace rankdiff
