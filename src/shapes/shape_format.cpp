#include "shapes/shape_format.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {

std::vector<LayoutSizes> group_sizes_by_layout(const Law& law) {
  std::vector<LayoutSizes> groups;
  for (const DimensionSample& sample : law.samples) {
    if (groups.empty() || groups.back().layout != sample.layout) groups.push_back({sample.layout});
    groups.back().sizes.push_back(sample.size);
  }
  return groups;
}

std::string format_observed_sizes(const Law& law, bool in_experts, bool truncates) {
  constexpr size_t max_sizes = 4, max_layouts = 12;
  const std::vector<LayoutSizes> groups = group_sizes_by_layout(law);
  std::string text;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (i > 0) text += "; ";
    if (truncates && i == max_layouts) return text + fmt::format("and {} more layout(s)", groups.size() - i);
    const std::vector<int64_t>& sizes = groups[i].sizes;
    text += truncates && sizes.size() > max_sizes
                ? fmt::format("{} sizes from {} to {}", sizes.size(), sizes.front(), sizes.back())
                : fmt::format("{}", fmt::join(sizes, ", "));
    if (law.varied != 0) text += " at " + format_layout_axes(*groups[i].layout, law.varied, in_experts);
  }
  return text;
}

std::string format_observed_shapes(const ShapeObservations& observations, const ShapeObservation& observation) {
  std::string text;
  append_call(*observation.signature, text,
              [&](size_t i) { text += std::to_string(observations.sizes[observation.size_offset + i]); });
  return text;
}

std::string format_sources(const ShapeObservations& observations, const std::vector<int>& sources) {
  if (observations.is_table) return fmt::format("row{} {}", sources.size() > 1 ? "s" : "", format_ranges(sources));
  std::string text;
  for (const int run : sources) text += (text.empty() ? "" : ", ") + observations.sources[run].path;
  return text;
}

AxisSet get_undetermined_axes(const ShapeObservations& observations, AxisSet varied) {
  return all_shape_axes & ~varied & ~(observations.has_lengths ? 0 : 1U << length_axis);
}

void write_in_batches(size_t count, const std::function<std::string(size_t, size_t)>& render, const TextSink& sink) {
  constexpr size_t batch_size = 2048;
  std::vector<std::string> texts((count + batch_size - 1) / batch_size);
  produce_in_order(
      texts.size(), [&](size_t i) { texts[i] = render(i * batch_size, std::min(count, (i + 1) * batch_size)); },
      [&](size_t i) { sink(std::string(std::move(texts[i]))); });
}

}  // namespace rankdiff
