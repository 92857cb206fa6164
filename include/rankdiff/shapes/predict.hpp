#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "rankdiff/shapes/model.hpp"

namespace rankdiff {

// The parsed value of --predict, as in "tp=8,cp=2".
struct RequestedLayout {
  std::array<std::optional<int64_t>, 4> axes;
  std::optional<int64_t> etp;
};

RequestedLayout parse_requested_layout(std::string_view text);

struct PredictedRow {
  std::vector<std::optional<ExactSize>> sizes;  // parallel to the row's laws; nullopt where a law gives no unique size
  // Totals over one call's tensors on one rank. nullopt for a non-integer size, an unknown dtype or an overflow.
  std::optional<int64_t> elements, bytes;
};

struct ShapePrediction {
  ShapeLayout shape_layout;
  std::vector<PredictedRow> rows;  // parallel to ShapeModel::rows
  // Total size of the parameters on one rank, without pipeline parallelism.
  std::optional<int64_t> parameter_bytes;
};

// An axis that `requested` omits defaults to 1 if it varied, else to its constant value. The sequence length defaults
// to that of the first source.
ShapePrediction predict_shapes(const ShapeObservations& observations, const ShapeModel& model,
                               const RequestedLayout& requested);

}  // namespace rankdiff
