// Selects the data that fits into the HTML report, and writes the index of its parts.
#include "rankdiff/report/html.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "rankdiff/core/text.hpp"
#include "rankdiff/core/version.hpp"
#include "rankdiff/report/descriptions.hpp"
#include "rankdiff/report/drift.hpp"
#include "rankdiff/report/html_page.hpp"
#include "rankdiff/report/html_parts.hpp"

namespace rankdiff {
namespace {
using Json = nlohmann::ordered_json;

Json build_enum_names_json() {
  Json names;
  for (const TableSchema& schema : get_schemas()) {
    for (const Column& column : schema.columns) {
      if (column.meaning == Column::Meaning::name)
        names[std::string(column.enum_name)] = std::vector(column.names.begin(), column.names.end());
    }
  }
  for (int reason = 0; reason < reason_count; ++reason)
    names["reason_text"].push_back(get_description(static_cast<Reason>(reason)));
  for (size_t basis = 0; basis < get_names(Basis{}).size(); ++basis)
    names["basis_text"].push_back(get_description(static_cast<Basis>(basis)));
  for (int absence = 0; absence < unmatched_reason_count; ++absence)
    names["absence_text"].push_back(get_description(static_cast<UnmatchedReason>(absence)));
  names["counted"] = coverage_category_names;
  return names;
}

constexpr size_t max_columns = 25, max_weights = 100;

// Returns null if `drift` has no lines.
Json build_drift_json(const DriftTable& drift, bool is_history = false) {
  if (drift.lines.empty()) return nullptr;
  Json lines = Json::array();
  for (const DriftTable::Line& line : drift.lines) {
    Json cells = Json::array();
    for (const DriftTable::Cell& cell : line.cells) {
      cells.push_back(
          {{"value", cell.value}, {"row", cell.row}, {"grade", cell.is_origin ? "origin" : get_name(cell.status)}});
    }
    lines.push_back({{"name", line.name}, {"is_weight", line.is_weight}, {"cells", std::move(cells)}});
  }
  return {{"columns", drift.columns},
          {"lines", std::move(lines)},
          {"weights", drift.weight_count},
          {"is_history", is_history}};
}

class HtmlWriter {
 public:
  HtmlWriter(const ResultFile& result, OutputFile& file, double megabytes)
      : result_(result),
        row_reader_(result),
        overview_(result, row_reader_),
        page_(file),
        megabytes_(megabytes),
        tree_parts_(overview_.get_micro_steps().size(), -1) {}

  void write_page() {
    for (const Divergence& origin : result_.get_summary().origins) add_origin(origin);
    const std::vector<size_t> micro_steps = sort_micro_steps_by_priority();
    // Add trees first: a tree is useful without its slots, and takes a sixth of their size.
    for (const size_t micro_step : micro_steps) {
      if (tree_parts_[micro_step] < 0 && (micro_step == micro_steps[0] || is_below_size_limit(1.0 / 3)))
        add_tree(micro_step);
    }
    for (const size_t micro_step : micro_steps) {
      if (!is_below_size_limit(1)) break;
      if (tree_parts_[micro_step] < 0) add_tree(micro_step);
      add_micro_step_details(overview_.get_micro_steps()[micro_step]);
    }
    write_index(add_steps());
  }

 private:
  bool is_below_size_limit(double fraction) const {
    constexpr uint64_t compressed_row_bytes = 6;
    return static_cast<double>(page_.get_byte_count() + compressed_row_bytes * step_row_count_) <
           fraction * megabytes_ * 1e6;
  }

  // Returns the run whose recorded values are the denominator of the summary's coverage.
  Side get_coverage_side() const {
    return result_.get_summary().has_golden() && !result_.get_summary().selects_ranks ? golden_side : target_side;
  }

  void add_origin(const Divergence& origin) {
    const size_t index = overview_.find_micro_step_index(origin.row);
    const HtmlMicroStep& micro_step = overview_.get_micro_steps()[index];
    if (tree_parts_[index] < 0) add_tree(index);
    const uint64_t row = origin.row;
    const uint64_t slots_row = find_blamed_slot_node(
        origin, row_reader_.read_node_range(micro_step.first_row, micro_step.first_row + micro_step.row_count));
    add_details(row, row + 1);
    if (slots_row != row) add_details(slots_row, slots_row + 1);
    blamed_rows_.push_back(slots_row);
  }

  // Orders the micro-steps: those whose tree is already added, then those with origins, errors and warnings. Ties keep
  // execution order.
  std::vector<size_t> sort_micro_steps_by_priority() const {
    std::vector<size_t> order(tree_parts_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t index) {
      const HtmlMicroStep& micro_step = overview_.get_micro_steps()[index];
      return std::tuple(tree_parts_[index] < 0, micro_step.origin_count == 0, micro_step.error_count == 0,
                        micro_step.warning_count == 0, index);
    });
    return order;
  }

  void add_tree(size_t index) {
    const HtmlMicroStep& micro_step = overview_.get_micro_steps()[index];
    const NodeRange range =
        row_reader_.read_node_range(micro_step.first_row, micro_step.first_row + micro_step.row_count);
    const std::vector<SlotDigest> digests =
        compute_slot_digests(range, row_reader_.read_tensors(range), get_coverage_side());
    tree_parts_[index] =
        page_.add_part(part_encoder_.encode_tree(range.nodes, digests, overview_, !result_.get_summary().has_golden()));
    const std::vector<LinkRow> links =
        row_reader_.read_links(micro_step.first_row, micro_step.first_row + micro_step.row_count);
    step_row_count_ +=
        links.size() +
        (links_by_step_.contains(micro_step.step) ? 0 : overview_.get_heat_cells(micro_step.step).size());
    std::ranges::copy(links, std::back_inserter(links_by_step_[micro_step.step]));
  }

  Json add_steps() {
    std::map<std::string, int> steps;
    for (const auto& [step, links] : links_by_step_)
      steps[std::to_string(step)] = page_.add_part(part_encoder_.encode_step(overview_.get_heat_cells(step), links));
    return steps;
  }

  // Splits the slots into parts that decompress quickly, with fewer nodes per part if there are many per-rank values.
  void add_micro_step_details(const HtmlMicroStep& micro_step) {
    const double values_per_slot = static_cast<double>(result_.get_row_count(rank_values_table)) /
                                   static_cast<double>(result_.get_row_count(slots_table) + 1);
    const auto nodes_per_part = static_cast<uint64_t>(1 + 4096 / (1 + values_per_slot / 4));
    const uint64_t end = micro_step.first_row + micro_step.row_count;
    for (uint64_t first = micro_step.first_row; first < end && is_below_size_limit(1); first += nodes_per_part)
      add_details(first, std::min(first + nodes_per_part, end));
  }

  void add_details(uint64_t first_row, uint64_t end_row) {
    NodeRange range = row_reader_.read_node_range(first_row, end_row);
    const uint64_t first = range.first_slot, end = range.get_end_slot();
    if (first == end) return;
    const int part = page_.add_part(part_encoder_.encode_details(row_reader_.read_details(std::move(range))));
    details_.push_back({{"first_slot", first}, {"end_slot", end}, {"part", part}});
  }

  void write_index(const Json& steps) {
    Json micro_steps = Json::array();
    for (const HtmlMicroStep& micro_step : overview_.get_micro_steps()) {
      micro_steps.push_back(
          {{"step", micro_step.step},
           {"replica", micro_step.replica},
           {"replicas", format_ranges(std::vector(micro_step.replicas.begin(), micro_step.replicas.end()))},
           {"micro_step", micro_step.micro_step},
           {"first_row", micro_step.first_row},
           {"rows", micro_step.row_count},
           {"counts",
            {micro_step.origin_count, micro_step.error_count, micro_step.warning_count, micro_step.unmatched_count,
             micro_step.overflow_count, micro_step.unjudged_count, micro_step.inferred_match_count}},
           {"part", tree_parts_[micro_steps.size()]}});
    }
    Tables tables;
    result_.read_table(ranks_table, tables);
    const bool has_steps = result_.get_summary().steps.size() > 1, is_history = !result_.get_summary().has_golden();
    const auto compute_step_table = is_history ? compute_history_table : compute_drift_table;
    const Json index = {
        {"version", get_version()},
        {"summary", Json::parse(to_json(result_.get_summary()))},
        {"blamed_rows", blamed_rows_},
        {"covered_side", get_name(get_coverage_side())},
        {"names", build_enum_names_json()},
        {"units", std::move(micro_steps)},
        {"steps", steps},
        {"details", details_},
        {"drift", build_drift_json(has_steps ? compute_step_table(result_, max_columns, max_weights) : DriftTable(),
                                   is_history)},
        {"tokens", build_drift_json(compute_token_error_table(result_, max_columns))},
        {"slot_count", result_.get_row_count(slots_table)},
        {"megabytes", megabytes_},
        {"ranks", page_.add_part(part_encoder_.encode_ranks(tables.ranks))},
        {"texts", part_encoder_.get_strings()}};
    page_.finish_page(index.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
  }

  const ResultFile& result_;
  HtmlRowReader row_reader_;
  const HtmlOverview overview_;
  HtmlPage page_;
  HtmlPartEncoder part_encoder_;
  double megabytes_;
  std::vector<int> tree_parts_;  // per micro-step: part index of its tree, or -1
  std::map<int, std::vector<LinkRow>> links_by_step_;
  uint64_t step_row_count_ = 0;  // number of links and heat cells, which are written last
  Json details_ = Json::array();
  std::vector<uint64_t> blamed_rows_;  // per origin: row of the node that holds its slot
};

}  // namespace

void write_html(const ResultFile& result, OutputFile& page, double megabytes) {
  HtmlWriter(result, page, megabytes).write_page();
}

}  // namespace rankdiff
