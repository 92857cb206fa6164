#include "rankdiff/report/node_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/report/descriptions.hpp"
#include "rankdiff/report/replicas.hpp"
#include "rankdiff/report/summary_text.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_other_matches = 8;

std::vector<size_t> find_nodes(const std::vector<NodeRow>& nodes, ReplicaIndex& replicas, const NodeQuery& query) {
  const int64_t requested_row =
      query.name.starts_with('#') ? parse_integer(query.name.substr(1)).value_or(no_row) : no_row;
  const auto matches_name = [&](Symbol pattern, int32_t call) {
    return !is_empty(pattern) && matches_pattern(query.name, fill_pattern(get_text(pattern), call));
  };
  const auto is_in_replica = [&](const NodeRow& node) {
    return !query.replica || *query.replica == node.replica ||
           std::ranges::binary_search(replicas.get_replicas(node.sides[target_side].ranks), *query.replica);
  };
  // A weight's name, `<module path>.<parameter>`, selects its module.
  const std::string_view name = query.name, last_component = name.substr(name.rfind('.') + 1);
  const bool is_weight_name =
      last_component != name && (last_component.contains("weight") || last_component.contains("bias"));
  const std::string_view module_path = is_weight_name ? name.substr(0, name.rfind('.')) : name;
  std::vector<size_t> found, fallback_matches;
  for (size_t row = 0; row < nodes.size(); ++row) {
    const NodeRow& node = nodes[row];
    if (query.step.value_or(node.step) != node.step || !is_in_replica(node) ||
        query.micro_step.value_or(node.micro_step) != node.micro_step)
      continue;
    const bool matches_path = node.kind == NodeKind::module && matches_pattern(query.name, get_text(node.module));
    if (static_cast<int64_t>(row) == requested_row || matches_path ||
        matches_name(node.get_displayed_side().name, node.get_displayed_side().call)) {
      found.push_back(row);
    } else if (matches_name(node.sides[golden_side].name, node.sides[golden_side].call) ||
               matches_name(node.recorded_name, node.sides[target_side].call) ||
               (node.kind == NodeKind::module && get_text(node.module) == module_path)) {
      fallback_matches.push_back(row);
    }
  }
  return found.empty() ? fallback_matches : found;
}

// Reads the rows of `table` with `key` in [first, end), by binary search. The table must be sorted by `key`.
template <class Key>
void read_range(const ResultFile& file, TableIndex table, Key key, uint64_t first, uint64_t end, Tables& output) {
  const auto rows = std::views::iota(uint64_t{0}, file.get_row_count(table));
  const auto find_lower_bound = [&](uint64_t bound) {
    return static_cast<uint64_t>(std::ranges::partition_point(rows,
                                                              [&](uint64_t row) {
                                                                file.read_table(table, row, 1, output);
                                                                return key(output) < bound;
                                                              }) -
                                 rows.begin());
  };
  const uint64_t begin = find_lower_bound(first);
  file.read_table(table, begin, std::max(begin, find_lower_bound(end)) - begin, output);
}

// Prints "-" for a statistic that was not recorded, to distinguish it from NaN.
std::string format_statistics_line(const std::array<double, 4>& values, uint8_t known) {
  const auto format_statistic = [&](size_t i, KnownField statistic_bit) {
    return (known & statistic_bit) != 0 ? fmt::format("{:.7g}", values[i]) : "-";
  };
  return fmt::format("max {:<14} min {:<14} mean {:<14} norm {}", format_statistic(0, known_extremes),
                     format_statistic(1, known_extremes), format_statistic(2, known_mean),
                     format_statistic(3, known_norm));
}

// Returns the Known bits of `row`, which stores unrecorded statistics as NaN. A NaN counts as a real value only if
// `dtype` is floating-point and the maximum is not finite.
uint8_t get_known_statistics(const RankValueRow& row, DType dtype) {
  const bool may_be_nan = is_floating(dtype) && !std::isfinite(row.stats[0]);
  const auto get_bit_if_recorded = [&](size_t i, KnownField statistic_bit) {
    return std::isnan(row.stats[i]) && !may_be_nan ? 0 : statistic_bit;
  };
  return get_bit_if_recorded(0, known_extremes) | get_bit_if_recorded(2, known_mean) |
         get_bit_if_recorded(3, known_norm);
}

// Returns a position such as "[3, 0, 17], on rank 2". Files of the first release have only the flat index.
std::string format_worst_position(const TensorRow& tensor) {
  const std::string position = !is_empty(tensor.worst_position)
                                   ? escape_control_characters(get_text(tensor.worst_position))
                                   : fmt::format("flat index {}", tensor.worst_index);
  return tensor.worst_rank < 0 ? position : fmt::format("{}, on rank {}", position, tensor.worst_rank);
}

class NodePrinter {
 public:
  NodePrinter(const ResultFile& file, const std::vector<NodeRow>& nodes, ReplicaIndex& replicas, size_t row)
      : summary_(file.get_summary()),
        nodes_(nodes),
        node_(nodes[row]),
        replicas_(replicas.get_replicas(node_.sides[target_side].ranks)),
        row_(row) {
    const uint64_t end_slot = node_.first_slot + node_.slot_count;
    file.read_table(slots_table, node_.first_slot, node_.slot_count, node_tables_);
    read_range(
        file, rank_values_table, [](const Tables& single_row) { return single_row.rank_values[0].slot; },
        node_.first_slot, end_slot, node_tables_);
    read_range(
        file, tensors_table, [](const Tables& single_row) { return single_row.tensors[0].slot; }, node_.first_slot,
        end_slot, node_tables_);
    read_range(
        file, links_table, [](const Tables& single_row) { return single_row.links[0].node; }, row, row + 1,
        node_tables_);
  }

  std::string format_node() {
    add_heading();
    for (uint32_t i = 0; i < node_.slot_count; ++i) add_slot(node_tables_.slots[i], node_.first_slot + i);
    if (!node_tables_.links.empty()) add_line("\nCommunication");
    for (const LinkRow& link : node_tables_.links) {
      add_line("  {} rank {}: {} number {} on {}", get_name(link.side), link.rank, get_name(link.operation),
               link.sequence, to_printable(link.channel));
    }
    if (!is_empty(node_.get_displayed_side().stack)) add_line("\nStack");
    for (const std::string_view frame : split(get_text(node_.get_displayed_side().stack), '\n')) {
      if (!frame.empty()) add_line("  {}", escape_control_characters(frame));
    }
    return std::move(text_);
  }

 private:
  template <class... Args>
  void add_line(fmt::format_string<Args...> format, Args&&... args) {
    text_ += fmt::format(format, std::forward<Args>(args)...) + "\n";
  }
  static std::string to_printable(Symbol symbol) { return escape_control_characters(get_text(symbol)); }

  void add_heading() {
    add_line("{}  (#{})", escape_control_characters(node_.get_displayed_side().format_full_name()), row_);
    add_line("  status   {}{}: {}", get_name(node_.status),
             node_.cause == Cause::none ? "" : fmt::format(", {}", get_name(node_.cause)),
             get_description(node_.reason));
    const auto origin = std::ranges::find(summary_.origins, static_cast<int64_t>(row_), &Divergence::row);
    if (origin != summary_.origins.end()) add_line("  why      {}", escape_control_characters(origin->explanation));
    if (!is_empty(node_.blamed_ranks)) add_line("  blames   rank(s) {}", to_printable(node_.blamed_ranks));
    const int replica = origin != summary_.origins.end() ? origin->replica
                        : replicas_.empty()              ? node_.replica
                                                         : replicas_[0];
    add_line("  where    {}{}",
             format_step_position(node_.step, replica, node_.micro_step, node_.direction,
                                  summary_.runs[target_side].layout.layout.dp > 1),
             replicas_.size() > 1
                 ? fmt::format("; replicas {} share experts and are compared together", format_ranges(replicas_))
                 : "");
    if (!is_empty(node_.module)) add_line("  module   {}", to_printable(node_.module));
    if (node_.parent != no_row)
      add_line("  parent   {}  (#{})",
               escape_control_characters(nodes_[node_.parent].get_displayed_side().format_full_name()), node_.parent);
    if (node_.basis != Basis::none)
      add_line("  paired   {}{}", get_description(node_.basis),
               node_.basis == Basis::name || node_.basis == Basis::mapping ? "" : " (inferred)");
    if (!is_empty(node_.source)) add_line("  source   {}", to_printable(node_.source));
    for (const Side side : {target_side, golden_side}) {
      const NodeSide& side_data = node_.sides[side];
      if (!side_data.exists() || is_empty(side_data.ranks)) continue;
      const std::string recorded =
          fill_pattern(get_text(side == target_side ? node_.recorded_name : side_data.name), side_data.call);
      add_line(
          "  {:<8} rank(s) {}{}{}", get_name(side), to_printable(side_data.ranks),
          recorded == node_.get_displayed_side().format_full_name() ? ""
                                                                    : ", as " + escape_control_characters(recorded),
          side_data.overflow == Overflow::none ? "" : fmt::format("; overflow level {}", get_name(side_data.overflow)));
    }
  }

  void add_slot(const SlotRow& slot, uint32_t index) {
    const std::string error_text =
        std::isnan(slot.error) ? "" : fmt::format(" (error {:.2g}, tolerance {:.2g})", slot.error, slot.tolerance);
    add_line("\n{}: {}; {}{}", to_printable(slot.name), get_name(slot.status), get_description(slot.reason),
             error_text);
    for (const Side side : {target_side, golden_side}) {
      const SlotSide& side_data = slot.sides[side];
      if (!side_data.exists()) continue;
      if (slot.kind != ValueKind::tensor) {
        add_line("  {:<8} {}", get_name(side), to_printable(side_data.value_text));
      } else {
        std::string placement = side_data.placement == Placement::single
                                    ? ""
                                    : fmt::format(" on each rank, {}", get_name(side_data.placement));
        if (side_data.tp_placement != side_data.placement && side_data.tp_placement != Placement::single)
          placement += fmt::format(" ({} over tp)", get_name(side_data.tp_placement));
        add_line("  {:<8} {} {}{}", get_name(side), get_name(side_data.dtype), to_printable(side_data.value_text),
                 placement);
        if (side_data.known != 0)
          add_line("    {:<10} {}", side_data.placement == Placement::single ? "" : "merged",
                   format_statistics_line(
                       {side_data.stats.max, side_data.stats.min, side_data.stats.mean, side_data.stats.norm},
                       side_data.known));
      }
      for (const RankValueRow& rank_value : node_tables_.rank_values) {
        if (rank_value.slot == index && rank_value.side == side)
          add_line("    rank {:<5} {}", rank_value.rank,
                   format_statistics_line(
                       {rank_value.stats[0], rank_value.stats[1], rank_value.stats[2], rank_value.stats[3]},
                       get_known_statistics(rank_value, side_data.dtype)));
      }
    }
    const auto tensor = std::ranges::find(node_tables_.tensors, index, &TensorRow::slot);
    if (tensor == node_tables_.tensors.end()) return;
    if (tensor->is_estimate == OptionalBool::yes) return add_estimate(*tensor);
    add_tensor(*tensor);
  }

  void add_estimate(const TensorRow& tensor) {
    add_line("  elements relative L2 {:.3g}, distance {:.3g}, estimated from sketches", tensor.relative_l2,
             tensor.euclidean_distance);
    if (!is_empty(tensor.worst_position))
      add_line("           worst row at {}: its error is {:.3g} times the RMS row norm", format_worst_position(tensor),
               tensor.worst_row_error);
    if (tensor.limit_source != LimitSource::none) {
      add_line("           slope {:.3g} with a standard error of {:.2g}", tensor.slope, tensor.slope_error);
      add_line("           limits from the {}: L2 {:.3g}, slope {:.3g}, row {:.3g}", get_name(tensor.limit_source),
               tensor.l2_limit, tensor.slope_limit, tensor.row_limit);
    }
    if (!std::isnan(tensor.baseline_relative_l2))
      add_line("  baseline relative L2 {:.3g}", tensor.baseline_relative_l2);
  }

  void add_tensor(const TensorRow& tensor) {
    add_line("  elements relative L2 {:.3g}, cosine {:.9g}, RMSE {:.3g}, MERE {:.3g}, MARE {:.3g}", tensor.relative_l2,
             tensor.cosine, tensor.rmse, tensor.mere, tensor.mare);
    if (tensor.worst_index >= 0)
      add_line("           worst at {}: target {:.7g}, golden {:.7g}", format_worst_position(tensor),
               tensor.worst_target, tensor.worst_golden);
    if (tensor.dual_benchmark_passes == OptionalBool::unrecorded) return;
    const auto format_outcome = [](OptionalBool flag) {
      return flag == OptionalBool::yes ? "passes" : flag == OptionalBool::no ? "fails" : "does not apply";
    };
    add_line("  baseline relative L2 {:.3g}, RMSE {:.3g}; the dual benchmark {}, the small-value rule {}",
             tensor.baseline_relative_l2, tensor.baseline_rmse, format_outcome(tensor.dual_benchmark_passes),
             format_outcome(tensor.small_values_pass));
  }

  const Summary& summary_;
  const std::vector<NodeRow>& nodes_;
  const NodeRow& node_;
  std::vector<int> replicas_;
  size_t row_;
  Tables node_tables_;
  std::string text_;
};

}  // namespace

std::string format_node_details(const ResultFile& file, const NodeQuery& query) {
  Tables tables;
  file.read_table(nodes_table, tables);
  const std::vector<NodeRow>& nodes = tables.nodes;
  ReplicaIndex replicas(file);
  std::vector<size_t> found = find_nodes(nodes, replicas, query);
  if (found.empty()) fail("no node or module is named '{}'; use * as a wildcard", query.name);
  std::ranges::stable_sort(found, {}, [&](size_t row) {
    return std::tuple(nodes[row].cause != Cause::origin, nodes[row].status != Status::error,
                      nodes[row].status != Status::warning);
  });
  std::string text = NodePrinter(file, nodes, replicas, found[0]).format_node();
  if (found.size() > 1)
    text += fmt::format("\n{} more node(s) match; select one as '#<row>', or give --step, --replica or --micro-step\n",
                        found.size() - 1);
  for (size_t i = 1; i < std::min(found.size(), max_other_matches + 1); ++i) {
    const NodeRow& node = nodes[found[i]];
    text += fmt::format("  #{:<8} {:<10} {}\n", found[i], get_name(node.status),
                        escape_control_characters(node.get_displayed_side().format_full_name()));
  }
  return text;
}

}  // namespace rankdiff
