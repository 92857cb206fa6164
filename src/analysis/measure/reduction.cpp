#include "analysis/measure/reduction.hpp"

#include <deque>

namespace rankdiff {

bool may_be_in_reduction(const Match& match, const Link& link, Side side) {
  const Run& run = match.get_run(side);
  if (link.section != Section::gradient || run.layout->dp * run.layout->cp == 1) return false;
  if (!run.graph.has_api_calls)
    return run.properties.overlaps_reductions && run.micro_batch_keys.back().micro_batch + 1 == run.micro_batch_count;
  return std::ranges::any_of(link.operands[side].get_members(), [](const Member& item) {
    return item.value != nullptr && item.value->may_be_in_reduction;
  });
}

bool agrees_before_division(const Match& match, const Link& link, const ToleranceOptions& options) {
  std::deque<Value> values;
  std::array<std::vector<Member>, 2> members;
  std::array<std::vector<Operand>, 2> candidates;
  for (const Side side : {target_side, golden_side}) {
    const Operand& recorded = candidates[side].emplace_back(link.operands[side]);
    if (!may_be_in_reduction(match, link, side)) continue;
    const double replica_count = match.get_run(side).layout->dp * match.get_run(side).layout->cp;
    members[side].assign(recorded.get_members().begin(), recorded.get_members().end());
    for (Member& member : members[side]) {
      if (member.value == nullptr) continue;
      Statistics& stats = values.emplace_back(*member.value).stats;
      stats = {stats.max * replica_count, stats.min * replica_count, stats.mean * replica_count,
               stats.norm * replica_count};
      member.value = &values.back();
    }
    candidates[side].push_back({members[side].data(), link.operands[side].grid, link.operands[side].piece_count});
  }
  for (const Operand& target : candidates[target_side]) {
    for (const Operand& golden : candidates[golden_side]) {
      const bool is_as_recorded =
          &target == candidates[target_side].data() && &golden == candidates[golden_side].data();
      if (!is_as_recorded && compare_operands(target, golden, options).get_severity() <= 1) return true;
    }
  }
  return false;
}

}  // namespace rankdiff
