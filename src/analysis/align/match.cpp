#include "rankdiff/analysis/align/match.hpp"

#include <algorithm>

#include "analysis/align/slot_links.hpp"

namespace rankdiff {
namespace {

// Groups each sequence of two or more consecutive top-level API calls under a new parent row.
std::vector<Row> group_top_level_calls(const Match& match) {
  const std::vector<Row>& rows = match.rows;
  const auto count = static_cast<int32_t>(rows.size());
  const auto is_api_row = [&](int32_t row) { return row < count && match.get_node(row)->is_api(); };
  std::vector<Row> grouped;
  grouped.reserve(rows.size() + 16);
  int32_t group_row = no_node;
  for (int32_t root = 0; root < count; root = rows[root].end) {
    const int32_t next = rows[root].end;
    const bool continues_group =
        is_api_row(root) && is_api_row(next) && match.get_node(root)->in_backward == match.get_node(next)->in_backward;
    if (continues_group && group_row == no_node) {
      group_row = static_cast<int32_t>(grouped.size());
      grouped.emplace_back();
    }
    const int32_t shift = static_cast<int32_t>(grouped.size()) - root;
    for (int32_t row = root; row < next; ++row) {
      grouped.push_back({rows[row].target, rows[row].golden, row == root ? group_row : rows[row].parent + shift});
    }
    if (!continues_group) group_row = no_node;
  }
  set_subtree_ends(grouped);
  return grouped;
}

bool is_different_code_base(const Match& match) {
  const auto has_few_pairs = [&](Side side) {
    const MergedGraph& graph = match.get_run(side).graph;
    double module_count = 0, pair_count = 0;
    for (int32_t i = 0; i < std::ssize(graph.nodes); ++i) {
      if (!graph.nodes[i].is_module() || graph.nodes[i].in_backward || graph.nodes[i].is_uncalled) continue;
      const int32_t counterpart = match.nodes.counterparts[side][i];
      ++module_count;
      pair_count += counterpart != no_node && match.nodes.counterparts[get_other_side(side)][counterpart] == i;
    }
    return pair_count < match.input->rules->thresholds.min_same_code_fraction * module_count;
  };
  // Unpaired modules indicate different code only if the other run recorded modules and is no less complete.
  const auto indicates_different_code = [&](Side side) {
    const MergedGraph& other = match.get_run(get_other_side(side)).graph;
    return other.has_modules && (!other.is_partial || match.get_run(side).graph.is_partial) && has_few_pairs(side);
  };
  return match.input->has_golden() && std::ranges::any_of(match.input->get_sides(), indicates_different_code);
}

void find_baseline_operands(Match& match) {
  const Run& baseline = match.get_run(baseline_side);
  const NodeLinks nodes =
      link_nodes(baseline.graph.get_tree(), match.get_run(golden_side).graph.get_tree(), *match.input->rules);
  match.baseline_operands.resize(match.links.size());
  for (const Link& link : match.links) {
    const int32_t index =
        link.is_paired() ? nodes.counterparts[golden_side][link.locations[golden_side].node] : no_node;
    if (index == no_node) continue;
    const MergedNode& node = baseline.graph.nodes[index];
    const auto slots = baseline.graph.table.get_slots(node);
    const auto slot = std::ranges::find(slots, link.name, &MergedSlot::name);
    if (slot != slots.end()) match.baseline_operands[match.get_index(link)] = baseline.get_operand(node, *slot);
  }
}

}  // namespace

bool ComparisonInput::has_same_sharding() const {
  const Layout &a = get_layout(target_side), &b = get_layout(golden_side);
  return a.tp == b.tp && a.cp == b.cp &&
         runs[target_side].micro_batch_keys.size() == runs[golden_side].micro_batch_keys.size();
}

bool ComparisonInput::has_equal_layouts() const {
  const Layout &a = get_layout(target_side), &b = get_layout(golden_side);
  // A merged dump has one rank, but it keeps the calls and shapes of its original layout.
  if (a.merged_cp > 0 || b.merged_cp > 0) return false;
  return has_same_sharding() && a.pp == b.pp && a.vpp == b.vpp && a.dp == b.dp && a.ep == b.ep && a.etp == b.etp;
}

bool ComparisonInput::lacks_modules() const {
  return !runs[target_side].is_after_micro_batches() &&
         std::ranges::any_of(get_sides(), [&](Side side) { return !runs[side].graph.has_modules; });
}

bool Match::is_matmul_output(const Link& link) const {
  const MergedNode& call = *get_node(link.row);
  if (link.section != Section::output || !link.get_value().is_float_tensor()) return false;
  const std::string type = to_lower_case(get_text(call.type));
  if (input->rules->matmuls.matches(type) || input->rules->convolutions.matches(type)) return true;
  const auto is_matrix = [](const Link& row_link) {
    return row_link.section == Section::parameter && row_link.get_value().get_shape().size() > 1;
  };
  const auto is_float_input = [](const Link& row_link) {
    return row_link.section == Section::input && row_link.get_value().is_float_tensor();
  };
  return std::ranges::any_of(get_links(link.row), is_matrix) &&
         std::ranges::any_of(get_links(link.row), is_float_input);
}

Match match_runs(const ComparisonInput& input) {
  const Tree target = input.runs[target_side].graph.get_tree();
  const Tree golden = input.has_golden() ? input.runs[golden_side].graph.get_tree() : Tree{};
  const bool is_other_framework =
      input.runs[target_side].properties.dialects != input.runs[input.get_sides().back()].properties.dialects;
  Match match{&input, link_nodes(target, golden, *input.rules, is_other_framework)};
  match.is_different_code_base = is_different_code_base(match);
  match.rows = interleave_trees(target, golden, match.nodes);
  match.rows = group_top_level_calls(match);
  match.row_by_node = {std::vector<int32_t>(target.nodes.size(), no_node),
                       std::vector<int32_t>(golden.nodes.size(), no_node)};
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    for (const Side side : {target_side, golden_side}) {
      const int32_t index = match.rows[row].get_node(side);
      if (index == no_node) continue;
      // A node may appear in several rows. Its primary row is the one that it shares with its counterpart.
      int32_t& primary_row = match.row_by_node[side][index];
      if (primary_row == no_node ||
          match.nodes.counterparts[side][index] == match.rows[row].get_node(get_other_side(side)))
        primary_row = row;
    }
  }
  link_slots(match);
  if (input.has_baseline()) find_baseline_operands(match);
  return match;
}

}  // namespace rankdiff
