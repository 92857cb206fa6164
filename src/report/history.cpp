// The values of one run, step by step.
#include <algorithm>
#include <map>
#include <ranges>

#include "rankdiff/analysis/result/monitored_value.hpp"
#include "rankdiff/report/drift.hpp"
#include "report/drift_table.hpp"

namespace rankdiff {
namespace {

using Cell = DriftTable::Cell;
using Line = DriftTable::Line;

// Keeps the larger value, or the one that is not finite, and the more severe marks.
void merge_cell(const Cell& cell, Cell& merged) {
  const auto get_severity = [](const Cell& each) { return std::pair(each.is_origin, each.status == Status::error); };
  const bool is_larger = merged.row == no_row || std::isnan(cell.value) || cell.value > merged.value;
  const float value = is_larger ? cell.value : merged.value;
  if (get_severity(cell) > get_severity(merged) || (is_larger && get_severity(cell) == get_severity(merged)))
    merged = cell;
  merged.value = value;
}

// Lines with an origin come first, then those whose values have the widest range.
auto get_priority(const Line& line) {
  float min = INFINITY, max = 0;
  for (const Cell& cell : line.cells) {
    if (cell.value > 0 && std::isfinite(cell.value)) min = std::min(min, cell.value), max = std::max(max, cell.value);
  }
  return std::pair(std::ranges::any_of(line.cells, &Cell::is_origin), max / min);
}

class HistoryReader {
 public:
  HistoryReader(const ResultFile& result, size_t max_columns)
      : result_(result), columns_(result.get_summary().steps, max_columns) {}

  DriftTable read_table(size_t max_weights) {
    const auto needs_slots = [](const NodeRow& node) { return node.kind != NodeKind::gradient; };
    visit_nodes(result_, needs_slots, [&](const NodeRow& node, int64_t row, std::span<const SlotRow> slots) {
      for (const SlotRow& slot : slots) {
        if (const auto kind = find_monitored_kind(node, slot, slots)) add_slot(node, row, slot, *kind);
      }
    });
    DriftTable table{.columns = columns_.format_names(), .weight_count = lines_.size()};
    for (Cell& cell : gradient_square_sums_ | std::views::values) cell.value = std::sqrt(cell.value);
    add_total_line("loss", losses_, table);
    add_total_line("total gradient norm", gradient_square_sums_, table);
    if (lines_.size() > max_weights) std::ranges::stable_sort(lines_, std::greater(), get_priority);
    table.lines.append_range(lines_ | std::views::take(max_weights));
    return table;
  }

 private:
  using CellsByStep = std::map<int, Cell>;

  static void add_to_total(const Cell& cell, float term, Cell& total) {
    const float sum = total.row == no_row ? term : total.value + term;
    merge_cell(cell, total);
    total.value = sum;
  }

  void add_slot(const NodeRow& node, int64_t row, const SlotRow& slot, MonitoredKind kind) {
    const SlotSide& tensor = slot.sides[target_side];
    const auto is_this_slot = [&](const Divergence& origin) {
      return origin.row == row && origin.slot == get_text(slot.name);
    };
    const Cell cell{.value = static_cast<float>(tensor.stats.norm),
                    .row = row,
                    .status = slot.status == Status::error ? Status::error : Status::pass,
                    .is_origin = std::ranges::any_of(result_.get_summary().origins, is_this_slot)};
    if (kind == MonitoredKind::loss && tensor.value_text == intern("[]"))
      add_to_total(cell, static_cast<float>(tensor.stats.mean), losses_[node.step]);
    if (kind == MonitoredKind::loss || kind == MonitoredKind::output || (tensor.known & known_norm) == 0) return;
    if (kind == MonitoredKind::gradient) add_to_total(cell, cell.value * cell.value, gradient_square_sums_[node.step]);
    const std::string name =
        format_weight_name(node.module, slot.name) + (kind == MonitoredKind::gradient ? ".grad" : "");
    const auto [entry, is_new] = line_indices_.try_emplace(name, lines_.size());
    if (is_new) lines_.push_back({name, true, std::vector<Cell>(columns_.size())});
    merge_cell(cell, lines_[entry->second].cells[columns_.find_column(node.step)]);
  }

  void add_total_line(const std::string& name, const CellsByStep& cells, DriftTable& table) const {
    if (cells.empty()) return;
    Line& line = table.lines.emplace_back(name, false, std::vector<Cell>(columns_.size()));
    for (const auto& [step, cell] : cells) merge_cell(cell, line.cells[columns_.find_column(step)]);
  }

  const ResultFile& result_;
  const StepColumns columns_;
  CellsByStep losses_, gradient_square_sums_;
  std::vector<Line> lines_;
  std::map<std::string, size_t> line_indices_;
};

}  // namespace

DriftTable compute_history_table(const ResultFile& result, size_t max_columns, size_t max_weights) {
  if (result.get_summary().steps.empty()) return {};
  return HistoryReader(result, max_columns).read_table(max_weights);
}

}  // namespace rankdiff
