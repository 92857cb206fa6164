#include "rankdiff/report/html_rows.hpp"

namespace rankdiff {

HtmlRowReader::HtmlRowReader(const ResultFile& result)
    : nodes_(result, nodes_table, &Tables::nodes),
      slots_(result, slots_table, &Tables::slots),
      links_(result, links_table, &Tables::links),
      rank_values_(result, rank_values_table, &Tables::rank_values),
      tensors_(result, tensors_table, &Tables::tensors) {}

NodeRange HtmlRowReader::read_node_range(uint64_t first_row, uint64_t end_row) {
  NodeRange node_range{.first_row = first_row, .nodes = read_nodes(first_row, end_row)};
  uint64_t first = UINT64_MAX, end = 0;
  for (const NodeRow& node : node_range.nodes) {
    if (node.slot_count == 0) continue;
    first = std::min<uint64_t>(first, node.first_slot);
    end = std::max(end, uint64_t{node.first_slot} + node.slot_count);
  }
  node_range.first_slot = std::min(first, end);
  node_range.slots = slots_.read_rows(node_range.first_slot, end);
  return node_range;
}

std::vector<LinkRow> HtmlRowReader::read_links(uint64_t first_row, uint64_t end_row) {
  return links_.read_rows_by_key(&LinkRow::node, first_row, end_row);
}

std::vector<TensorRow> HtmlRowReader::read_tensors(const NodeRange& range) {
  return tensors_.read_rows_by_key(&TensorRow::slot, range.first_slot, range.get_end_slot());
}

Tables HtmlRowReader::read_details(NodeRange range) {
  Tables tables{
      .rank_values = rank_values_.read_rows_by_key(&RankValueRow::slot, range.first_slot, range.get_end_slot()),
      .tensors = read_tensors(range)};
  tables.slots = std::move(range.slots);
  return tables;
}

}  // namespace rankdiff
