#pragma once

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"

namespace rankdiff {

// Returns the `ignore`, `tolerances` and `accept` rules from the user's config, without the built-in ones.
std::vector<const SlotRule*> get_user_rules(const Rules& rules);

// Adds to `report` the user's rules and mappings that matched, and the names that a rule could have matched. Rules
// are only evaluated for the first micro-batch, because later ones repeat its calls.
void report_rule_usage(const Match& match, WorkItemReport& report);

}  // namespace rankdiff
