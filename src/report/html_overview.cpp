#include "rankdiff/report/html_overview.hpp"

#include <algorithm>
#include <utility>

#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/module_names.hpp"

namespace rankdiff {

HtmlOverview::HtmlOverview(const ResultFile& result, HtmlRowReader& rows) : LayerIndex(result), replicas_(result) {
  constexpr uint64_t batch_rows = 1 << 12;
  const uint64_t end = result.get_row_count(nodes_table);
  for (uint64_t row = 0; row < end;) {
    for (const NodeRow& node : rows.read_nodes(row, std::min(row + batch_rows, end))) {
      count_node(node, row);
      add_to_heat_map(node, row++);
      if (node.kind == NodeKind::module && node.sides[golden_side].exists())
        golden_modules_.try_emplace(node.sides[golden_side].name);
    }
  }
  resolve_golden_module_paths(restore_naming_rules(result.get_summary().config));
}

Symbol HtmlOverview::get_golden_module(const NodeRow& node) const {
  const bool is_pair = node.kind == NodeKind::module && std::ranges::all_of(node.sides, &NodeSide::exists);
  return is_pair ? golden_modules_.at(node.sides[golden_side].name) : Symbol{};
}

void HtmlOverview::resolve_golden_module_paths(const Rules& rules) {
  const auto parse_name_pattern = [](Symbol pattern) { return parse_call_name(fill_pattern(get_text(pattern), 0)); };
  std::vector<CallName> calls;
  for (const auto& [name, path] : golden_modules_) calls.push_back(parse_name_pattern(name));
  const FlatMap<Symbol, ModuleName> modules = parse_module_names(calls, rules);
  for (auto entry = golden_modules_.begin(); entry != golden_modules_.end(); ++entry)
    entry.value() = get_or_default(modules, parse_name_pattern(entry->first).stem, {}).path;
}

size_t HtmlOverview::find_micro_step_index(uint64_t row) const {
  return std::ranges::upper_bound(micro_steps_, row, {}, &HtmlMicroStep::first_row) - micro_steps_.begin() - 1;
}

void HtmlOverview::count_node(const NodeRow& node, uint64_t row) {
  const auto get_micro_step_key = [](const auto& entry) {
    return std::tuple(entry.step, entry.replica, entry.micro_step);
  };
  if (micro_steps_.empty() || get_micro_step_key(micro_steps_.back()) != get_micro_step_key(node)) {
    micro_steps_.push_back({node.step, node.replica, node.micro_step, row});
    micro_steps_.back().replicas = {node.replica};
    last_ranks_ = {};
    heat_cells_by_step_.try_emplace(node.step);
  }
  HtmlMicroStep& micro_step = micro_steps_.back();
  ++micro_step.row_count;
  micro_step.origin_count += node.cause == Cause::origin;
  micro_step.error_count += node.status == Status::error;
  micro_step.warning_count += node.status == Status::warning;
  micro_step.unmatched_count += node.status == Status::unmatched;
  micro_step.overflow_count += std::ranges::max(node.sides, {}, &NodeSide::overflow).overflow != Overflow::none;
  micro_step.unjudged_count += node.status == Status::unjudged;
  micro_step.inferred_match_count +=
      node.basis != Basis::none && node.basis != Basis::name && node.basis != Basis::mapping;
  const Symbol ranks = node.sides[target_side].ranks;
  if (std::exchange(last_ranks_, ranks) != ranks) micro_step.replicas.insert_range(replicas_.get_replicas(ranks));
}

void HtmlOverview::add_to_heat_map(const NodeRow& node, uint32_t row) {
  using Grade = HeatCell::Grade;
  if (!is_judged(node.status) || node.kind == NodeKind::collection) return;
  const Symbol ranks = node.sides[target_side].ranks;
  HeatCell cell{get_layer(node.module), ranks, node.direction, Grade::pass, row, 0};
  if (node.status != Status::pass) {
    if (!is_empty(node.blamed_ranks) && node.blamed_ranks != ranks) {
      add_cell(node.step, {cell.layer, ranks, node.direction});  // for the ranks that are not blamed
      cell.ranks = node.blamed_ranks;
    }
    cell.grade = node.status == Status::warning ? Grade::warning
                 : node.cause == Cause::origin  ? Grade::origin
                                                : Grade::inherited;
  }
  if (node.error > 0 && node.tolerance > 0) cell.error_ratio = node.error / node.tolerance;
  add_cell(node.step, cell);
}

void HtmlOverview::add_cell(int step, const HeatCell& cell) {
  std::vector<HeatCell>& cells = heat_cells_by_step_[step];
  const auto [entry, is_new] =
      cell_indices_.try_emplace(combine_hashes(step, cell.layer, cell.ranks, cell.direction, cell.grade), cells.size());
  if (is_new) {
    cells.push_back(cell);
  } else if (cell.grade == HeatCell::Grade::pass && cell.error_ratio > cells[entry->second].error_ratio) {
    cells[entry->second] = cell;
  }
}

}  // namespace rankdiff
