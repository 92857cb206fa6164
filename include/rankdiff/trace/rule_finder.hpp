#pragma once

#include <optional>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rule_index.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/trace/node.hpp"

namespace rankdiff {

// Finds the rules of one step that match a slot, by any of the forms in which rankdiff prints its name. The matches of
// each name are cached, so the cost barely depends on the number of rules.
class RuleFinder {
 public:
  RuleFinder(const SlotRules& rules, int step);

  // Returns the last rule that matches `slot` of `node`, or null.
  const SlotRule* find(const Node& node, Symbol slot);
  // The rules that have matched a slot, including those that a later rule overrode.
  std::vector<const SlotRule*> get_used_rules() const;

 private:
  void select_node(const Node& node);
  const RuleSet& get_weight_rules(Symbol path, Symbol slot);

  const SlotRules& rules_;
  RuleSet step_rules_, used_rules_;
  FlatMap<Symbol, RuleSet> rules_by_module_, rules_by_call_, rules_by_slot_;
  FlatMap<uint64_t, RuleSet> rules_by_weight_;
  // Cache for the current node, whose slots are queried consecutively.
  std::optional<uint64_t> node_key_;
  RuleSet module_rules_, call_rules_;
  bool matches_node_ = false;
};

}  // namespace rankdiff
