#include "rankdiff/report/drift.hpp"

#include <fmt/format.h>

#include <ranges>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/report/html_rows.hpp"
#include "rankdiff/report/layers.hpp"
#include "report/drift_table.hpp"

namespace rankdiff {
namespace {

auto get_severity(const DriftTable::Cell& cell) {
  return std::tuple(cell.is_origin, cell.status == Status::error, cell.row != no_row, cell.value > 0 ? cell.value : 0);
}

void keep_more_severe(DriftTable::Cell& worst, const DriftTable::Cell& cell) {
  if (get_severity(cell) > get_severity(worst)) worst = cell;
}

// Prints each cell's value times `factor`.
std::string format_cells(const DriftTable& table, std::string_view axis, double factor, int digit_count) {
  const size_t width = std::max<size_t>(5 + digit_count, table.columns.empty() ? 0 : table.columns.back().size());
  std::string text;
  for (const std::string& column : table.columns) text += fmt::format("{:>{}} ", column, width);
  text += fmt::format(" {}\n", axis);
  for (const DriftTable::Line& line : table.lines) {
    for (const DriftTable::Cell& cell : line.cells) {
      const double value = factor * cell.value;
      text += fmt::format(
          "{:>{}}{}",
          std::isnan(value) ? "-" : fmt::format("{:.{}g}", value, value >= 99.5 && value < 999 ? 3 : digit_count),
          width,
          cell.is_origin                 ? '*'
          : cell.status == Status::error ? '!'
                                         : ' ');
    }
    text += fmt::format(" {}\n", escape_control_characters(line.name));
  }
  return text;
}

class DriftReader {
 public:
  DriftReader(const ResultFile& result, size_t max_columns)
      : result_(result), layers_(result), columns_(result.get_summary().steps, max_columns) {}

  DriftTable read_table() {
    drift_.columns = columns_.format_names();
    // Weights do not change within a step, so only those of micro-step 0 are read.
    visit_nodes(
        result_, [](const NodeRow& node) { return node.kind == NodeKind::module && node.micro_step == 0; },
        [&](const NodeRow& node, int64_t row, std::span<const SlotRow> slots) { add_node(node, row, slots); });
    for (const Divergence& origin : result_.get_summary().origins) {
      if (origin.kind == Reason::update) mark_wrong_update(origin);
    }
    return std::move(drift_);
  }

 private:
  // The origin is an optimizer's call, and the weight's own slots may be suppressed as drift. Marks the weight and its
  // layer in the origin's step, and the weight wherever it later exceeds its tolerance. Other weights
  // that exceed theirs become warnings, because the summary does not name every weight with a wrong update.
  void mark_wrong_update(const Divergence& origin) {
    const size_t column = columns_.find_column(origin.step);
    if (column >= drift_.columns.size()) return;
    const DriftTable::Cell origin_cell{NAN, origin.row, Status::error, true};
    if (const Symbol layer = layers_.get_layer(intern(origin.module)); !is_empty(layer))
      add_cell(layer, {}, column, origin_cell);
    for (DriftTable::Line& line : drift_.lines) {
      if (!line.is_weight) continue;
      const bool is_blamed =
          line.cells[column].is_origin || origin.explanation.contains(fmt::format(" {} ", line.name));
      if (is_blamed) keep_more_severe(line.cells[column], origin_cell);
      for (DriftTable::Cell& cell : line.cells | std::views::drop(column + 1)) {
        if (cell.value > 1 && cell.status != Status::error) cell.status = is_blamed ? Status::error : Status::warning;
      }
    }
  }

  void add_node(const NodeRow& node, int64_t row, std::span<const SlotRow> slots) {
    if (drift_.columns.empty() || !is_judged(node.status)) return;
    const size_t column = columns_.find_column(node.step);
    const bool is_origin = node.cause == Cause::origin;
    if (const Symbol layer = layers_.get_layer(node.module);
        !is_empty(layer) && (node.kind != NodeKind::api || is_origin))
      add_cell(layer, {}, column, {node.error / node.tolerance, row, node.status, is_origin});
    for (const SlotRow& slot : slots) {
      if (slot.section == Section::parameter && slot.tolerance >= 0)
        add_cell(node.module, slot.name, column,
                 {slot.error / slot.tolerance, row, slot.status,
                  is_origin && (node.reason == Reason::update || node.reason == Reason::parameter) && slot.error > 0});
    }
  }

  void add_cell(Symbol module, Symbol slot, size_t column, const DriftTable::Cell& cell) {
    const auto [entry, is_new] = line_indices_.try_emplace(combine_hashes(module, slot), drift_.lines.size());
    if (is_new) {
      drift_.lines.push_back(
          {format_weight_name(module, slot), !is_empty(slot), std::vector<DriftTable::Cell>(drift_.columns.size())});
    }
    keep_more_severe(drift_.lines[entry->second].cells[column], cell);
  }

  const ResultFile& result_;
  const LayerIndex layers_;
  const StepColumns columns_;
  DriftTable drift_;
  FlatMap<uint64_t, size_t> line_indices_;
};

}  // namespace

DriftTable compute_drift_table(const ResultFile& result, size_t max_columns, size_t max_weights) {
  DriftTable drift = DriftReader(result, max_columns).read_table();
  const auto weights = std::ranges::stable_partition(drift.lines, std::logical_not(), &DriftTable::Line::is_weight);
  drift.weight_count = weights.size();
  if (weights.size() <= max_weights) return drift;
  std::ranges::stable_sort(weights, std::greater(), [](const DriftTable::Line& line) {
    return get_severity(std::ranges::max(line.cells, {}, get_severity));
  });
  drift.lines.resize(drift.lines.size() - weights.size() + max_weights);
  return drift;
}

DriftTable compute_token_error_table(const ResultFile& result, size_t max_columns) {
  DriftTable error_table;
  if (result.get_row_count(tokens_table) == 0) return error_table;
  Tables tables;
  result.read_table(tokens_table, tables);
  const int position_count =
      std::clamp(std::ranges::max(tables.tokens, {}, &TokenRow::position).position, 0, INT32_MAX / 2) + 1;
  const int positions_per_column = (position_count - 1) / static_cast<int>(max_columns) + 1;
  for (int first = 0; first < position_count; first += positions_per_column) {
    const int last = std::min(first + positions_per_column, position_count) - 1;
    error_table.columns.push_back(first < last ? fmt::format("{}-{}", first, last) : fmt::format("{}", first));
  }
  const LayerIndex layers(result);
  FlatMap<Symbol, size_t> line_indices;
  BlockedTable slots(result, slots_table, &Tables::slots);
  BlockedTable nodes(result, nodes_table, &Tables::nodes);
  const std::vector<Divergence>& origins = result.get_summary().origins;
  const auto have_same_slot = [](const TokenRow& a, const TokenRow& b) { return a.slot == b.slot; };
  for (const auto tokens : tables.tokens | std::views::chunk_by(have_same_slot)) {
    const SlotRow slot = slots.read_rows(tokens[0].slot, uint64_t{tokens[0].slot} + 1)[0];
    const NodeRow node = nodes.read_rows(slot.node, uint64_t{slot.node} + 1)[0];
    const Symbol layer = layers.get_layer(node.module);
    if (is_empty(layer) || (!origins.empty() && node.step > origins[0].step)) continue;
    const auto [entry, is_new] = line_indices.try_emplace(layer, error_table.lines.size());
    if (is_new)
      error_table.lines.push_back(
          {std::string(get_text(layer)), false, std::vector<DriftTable::Cell>(error_table.columns.size())});
    // A position averages over the samples, so it can be within the tolerance although one of its tokens is not.
    const float threshold =
        std::fmin(slot.tolerance, std::ranges::max(tokens, {}, &TokenRow::relative_l2).relative_l2 / 2);
    for (const TokenRow& token : tokens) {
      if (token.position < 0 || token.position >= position_count) continue;
      const bool is_error = slot.status == Status::error && !(token.relative_l2 <= threshold);
      keep_more_severe(error_table.lines[entry->second].cells[token.position / positions_per_column],
                       {token.relative_l2, slot.node, is_error ? Status::error : Status::pass,
                        is_error && node.cause == Cause::origin});
    }
  }
  return error_table;
}

std::string format_drift_table(const ResultFile& result) {
  constexpr size_t max_columns = 12, max_weights = 24;
  const bool has_golden = result.get_summary().has_golden();
  const DriftTable drift = (has_golden ? compute_drift_table : compute_history_table)(result, max_columns, max_weights);
  std::string text =
      has_golden
          ? "Largest error / tolerance per step. `*` marks an origin, and `!` any other error. A weight's tolerance "
            "assumes\nidentical gradients, so accumulated round-off can raise its ratio above 1 without an error.\n\n"
          : "The loss, and the norms of weights and gradients, per step; of several steps, the largest.\n"
            "`*` marks an origin, and `!` any other error.\n\n";
  text += format_cells(drift, "step", 1, has_golden ? 2 : 3);
  if (drift.weight_count > max_weights) {
    text += has_golden ? fmt::format("\nShowing the {} worst of {} weights.\n", max_weights, drift.weight_count)
                       : fmt::format("\nShowing the {} of {} weights and gradients that vary most.\n", max_weights,
                                     drift.weight_count);
  }
  return text;
}

std::string format_token_error_table(const ResultFile& result) {
  constexpr size_t max_columns = 16;
  const DriftTable table = compute_token_error_table(result, max_columns);
  if (table.lines.empty())
    fail(
        "--tokens: this result has no errors by token; they need a comparison of layer outputs by sketches or tensors");
  return "Largest relative L2 error of each layer's outputs per token position, in percent. `*` marks an origin, and\n"
         "`!` any other error.\n\n" +
         format_cells(table, "position", 100, 2);
}

}  // namespace rankdiff
