#include "rankdiff/trace/rule_finder.hpp"

#include <bit>

namespace rankdiff {
namespace {

void add_rule_set(RuleSet& set, const RuleSet& other) {
  std::ranges::transform(set, other, set.begin(), std::bit_or());
}

}  // namespace

RuleFinder::RuleFinder(const SlotRules& rules, int step)
    : rules_(rules),
      step_rules_(select_rules(rules.list, [&](const SlotRule& rule) { return rule.steps.contains(step); })),
      used_rules_(step_rules_.size()) {}

void RuleFinder::select_node(const Node& node) {
  const uint64_t key = combine_hashes(node.name.get_key(), node.path, bool{node.in_optimizer});
  if (std::exchange(node_key_, key) == key) return;
  const RuleIndex& index = *rules_.index;
  module_rules_ = index.module.get_matching_rules(node.path, rules_by_module_);
  call_rules_ = index.call.get_matching_rules(node.name.stem, rules_by_call_);
  if (!index.single_calls.empty()) insert_matching_rules(call_rules_, index.single_calls, format_name(node.name));
  if (node.in_optimizer) {
    add_rule_set(module_rules_, index.module.optimizer_rules);
    add_rule_set(call_rules_, index.call.optimizer_rules);
  }
  uint64_t matching_bits = 0;
  for (size_t i = 0; i < step_rules_.size(); ++i)
    matching_bits |= (call_rules_[i] &= step_rules_[i]) & module_rules_[i];
  matches_node_ = matching_bits != 0;
}

// A `module` pattern also matches a weight by its full name: the module path plus the parameter name.
const RuleSet& RuleFinder::get_weight_rules(Symbol path, Symbol slot) {
  return get_or_compute(rules_by_weight_, combine_hashes(path, slot), [&] {
    const std::string_view name = get_text(slot), parameter_suffix = name.substr(std::min(name.find('.'), name.size()));
    RuleSet set(step_rules_.size());
    insert_matching_rules(set, rules_.index->module.patterns, std::string(get_text(path)).append(parameter_suffix));
    return set;
  });
}

const SlotRule* RuleFinder::find(const Node& node, Symbol slot) {
  if (rules_.empty()) return nullptr;
  select_node(node);
  const bool is_weight = !rules_.index->module.patterns.empty() && get_text(slot).starts_with("parameters");
  if (!matches_node_ && !is_weight) return nullptr;
  const RuleSet& weight_rules = is_weight ? get_weight_rules(node.path, slot) : module_rules_;
  const RuleSet& slot_rules = rules_.index->slot.get_matching_rules(slot, rules_by_slot_);
  const SlotRule* last_match = nullptr;
  for (size_t i = 0; i < used_rules_.size(); ++i) {
    const uint64_t matching_bits = (module_rules_[i] | weight_rules[i]) & call_rules_[i] & slot_rules[i];
    if (matching_bits == 0) continue;
    used_rules_[i] |= matching_bits;
    last_match = &rules_.list[i * rule_set_word_bits + std::bit_width(matching_bits) - 1];
  }
  return last_match;
}

std::vector<const SlotRule*> RuleFinder::get_used_rules() const {
  std::vector<const SlotRule*> rules;
  for (size_t i = 0; i < rules_.list.size(); ++i) {
    if ((used_rules_[i / rule_set_word_bits] >> i % rule_set_word_bits & 1) != 0) rules.push_back(&rules_.list[i]);
  }
  return rules;
}

}  // namespace rankdiff
