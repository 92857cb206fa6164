#include "analysis/measure/weight_order.hpp"

#include <algorithm>

namespace rankdiff {
namespace {

// Returns the link of the row's first floating-point tensor in `section` that has at least two dimensions, or no_link.
uint32_t find_matrix_link(const Match& match, int32_t row, Section section) {
  const auto links = match.get_links(row);
  const auto link = std::ranges::find_if(links, [&](const Link& candidate) {
    const Value& value = candidate.get_value();
    return candidate.section == section && value.is_float_tensor() && value.get_shape().size() >= 2;
  });
  return link != links.end() ? match.get_index(*link) : no_link;
}

// Returns the link of the input of the next sibling of `row` that has a weight matrix, or no_link.
uint32_t find_next_linear_input(const Match& match, int32_t row) {
  for (int32_t next = match.rows[row].end;
       next < std::ssize(match.rows) && match.rows[next].parent == match.rows[row].parent;
       next = match.rows[next].end) {
    if (find_matrix_link(match, next, Section::parameter) != no_link)
      return find_matrix_link(match, next, Section::input);
  }
  return no_link;
}

bool has_error_between(const RowMeasurements& measurements, uint32_t link, double min_error, double max_error) {
  if (link == no_link) return false;
  const RowErrors& errors = measurements.links[link]->errors;
  return errors.pairing != RowPairing::none && errors.relative_l2 >= min_error && errors.relative_l2 <= max_error;
}

}  // namespace

FlatMap<Symbol, int64_t> find_gated_widths(const MergedGraph& graph) {
  const auto get_last_dimension = [&](const MergedNode& node, Section section) -> int64_t {
    for (const MergedSlot& slot : graph.table.get_slots(node)) {
      const auto shape = graph.table.get_first_value(slot).get_shape();
      if (slot.section == section && graph.table.get_first_value(slot).is_float_tensor() && shape.size() >= 2)
        return shape.back();
    }
    return 0;
  };
  FlatMap<Symbol, int64_t> widths;
  const MergedNode* previous = nullptr;
  for (const MergedNode& node : graph.nodes) {
    if (!node.is_module() || node.name.backward) continue;
    // A QKV projection may also be twice as wide as the attention output, so attention resets `previous`.
    const auto is_float_input = [&](const MergedSlot& slot) {
      return slot.section == Section::input && graph.table.get_first_value(slot).is_float_tensor();
    };
    constexpr int attention_input_count = 3;
    if (std::ranges::count_if(graph.table.get_slots(node), is_float_input) >= attention_input_count) previous = nullptr;
    if (get_last_dimension(node, Section::parameter) == 0) continue;
    if (previous != nullptr && previous->parent == node.parent &&
        get_last_dimension(*previous, Section::output) == 2 * get_last_dimension(node, Section::input)) {
      widths[previous->path] = get_last_dimension(*previous, Section::output);
      if (node.parent != no_node)
        widths[graph.nodes[node.parent].path] = get_last_dimension(*previous, Section::output);
    }
    previous = &node;
  }
  return widths;
}

std::vector<uint32_t> find_misordered_gated_weights(const Match& match, const RowMeasurements& measurements,
                                                    Side side) {
  if (!match.input->has_golden() || match.input->get_layout(side).tp == 1) return {};
  const FlatMap<Symbol, int64_t> widths = find_gated_widths(match.get_run(side).graph);
  std::vector<uint32_t> weights;
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    const MergedNode* node = match.get_node(row, side);
    if (node == nullptr || !is_module_call(match, row) || node->in_backward || !widths.contains(node->path)) continue;
    const uint32_t weight = find_matrix_link(match, row, Section::parameter);
    if (!has_error_between(measurements, weight, 0, wrong_order_error)) continue;
    const auto& arrangements = measurements.links[weight]->arrangements;
    if (arrangements[side].inner == Join::rows_0 && arrangements[get_other_side(side)].inner != Join::rows_0 &&
        has_error_between(measurements, find_matrix_link(match, row, Section::output), 0, wrong_order_error) &&
        has_error_between(measurements, find_next_linear_input(match, row), wrong_order_error, INFINITY))
      weights.push_back(weight);
  }
  return weights;
}

std::vector<uint32_t> find_permuted_weights(const Match& match, const RowMeasurements& measurements) {
  constexpr double min_residual = 0.7;
  std::vector<uint32_t> weights;
  for (int32_t row = 0; row < std::ssize(match.rows); ++row) {
    if (!is_module_call(match, row) || match.get_node(row)->in_backward) continue;
    const uint32_t weight = find_matrix_link(match, row, Section::parameter);
    if (weight == no_link || measurements.links[weight]->errors.pairing != RowPairing::by_statistics) continue;
    const uint32_t output = find_matrix_link(match, row, Section::output);
    if (has_error_between(measurements, find_matrix_link(match, row, Section::input), 0, wrong_order_error) &&
        has_error_between(measurements, output, wrong_order_error, INFINITY) &&
        measurements.links[output]->errors.factor_residual > min_residual && !match.is_different_code_base)
      weights.push_back(weight);
  }
  return weights;
}

}  // namespace rankdiff
