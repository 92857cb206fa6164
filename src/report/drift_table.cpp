#include "report/drift_table.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "rankdiff/core/text.hpp"

namespace rankdiff {

StepColumns::StepColumns(std::span<const int> steps, size_t max_columns)
    : steps_(steps), steps_per_column_(std::max<size_t>(1, (steps.size() + max_columns - 1) / max_columns)) {}

size_t StepColumns::find_column(int step) const {
  return std::min<size_t>(std::ranges::lower_bound(steps_, step) - steps_.begin(), steps_.size() - 1) /
         steps_per_column_;
}

std::vector<std::string> StepColumns::format_names() const {
  std::vector<std::string> names;
  for (size_t first = 0; first < steps_.size(); first += steps_per_column_)
    names.push_back(format_ranges(steps_.subspan(first, std::min(steps_per_column_, steps_.size() - first))));
  return names;
}

void visit_nodes(const ResultFile& result, const std::function<bool(const NodeRow&)>& needs_slots,
                 const std::function<void(const NodeRow&, int64_t, std::span<const SlotRow>)>& visit) {
  constexpr uint64_t batch_rows = 1 << 14;
  const auto has_slots_to_read = [&](const NodeRow& node) { return node.slot_count > 0 && needs_slots(node); };
  Tables tables;
  for (uint64_t first = 0; first < result.get_row_count(nodes_table); first += batch_rows) {
    result.read_table(nodes_table, first, std::min(batch_rows, result.get_row_count(nodes_table) - first), tables);
    uint64_t first_slot = UINT64_MAX, end_slot = 0;
    for (const NodeRow& node : tables.nodes | std::views::filter(has_slots_to_read)) {
      first_slot = std::min<uint64_t>(first_slot, node.first_slot);
      end_slot = std::max(end_slot, uint64_t{node.first_slot} + node.slot_count);
    }
    if (first_slot < end_slot) result.read_table(slots_table, first_slot, end_slot - first_slot, tables);
    for (auto row = static_cast<int64_t>(first); const NodeRow& node : tables.nodes) {
      visit(node, row++,
            has_slots_to_read(node) ? std::span(tables.slots).subspan(node.first_slot - first_slot, node.slot_count)
                                    : std::span<SlotRow>());
    }
  }
}

std::string format_weight_name(Symbol module, Symbol slot) {
  const std::string_view name = get_text(slot);
  return fmt::format("{}{}", get_text(module), name.substr(std::min(name.find('.'), name.size())));
}

}  // namespace rankdiff
