#pragma once

#include <functional>
#include <vector>

#include "rankdiff/core/dialect.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/pattern_index.hpp"
#include "rankdiff/core/symbol.hpp"

namespace rankdiff {

// A bitset with one bit per rule of a list.
using RuleSet = std::vector<uint64_t>;
inline constexpr size_t rule_set_word_bits = 64;

RuleSet select_rules(const std::vector<SlotRule>& rules, const std::function<bool(const SlotRule&)>& predicate);
void insert_matching_rules(RuleSet& set, const PatternIndex& patterns, std::string_view text);

// Index of all rules' patterns for one key: `module`, `call` or `slot`.
struct KeyIndex {
  PatternIndex patterns;
  // The rules that have no pattern for this key, and those that have the pattern `optimizer`.
  RuleSet unconstrained_rules, optimizer_rules;

  KeyIndex(const std::vector<SlotRule>& rules, Patterns SlotRule::* key);

  const RuleSet& get_matching_rules(Symbol name, FlatMap<Symbol, RuleSet>& cache) const;
};

struct RuleIndex {
  KeyIndex module, call, slot;
  PatternIndex single_calls;
};

void build_rule_index(SlotRules& rules);

}  // namespace rankdiff
