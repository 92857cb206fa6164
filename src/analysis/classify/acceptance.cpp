#include "analysis/classify/root_cause.hpp"
#include "rankdiff/trace/rule_finder.hpp"

namespace rankdiff {

// A work item cannot know whether an accepted difference arose in an earlier one, so it assumes that it may have. The
// root process makes the verdict inconclusive if no work item matched the rule.
void accept_known_differences(const Match& match, const std::function<bool(uint32_t)>& is_from_audit,
                              Classification& classification) {
  const auto& rules = match.input->rules->accept;
  if (rules.empty()) return;
  RuleFinder finder(rules, match.input->step);
  const auto matches_accept_rule = [&](const RootCause& root_cause) {
    const SlotRule* rule = root_cause.link == no_link
                               ? nullptr
                               : finder.find(*match.get_node(root_cause.row), match.links[root_cause.link].name);
    if (rule != nullptr) classification.used_rules.push_back(rule->source_text);
    return rule != nullptr;
  };
  const int64_t update_count = match.input->step + int64_t{match.get_run(target_side).is_after_micro_batches()};
  const bool may_be_inherited = std::ranges::any_of(
      rules, [&](const SlotRule& accept_rule) { return accept_rule.steps.get_first() < update_count; });
  const auto is_accepted = [&](const RootCause& root_cause) {
    if (matches_accept_rule(root_cause)) return true;
    const bool is_constant = root_cause.is_independent_fault && root_cause.kind != Reason::parameter;
    return may_be_inherited && root_cause.link != no_link && !is_constant &&
           !is_from_audit(root_cause.confirming_mismatch);
  };
  if (classification.root_causes.empty() ? !may_be_inherited : !is_accepted(classification.root_causes[0])) return;
  std::erase_if(classification.root_causes, is_accepted);
  for (const Link& link : match.links) {
    SlotVerdict& slot = classification.slots[match.get_index(link)];
    const bool differs = slot.status == Status::error || slot.status == Status::warning ||
                         slot.reason == Reason::unconfirmed || slot.reason == Reason::drift;
    const bool is_independent_fault = std::ranges::contains(classification.root_causes, link.row, &RootCause::row);
    // A non-finite value is never accepted.
    const bool is_non_finite_error = slot.reason == Reason::non_finite && slot.status == Status::error;
    if (is_non_finite_error && classification.root_causes.empty())
      classification.root_causes.push_back({link.row, match.get_index(link), match.get_index(link),
                                            match.get_index(link), false, false, Reason::non_finite, slot.side,
                                            link.operands[slot.side].get_ranks()});
    if (differs && !is_independent_fault && !is_non_finite_error)
      slot = {.status = Status::unjudged, .reason = Reason::accepted, .is_suppressed = true};
  }
}

}  // namespace rankdiff
