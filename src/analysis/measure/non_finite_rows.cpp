#include "rankdiff/analysis/measure/non_finite_rows.hpp"

#include <algorithm>
#include <map>

#include "analysis/measure/link_comparison.hpp"

namespace rankdiff {
namespace {

// Returns the outermost forward call around the call at `row`, or no_node.
int32_t find_forward_root(const Match& match, const RowMeasurements& measurements, int32_t row) {
  if (match.get_node(row)->name.backward) row = measurements.forward_rows[row];
  while (row != no_node && match.rows[row].parent != no_node) row = match.rows[row].parent;
  return row != no_node && is_module_call(match, row) ? row : no_node;
}

}  // namespace

void measure_non_finite_rows(const Match& match, const DumpDirectories& directories, RowMeasurements& measurements) {
  constexpr SidePair sides = {target_side, target_side};
  const auto has_overflow = [](const Member& member) {
    return member.value != nullptr && member.value->has_overflow();
  };
  std::map<int32_t, const SamplePairs*> samples_by_root;
  for (const Link& link : match.links) {
    if (is_parameter_shaped(link.section) || !is_module_call(match, link.row) ||
        std::ranges::none_of(link.operands[target_side].get_members(), has_overflow))
      continue;
    const int32_t root = find_forward_root(match, measurements, link.row);
    if (root == no_node) continue;
    const SamplePairs*& samples = samples_by_root[root];
    if (samples == nullptr) samples = &measurements.samples.emplace_back(pair_samples(match, root, sides, directories));
    measurements.links[match.get_index(link)] = std::make_shared<RowMeasurement>(
        compare_link(link, {&match, &directories, sides, samples, nullptr, measurements.epsilon}));
  }
}

}  // namespace rankdiff
