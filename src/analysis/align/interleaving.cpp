#include "analysis/align/interleaving.hpp"

#include <algorithm>

#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/tensor/metrics.hpp"

namespace rankdiff {
namespace {

constexpr int64_t max_queries_per_key = 32, max_group_count = 256, probe_row_count = 4;

bool are_tensors_close(const Assembly& first, const Assembly& second) {
  return compare_tensors(first, second).relative_l2 < wrong_order_error;
}

std::vector<Extents> enumerate_part_sizes(int64_t width) {
  std::vector<Extents> candidates;
  if (width % 2 == 0) candidates.push_back({width / 2, width / 2});
  for (int64_t queries = 1; queries <= max_queries_per_key; ++queries) {
    const int64_t keys = width / (queries + 2);
    if (width % (queries + 2) == 0) candidates.push_back({queries * keys, keys, keys});
  }
  return candidates;
}

std::optional<Interleaving> find_interleaving_along(std::array<Assembly, 2> probes, int dimension) {
  for (Assembly& probe : probes) {
    for (int d = 0; d < std::ssize(probe.shape); ++d) {
      if (d != dimension) probe = narrow_dimension(probe, d, 0, std::min(probe.shape[d], probe_row_count));
    }
  }
  for (const Extents& part_sizes : enumerate_part_sizes(probes[0].shape[dimension])) {
    for (int64_t group_count = 2; group_count <= std::min(part_sizes[1], max_group_count); ++group_count) {
      if (part_sizes[1] % group_count != 0) continue;
      for (const Side concatenated_side : {target_side, golden_side}) {
        // Comparing the first group of the last part rejects nearly all wrong candidates cheaply.
        const int64_t last_part_offset = probes[0].shape[dimension] - part_sizes[1];
        if (!are_tensors_close(
                narrow_dimension(probes[concatenated_side], dimension, last_part_offset, part_sizes[1] / group_count),
                narrow_dimension(probes[get_other_side(concatenated_side)], dimension, last_part_offset / group_count,
                                 part_sizes[1] / group_count)))
          continue;
        Interleaving found = {concatenated_side, dimension, part_sizes, group_count};
        std::array<Assembly, 2> ordered = probes;
        found.reorder_sides(ordered);
        if (are_tensors_close(ordered[0], ordered[1])) return found;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

int64_t infer_attention_group_count(const Match& match, const Link& link) {
  if (!link.is_paired()) return 0;
  if (link.weight != no_link) return infer_attention_group_count(match, match.links[link.weight]);
  const auto is_interleaved = [&](Side side) {
    return match.input->rules->interleaved.matches(get_text(match.get_node(link, side).path));
  };
  if (link.section == Section::input || match.get_node(link.row)->in_backward ||
      !match.get_node(link.row)->is_module() || is_interleaved(target_side) == is_interleaved(golden_side))
    return 0;
  const Side side = is_interleaved(target_side) ? target_side : golden_side;
  const MergedGraph& graph = match.get_run(side).graph;
  const int32_t module_index = link.locations[side].node, parent = graph.nodes[module_index].parent;
  for (int32_t next = graph.nodes[module_index].end; parent != no_node && next < graph.nodes[parent].end;
       next = graph.nodes[next].end) {
    const auto slots = graph.table.get_slots(graph.nodes[next]);
    const auto has_head_dimension = [&](const MergedSlot& slot) {
      return slot.section == Section::input && graph.table.get_first_value(slot).get_shape().size() == 4;
    };
    if (graph.nodes[next].is_module() && slots.size() >= 3 && std::ranges::all_of(slots.first(3), has_head_dimension))
      return graph.table.get_first_value(slots[1]).get_shape()[2] * match.input->get_layout(side).tp;
  }
  return 0;
}

void Interleaving::reorder_sides(std::array<Assembly, 2>& sides) const {
  Assembly interleaved;
  for (int64_t group = 0; group < group_count; ++group) {
    int64_t start = 0;
    for (const int64_t size : part_sizes) {
      append_assembly(
          interleaved,
          narrow_dimension(sides[concatenated_side], dimension, start + group * size / group_count, size / group_count),
          dimension);
      start += size;
    }
  }
  sides[concatenated_side] = std::move(interleaved);
}

std::optional<Interleaving> find_interleaving(const std::array<Assembly, 2>& sides) {
  const int last = static_cast<int>(sides[0].shape.size()) - 1;
  if (last < 0) return std::nullopt;
  auto found = find_interleaving_along(sides, last);
  return found || last != 1 ? found : find_interleaving_along(sides, 0);
}

}  // namespace rankdiff
