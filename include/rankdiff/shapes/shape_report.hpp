#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "rankdiff/shapes/check.hpp"
#include "rankdiff/shapes/predict.hpp"

namespace rankdiff {

struct ShapeReport {
  const ShapeObservations& observations;
  const ShapeModel& model;
  std::optional<ShapePrediction> prediction;
  std::optional<ShapeCheck> check;

  const Operator& get_operator(const LawRow& row) const { return observations.operators[row.operators[0]]; }
};

// Receives the output in large chunks, in order.
using TextSink = std::function<void(std::string_view)>;

// Writes terminal output: the prediction and the check if `report` has either, else the laws.
void write_shape_text(const ShapeReport& report, const TextSink& sink);
// docs/shapes.md specifies these formats.
void write_shape_json(const ShapeReport& report, const TextSink& sink);
void write_shape_csv(const ShapeReport& report, const TextSink& sink);

}  // namespace rankdiff
