#include "rankdiff/shapes/law.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace rankdiff {
namespace {

constexpr AxisSet tp = 1U << tp_axis, cp = 1U << cp_axis, ep = 1U << ep_axis, length = 1U << length_axis;

// ep can multiply a size (the tokens per expert) or divide it (the experts per rank).
constexpr auto all_scalings = [] {
  std::array<Scaling, 24> scalings;
  size_t count = 0;
  for (const AxisSet by_length : {0U, length}) {
    for (const Scaling by_ep : {Scaling{}, Scaling{0, ep}, Scaling{ep, 0}}) {
      for (const AxisSet split : {0U, tp, cp, tp | cp})
        scalings[count++] = {split | by_ep.divides, by_ep.multiplies | by_length};
    }
  }
  return scalings;
}();

// Indexed by AxisSet: the bit set of the scalings that use only those axes.
constexpr auto scalings_within = [] {
  std::array<uint32_t, all_shape_axes + 1> sets{};
  for (AxisSet axes = 0; axes <= all_shape_axes; ++axes) {
    for (size_t i = 0; i < all_scalings.size(); ++i) {
      if (((all_scalings[i].divides | all_scalings[i].multiplies) & ~axes) == 0) sets[axes] |= 1U << i;
    }
  }
  return sets;
}();

template <class Visit>
void for_each_scaling(uint32_t set, Visit&& visit) {
  for (; set != 0; set &= set - 1) visit(all_scalings[std::countr_zero(set)], set & -set);
}

uint32_t filter_fitting_scalings(uint32_t scalings, const DimensionSample& first, const DimensionSample& second) {
  const ObservedSize a = first.to_observed_size(), b = second.to_observed_size();
  for_each_scaling(scalings, [&](Scaling scaling, uint32_t bit) {
    if (!has_same_global_size(a, scaling, b, scaling)) scalings ^= bit;
  });
  return scalings;
}

int64_t get_sequence_length(const DimensionSample& sample) { return (*sample.layout)[length_axis]; }

// Fits `law` on samples of equal sequence length only. Leaves it unchanged if no two layouts have the same length.
void fit_per_length(Law& law) {
  AxisSet compared = 0;
  uint32_t scalings = scalings_within[tp | cp | ep];
  for (size_t i = 1; i < law.samples.size(); ++i) {
    if (get_sequence_length(law.samples[i - 1]) != get_sequence_length(law.samples[i])) continue;
    compared |= get_differing_axes(*law.samples[i - 1].layout, *law.samples[i].layout);
    scalings = filter_fitting_scalings(scalings, law.samples[i - 1], law.samples[i]);
  }
  if (compared == 0 || scalings == 0) return;
  law.is_per_length = true;
  law.varied = compared | length;
  law.scalings = scalings & scalings_within[compared];
}

void append_number(ExactSize::Wide number, std::string& text) {
  if (number > INT64_MAX) return void(text += fmt::to_string(number));
  const fmt::format_int digits(static_cast<int64_t>(number));
  text.append(digits.data(), digits.size());
}

void append_scaling(const Law& law, Scaling scaling, bool in_experts, std::string& text) {
  const ExactSize unsharded_size = compute_size_under_layout(law.anchor.to_observed_size(), scaling, {1, 1, 1, 1});
  if (law.is_per_length) {
    text += "f(seq)";
  } else {
    const bool scales_with_length = has_axis(scaling.multiplies, length_axis);
    if (!scales_with_length || unsharded_size.numerator != 1) append_number(unsharded_size.numerator, text);
    if (scales_with_length) text += unsharded_size.numerator != 1 ? "*seq" : "seq";
    if (!unsharded_size.is_integer()) append_number(unsharded_size.denominator, text += '/');
  }
  for (const ShapeAxis axis : {tp_axis, cp_axis, ep_axis}) {
    if (has_axis(scaling.divides, axis)) (text += '/') += get_axis_name(axis, in_experts);
    if (has_axis(scaling.multiplies, axis)) (text += '*') += get_axis_name(axis, in_experts);
  }
}

}  // namespace

std::string_view get_axis_name(size_t axis, bool in_experts) {
  constexpr std::array<std::string_view, 4> names = {"tp", "cp", "ep", "seq_length"};
  return in_experts && axis == tp_axis ? "etp" : names[axis];
}

std::vector<std::string_view> get_axis_names(AxisSet axes, bool in_experts) {
  std::vector<std::string_view> names;
  for (; axes != 0; axes &= axes - 1) names.push_back(get_axis_name(std::countr_zero(axes), in_experts));
  return names;
}

std::string format_layout_axes(const AxisSizes& layout, AxisSet axes, bool in_experts) {
  std::string text;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    if (has_axis(axes, axis))
      text += fmt::format("{}{}={}", text.empty() ? "" : " ", get_axis_name(axis, in_experts), layout[axis]);
  }
  return text;
}

AxisSet get_differing_axes(const AxisSizes& first, const AxisSizes& second) {
  AxisSet axes = 0;
  for (size_t axis = 0; axis < first.size(); ++axis) axes |= static_cast<AxisSet>(first[axis] != second[axis]) << axis;
  return axes;
}

void sort_samples(std::vector<DimensionSample>& samples) {
  std::ranges::sort(samples, [](const DimensionSample& a, const DimensionSample& b) {
    if (a.layout == b.layout) return a.size < b.size;
    return std::tie((*a.layout)[length_axis], *a.layout, a.size) <
           std::tie((*b.layout)[length_axis], *b.layout, b.size);
  });
  samples.erase(std::unique(samples.begin(), samples.end()), samples.end());
}

std::string_view get_name(LawKind kind) {
  constexpr std::array<std::string_view, 4> names = {"constant", "law", "undetermined", "irregular"};
  return names[static_cast<size_t>(kind)];
}

Law fit_law(std::span<const DimensionSample> samples) {
  Law law{.anchor = samples[0]};
  for (const DimensionSample& sample : samples) {
    law.varied |= get_differing_axes(*samples[0].layout, *sample.layout);
    if (*sample.layout < *law.anchor.layout) law.anchor = sample;
  }
  // A size of 0 fits every scaling, so it is treated as constant.
  law.scalings = scalings_within[law.anchor.size == 0 ? 0 : law.varied];
  for (const DimensionSample& sample : samples) {
    if (sample != law.anchor) law.scalings = filter_fitting_scalings(law.scalings, law.anchor, sample);
  }
  if (law.scalings == 0) {
    law.samples.assign(samples.begin(), samples.end());
    sort_samples(law.samples);
    if (has_axis(law.varied, length_axis)) fit_per_length(law);
  }
  law.kind = law.scalings == 0                                       ? LawKind::irregular
             : law.varied == 0 || !std::has_single_bit(law.scalings) ? LawKind::undetermined
             : law.scalings == 1 && !law.is_per_length               ? LawKind::constant
                                                                     : LawKind::law;
  return law;
}

void append_law(const Law& law, bool in_experts, std::string& text) {
  if (law.kind == LawKind::irregular) text += '~';
  for_each_scaling(law.scalings, [&](Scaling scaling, uint32_t bit) {
    if ((law.scalings & (bit - 1)) != 0) text += '|';
    append_scaling(law, scaling, in_experts, text);
  });
  if (law.kind == LawKind::undetermined && law.varied == 0) text += '?';
}

std::string format_law(const Law& law, bool in_experts) {
  std::string text;
  append_law(law, in_experts, text);
  return text;
}

void compute_possible_sizes(const Law& law, const AxisSizes& layout, std::vector<ExactSize>& sizes) {
  sizes.clear();
  DimensionSample anchor = law.anchor;
  if (law.is_per_length) {
    const auto found = std::ranges::lower_bound(law.samples, layout[length_axis], {}, get_sequence_length);
    if (found == law.samples.end() || get_sequence_length(*found) != layout[length_axis]) return;
    anchor = *found;
  }
  // The effect of an axis that never varied is unknown.
  if ((get_differing_axes(*anchor.layout, layout) & ~AxisSet{law.varied}) != 0) return;
  for_each_scaling(law.scalings, [&](Scaling scaling, uint32_t) {
    const ExactSize size = compute_size_under_layout(anchor.to_observed_size(), scaling, layout);
    if (!std::ranges::contains(sizes, size)) sizes.push_back(size);
  });
}

std::string format_exact_size(const ExactSize& size) {
  std::string text;
  append_number(size.numerator, text);
  if (!size.is_integer()) append_number(size.denominator, text += '/');
  return text;
}

}  // namespace rankdiff
