#pragma once

#include <set>

#include "rankdiff/analysis/result/work_item_report.hpp"
#include "rankdiff/core/rules.hpp"

namespace rankdiff {

// Tracks which of the user's rules matched over all work items, and suggests corrections for the others.
class RuleUsage {
 public:
  void add_report(const WorkItemReport& report);
  bool is_used(const SlotRule& rule) const { return used_rules_.contains(rule.source_text); }
  // Returns one line for each rule and each mapping entry that matched nothing.
  std::vector<std::string> format_unused_rules(const Rules& rules) const;

 private:
  std::set<std::string> used_rules_;
  std::set<std::string_view> module_names_, call_names_, slot_names_;
};

}  // namespace rankdiff
