#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rankdiff/analysis/align/split.hpp"

// A law describes how one dimension scales with the layout. It keeps every scaling that fits the samples, and predicts
// a size only where all of them agree.
namespace rankdiff {

// Indices into AxisSizes. Inside experts, tp_axis holds etp.
enum ShapeAxis : uint8_t { tp_axis, cp_axis, ep_axis, length_axis };
inline constexpr AxisSet all_shape_axes = 15;

// These limits keep all products of sizes exact.
inline constexpr int64_t max_dimension_size = int64_t{1} << 40;
inline constexpr AxisSizes max_axis_sizes = {1 << 16, 1 << 16, 1 << 16, int64_t{1} << 31};

std::string_view get_axis_name(size_t axis, bool in_experts = false);
std::vector<std::string_view> get_axis_names(AxisSet axes, bool in_experts = false);
// Formats the sizes of `axes`, as in "tp=2 cp=1".
std::string format_layout_axes(const AxisSizes& layout, AxisSet axes, bool in_experts = false);
AxisSet get_differing_axes(const AxisSizes& first, const AxisSizes& second);

// The size of a dimension under `layout`, which must outlive the sample.
struct DimensionSample {
  int64_t size = 0;
  const AxisSizes* layout = nullptr;

  bool operator==(const DimensionSample&) const = default;
  ObservedSize to_observed_size() const { return {size, *layout}; }
};

// Sorts by sequence length, then the other axes, then size, and removes duplicates.
void sort_samples(std::vector<DimensionSample>& samples);

enum class LawKind : uint8_t { constant, law, undetermined, irregular };
std::string_view get_name(LawKind kind);

struct Law {
  LawKind kind = LawKind::undetermined;
  // True if the unsharded size changes with the sequence length, but not proportionally.
  bool is_per_length = false;
  uint8_t varied = 0;     // AxisSet of the axes that vary among the samples; the effect of the others is unknown
  uint32_t scalings = 0;  // bit set of the scalings that fit the samples and use only varied axes
  DimensionSample anchor;
  std::vector<DimensionSample> samples;  // sorted; stored only if the law is irregular or is_per_length

  bool operator==(const Law&) const = default;
};

// `samples` must not be empty.
Law fit_law(std::span<const DimensionSample> samples);

// Formats a law as in `4096/cp`, `512*ep`, `2*seq/tp` or `1024`. Undetermined: `1024?` or `64/tp|64/cp`. Irregular:
// `~`.
void append_law(const Law& law, bool in_experts, std::string& text);
std::string format_law(const Law& law, bool in_experts = false);

// Sets `sizes` to the distinct sizes that `law` allows under `layout`. It is empty if the law allows any size.
void compute_possible_sizes(const Law& law, const AxisSizes& layout, std::vector<ExactSize>& sizes);

// Formats a size as in "12" or "64/3".
std::string format_exact_size(const ExactSize& size);

}  // namespace rankdiff
