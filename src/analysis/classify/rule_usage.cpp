#include "rankdiff/analysis/classify/rule_usage.hpp"

#include "rankdiff/trace/rule_finder.hpp"

namespace rankdiff {

std::vector<const SlotRule*> get_user_rules(const Rules& rules) {
  std::vector<const SlotRule*> user_rules;
  for (const SlotRules* list : {&rules.ignore, &rules.tolerances, &rules.accept}) {
    for (const SlotRule& rule : *list) {
      if (!rule.source_text.empty()) user_rules.push_back(&rule);
    }
  }
  return user_rules;
}

void report_rule_usage(const Match& match, WorkItemReport& report) {
  const Rules& rules = *match.input->rules;
  report.used_rules.append_range(match.nodes.used_mappings);
  const MicroBatchKey key = match.get_run(target_side).micro_batch_keys[0];
  if (key.replica > 0 || key.micro_batch > 0 || get_user_rules(rules).empty()) return;
  FlatSet<uint64_t> seen_names;
  for (const Link& link : match.links) {
    const MergedNode& node = *match.get_node(link.row);
    if (seen_names.insert(combine_hashes(node.path, node.name.stem, link.name)).second)
      report.slot_names.push_back({node.path, node.name.stem, link.name});
  }
  for (const SlotRules* list : {&rules.ignore, &rules.tolerances}) {
    RuleFinder finder(*list, match.input->step);
    for (const Link& link : match.links) finder.find(*match.get_node(link.row), link.name);
    for (const SlotRule* rule : finder.get_used_rules()) {
      if (!rule->source_text.empty()) report.used_rules.push_back(rule->source_text);
    }
  }
}

}  // namespace rankdiff
