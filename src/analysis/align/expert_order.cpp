#include "analysis/align/expert_order.hpp"

#include <map>
#include <ranges>

namespace rankdiff {
namespace {

struct ExpertWeights {
  double max = -INFINITY, min = INFINITY;
  std::vector<int> ranks;
};

// Returns the experts in global order. Grouped experts have rank-local indices, so one piece holds experts of several
// ranks. Separate expert modules already have global indices.
std::vector<ExpertWeights> collect_expert_weights(const Operand& operand, const Layout& layout) {
  std::map<std::pair<int, uint32_t>, ExpertWeights> experts_by_index;
  for (uint32_t cell = 0; cell < operand.grid.size(); ++cell) {
    const auto [value, rank] = operand.members[cell];
    if (value == nullptr) continue;
    if (!value->has_field(known_extremes) || value->get_shape().size() > 2) return {};
    ExpertWeights& expert = experts_by_index[{layout.get_expert_rank(rank), operand.get_piece_index(cell)}];
    expert.max = std::max(expert.max, value->stats.max);
    expert.min = std::min(expert.min, value->stats.min);
    expert.ranks.push_back(rank);
  }
  return experts_by_index | std::views::values | std::views::as_rvalue | std::ranges::to<std::vector>();
}

}  // namespace

std::vector<int> find_misplaced_experts(const Match& match, const Link& link) {
  std::vector<int> ranks;
  const auto is_expert_module = [&](Side side) { return match.get_node(link, side).in_experts; };
  if (link.section != Section::parameter || !link.is_pooled ||
      !std::ranges::all_of(match.input->get_sides(), is_expert_module))
    return ranks;
  const std::vector<ExpertWeights> target_experts = collect_expert_weights(link.operands[target_side],
                                                                           match.input->get_layout(target_side)),
                                   golden_experts = collect_expert_weights(link.operands[golden_side],
                                                                           match.input->get_layout(golden_side));
  for (size_t i = 0; i < target_experts.size() && target_experts.size() == golden_experts.size(); ++i) {
    const auto has_same_extremes = [&](const ExpertWeights& expert) {
      return expert.max == target_experts[i].max && expert.min == target_experts[i].min;
    };
    if (!has_same_extremes(golden_experts[i]) && std::ranges::any_of(golden_experts, has_same_extremes))
      ranks.append_range(target_experts[i].ranks);
  }
  return ranks;
}

}  // namespace rankdiff
