#include "rankdiff/trace/rule_finder.hpp"

#include <fmt/format.h>
#include <fnmatch.h>
#include <gtest/gtest.h>

#include <random>

namespace rankdiff {
namespace {

Node make_node(const std::string& path, const std::string& name) {
  return {.name = parse_call_name(name), .path = intern(path)};
}

bool matches_any_pattern(const Patterns& patterns, const std::string& text) {
  return std::ranges::any_of(patterns.patterns,
                             [&](const auto& pattern) { return fnmatch(pattern.c_str(), text.c_str(), 0) == 0; });
}

TEST(RuleFinder, MatchesBruteForceSearch) {
  std::mt19937 random(1);
  const auto path = [&] { return fmt::format("decoder.layers.{}.fc{}", random() % 20, random() % 2); };
  const auto call = [&] { return fmt::format("Torch.op{}", random() % 12); };
  const auto slot = [&] { return fmt::format("{}.{}", random() % 2 == 0 ? "input" : "output", random() % 3); };
  const auto insert_wildcards = [&](std::string text) {
    for (size_t wildcard_count = random() % 3; wildcard_count > 0; --wildcard_count)
      text.replace(random() % text.size(), random() % 7, "*");
    return text;
  };
  SlotRules rules;
  for (int i = 0; i < 300; ++i) {
    SlotRule& rule = rules.list.emplace_back(SlotRule{.source_text = "a rule"});
    if (i % 50 > 0) rule.module.patterns = {insert_wildcards(path()), path()};
    if (i % 7 > 0 || i % 50 == 0) rule.call.patterns = {insert_wildcards(call())};
    if (i % 3 > 0) rule.slot.patterns = {i % 20 == 1 ? "*" : insert_wildcards(slot())};
    if (i % 4 == 1) rule.steps = Selection("steps", "1");
  }
  build_rule_index(rules);
  RuleFinder finder(rules, 0);
  std::set<const SlotRule*> used;
  std::set<const SlotRule*> results;
  for (int i = 0; i < 500; ++i) {
    const std::string module = path(), stem = call(), name = slot();
    const SlotRule* last_match = nullptr;
    for (const SlotRule& rule : rules) {
      if (rule.steps.contains(0) && (rule.module.patterns.empty() || matches_any_pattern(rule.module, module)) &&
          (rule.call.patterns.empty() || matches_any_pattern(rule.call, stem)) &&
          (rule.slot.patterns.empty() || matches_any_pattern(rule.slot, name)))
        used.insert(last_match = &rule);
    }
    results.insert(last_match);
    ASSERT_EQ(finder.find(make_node(module, stem + ".0.forward"), intern(name)), last_match) << module << stem << name;
  }
  EXPECT_EQ(finder.get_used_rules(), std::vector(used.begin(), used.end()));
  EXPECT_GT(used.size(), 100);
  EXPECT_GT(results.size(), 20);
}

TEST(RuleFinder, MatchesWeightsSingleCallsAndOptimizerByName) {
  SlotRules rules{{{.module = {{"*.norm.weight"}}, .source_text = "weight"},
                   {.call = {{"Torch.add.3.forward"}}, .source_text = "call"},
                   {.module = {{"optimizer"}}, .source_text = "optimizer"}}};
  build_rule_index(rules);
  RuleFinder finder(rules, 0);
  const auto find_rule_text = [&](const Node& node, std::string_view slot) {
    const SlotRule* rule = finder.find(node, intern(slot));
    return rule != nullptr ? rule->source_text : "none";
  };
  const Node norm = make_node("model.norm", "Module.model.norm.Norm.forward.0");
  EXPECT_EQ(find_rule_text(norm, "parameters.weight"), "weight");
  EXPECT_EQ(find_rule_text(norm, "parameters.bias"), "none");
  EXPECT_EQ(find_rule_text(norm, "output.0"), "none");
  EXPECT_EQ(find_rule_text(make_node("", "Torch.add.3.forward"), "output.0"), "call");
  Node other = make_node("", "Torch.add.4.forward");
  EXPECT_EQ(find_rule_text(other, "output.0"), "none");
  other.in_optimizer = true;
  EXPECT_EQ(find_rule_text(other, "output.0"), "optimizer");
}

}  // namespace
}  // namespace rankdiff
