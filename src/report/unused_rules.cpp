#include "rankdiff/report/unused_rules.hpp"

#include <fmt/format.h>

#include <ranges>

#include "rankdiff/analysis/classify/rule_usage.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// Returns an empty string if `patterns` matches one of `names`.
std::string suggest_nearest_name(const Patterns& patterns, const std::set<std::string_view>& names) {
  if (patterns.patterns.empty() || names.empty() ||
      std::ranges::any_of(names, [&](std::string_view name) { return patterns.matches(name); }))
    return "";
  return fmt::format("; did you mean '{}'?",
                     find_nearest_word(patterns.patterns[0], std::ranges::to<std::vector>(names)));
}

}  // namespace

void RuleUsage::add_report(const WorkItemReport& report) {
  used_rules_.insert_range(report.used_rules);
  for (const auto& [module, call, slot] : report.slot_names) {
    module_names_.insert(get_text(module));
    call_names_.insert(get_text(call));
    slot_names_.insert(get_text(slot));
  }
}

std::vector<std::string> RuleUsage::format_unused_rules(const Rules& rules) const {
  constexpr size_t max_suggestions = 20;
  std::vector<const SlotRule*> unused_rules = get_user_rules(rules);
  std::erase_if(unused_rules, [&](const SlotRule* rule) { return is_used(*rule); });
  auto lines = unused_rules |
               std::views::transform([](const SlotRule* rule) { return "the rule " + rule->source_text; }) |
               std::ranges::to<std::vector>();
  for_each_index(std::min(unused_rules.size(), max_suggestions), [&](size_t i) {
    const SlotRule& rule = *unused_rules[i];
    lines[i] += suggest_nearest_name(rule.module, module_names_) + suggest_nearest_name(rule.call, call_names_) +
                suggest_nearest_name(rule.slot, slot_names_);
  });
  lines.append_range(list_unused_mappings(rules.mapping, used_rules_));
  return lines;
}

}  // namespace rankdiff
