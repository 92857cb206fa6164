#include "rankdiff/core/rule_index.hpp"

#include <algorithm>

namespace rankdiff {

namespace {

constexpr std::string_view optimizer_pattern = "optimizer";

void insert_rule(RuleSet& set, size_t rule) {
  set[rule / rule_set_word_bits] |= uint64_t{1} << rule % rule_set_word_bits;
}

template <class Predicate>
PatternIndex build_pattern_index(const std::vector<SlotRule>& rules, Patterns SlotRule::* key, Predicate&& predicate) {
  PatternIndex::PatternIds pattern_ids;
  for (uint32_t i = 0; i < rules.size(); ++i) {
    if (!predicate(rules[i])) continue;
    for (const std::string& pattern : (rules[i].*key).patterns) pattern_ids[pattern].push_back(i);
  }
  return PatternIndex(pattern_ids);
}

bool selects_single_calls(const SlotRule& rule) {
  return !rule.source_text.empty() && std::ranges::any_of(rule.call.patterns, [](const std::string& pattern) {
    return pattern.contains(".forward") || pattern.contains(".backward") || pattern.contains(".parameters_grad");
  });
}

}  // namespace

RuleSet select_rules(const std::vector<SlotRule>& rules, const std::function<bool(const SlotRule&)>& predicate) {
  RuleSet set((rules.size() + rule_set_word_bits - 1) / rule_set_word_bits);
  for (size_t i = 0; i < rules.size(); ++i) {
    if (predicate(rules[i])) insert_rule(set, i);
  }
  return set;
}

void insert_matching_rules(RuleSet& set, const PatternIndex& patterns, std::string_view text) {
  for (const uint32_t rule : patterns.find_matching_ids(text)) insert_rule(set, rule);
}

KeyIndex::KeyIndex(const std::vector<SlotRule>& rules, Patterns SlotRule::* key)
    : patterns(build_pattern_index(rules, key, [](const SlotRule&) { return true; })),
      unconstrained_rules(select_rules(rules, [&](const SlotRule& rule) { return (rule.*key).patterns.empty(); })),
      optimizer_rules(select_rules(rules, [&](const SlotRule& rule) {
        return std::ranges::contains((rule.*key).patterns, optimizer_pattern);
      })) {}

const RuleSet& KeyIndex::get_matching_rules(Symbol name, FlatMap<Symbol, RuleSet>& cache) const {
  return get_or_compute(cache, patterns.empty() ? Symbol{} : name, [&] {
    RuleSet set = unconstrained_rules;
    insert_matching_rules(set, patterns, get_text(name));
    return set;
  });
}

void build_rule_index(SlotRules& rules) {
  const std::vector<SlotRule>& list = rules.list;
  rules.index =
      std::make_shared<RuleIndex>(RuleIndex{{list, &SlotRule::module},
                                            {list, &SlotRule::call},
                                            {list, &SlotRule::slot},
                                            build_pattern_index(list, &SlotRule::call, selects_single_calls)});
}

}  // namespace rankdiff
