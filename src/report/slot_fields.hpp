#pragma once

#include <algorithm>
#include <array>

#include "rankdiff/analysis/result/tables.hpp"

// The metrics of a slot, each with its CSV column name and its key in msprobe's formats.
namespace rankdiff {

struct StatisticField {
  std::string_view column, key, difference_key, relative_key;
  KnownField known;
  double Statistics::* member;

  bool is_known(const SlotSide& side) const { return (side.known & known) != 0; }
  double get_value(const SlotSide& side) const { return side.stats.*member; }
};

// In the order of PerStatistic.
inline constexpr std::array<StatisticField, 4> statistic_fields = {{
    {"max", "Max", "Max diff", "MaxRelativeErr", known_extremes, &Statistics::max},
    {"min", "Min", "Min diff", "MinRelativeErr", known_extremes, &Statistics::min},
    {"mean", "Mean", "Mean diff", "MeanRelativeErr", known_mean, &Statistics::mean},
    {"norm", "Norm", "L2norm diff", "NormRelativeErr", known_norm, &Statistics::norm},
}};

struct TensorField {
  std::string_view column, key;
  double TensorRow::* member;

  double get_value(const TensorRow& row) const { return row.*member; }
};

inline constexpr std::array<TensorField, 7> tensor_fields = {{
    {"relative_l2", "Relative L2", &TensorRow::relative_l2},
    {"cosine", "Cosine", &TensorRow::cosine},
    {"euclidean_distance", "EucDist", &TensorRow::euclidean_distance},
    {"max_absolute_error", "MaxAbsErr", &TensorRow::max_absolute_error},
    {"max_relative_element_error", "MaxElementRelativeErr", &TensorRow::max_relative_error},
    {"one_thousandth_ratio", "One Thousandth Err Ratio", &TensorRow::one_thousandth_ratio},
    {"five_thousandths_ratio", "Five Thousandths Err Ratio", &TensorRow::five_thousandths_ratio},
}};

// Null unless the slot was compared element by element.
inline const TensorRow* find_tensor_row(const Tables& tables, size_t slot) {
  const auto found = std::ranges::lower_bound(tables.tensors, slot, {}, &TensorRow::slot);
  return found != tables.tensors.end() && found->slot == slot ? &*found : nullptr;
}

}  // namespace rankdiff
