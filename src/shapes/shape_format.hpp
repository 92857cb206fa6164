#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "rankdiff/shapes/shape_report.hpp"

// Formatting shared by the text, JSON and CSV shape reports.
namespace rankdiff {

// Appends one section of `signature` in table syntax, as in `4096,1024;1024,3072`. `append(i)` writes dimension i of
// the signature.
template <class Append>
void append_section(const CallSignature& signature, Section section, std::string& text, Append&& append) {
  bool is_first = true;
  for_each_tensor(signature, [&](const TensorSignature& tensor, size_t first) {
    if (tensor.section != section) return;
    if (!std::exchange(is_first, false)) text += ';';
    for (size_t i = 0; i < tensor.rank; ++i) {
      if (i > 0) text += ',';
      append(first + i);
    }
  });
}

// Appends `inputs [parameters] → outputs`.
template <class Append>
void append_call(const CallSignature& signature, std::string& text, Append&& append) {
  const size_t start = text.size();
  append_section(signature, Section::input, text, append);
  if (std::ranges::contains(signature, Section::parameter, &TensorSignature::section)) {
    text += text.size() > start ? " [" : "[";
    append_section(signature, Section::parameter, text, append);
    text += ']';
  }
  text += text.size() > start ? " →" : "→";
  const size_t arrow = text.size();
  append_section(signature, Section::output, text += ' ', append);
  if (text.size() == arrow + 1) text.pop_back();
}

// Calls visit(tensor, dimension index in the tensor, dimension index in the signature).
template <class Visit>
void for_each_dimension(const CallSignature& signature, Visit&& visit) {
  for_each_tensor(signature, [&](const TensorSignature& tensor, size_t first) {
    for (size_t i = 0; i < tensor.rank; ++i) visit(tensor, i, first + i);
  });
}

struct LayoutSizes {
  const AxisSizes* layout = nullptr;
  std::vector<int64_t> sizes;  // sorted
};
std::vector<LayoutSizes> group_sizes_by_layout(const Law& law);

// Formats as in "9016 at tp=1; 1128 at tp=8". If `truncates`, long lists are replaced by a count.
std::string format_observed_sizes(const Law& law, bool in_experts, bool truncates);
std::string format_observed_shapes(const ShapeObservations& observations, const ShapeObservation& observation);
// Formats `sources` as table row numbers or as run paths.
std::string format_sources(const ShapeObservations& observations, const std::vector<int>& sources);
// Returns the axes that are not in `varied`. The sequence length is included only if it is known.
AxisSet get_undetermined_axes(const ShapeObservations& observations, AxisSet varied);

// Calls `render(first, end)` in parallel on batches of [0, count), and passes the results to `sink` in order.
void write_in_batches(size_t count, const std::function<std::string(size_t, size_t)>& render, const TextSink& sink);

}  // namespace rankdiff
