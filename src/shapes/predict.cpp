#include "rankdiff/shapes/predict.hpp"

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// nullopt if an operand is unknown or the result overflows.
using OptionalCount = std::optional<int64_t>;

OptionalCount multiply_counts(OptionalCount a, OptionalCount b) {
  int64_t result = 0;
  return a && b && !__builtin_mul_overflow(*a, *b, &result) ? OptionalCount(result) : std::nullopt;
}

OptionalCount add_counts(OptionalCount a, OptionalCount b) {
  int64_t result = 0;
  return a && b && !__builtin_add_overflow(*a, *b, &result) ? OptionalCount(result) : std::nullopt;
}

OptionalCount count_tensor_elements(const PredictedRow& row, const TensorSignature& tensor, size_t first) {
  OptionalCount elements = 1;
  for (const std::optional<ExactSize>& size : std::span(row.sizes).subspan(first, tensor.rank)) {
    if (!size || !size->is_integer() || size->numerator > INT64_MAX) return std::nullopt;
    elements = multiply_counts(elements, static_cast<int64_t>(size->numerator));
  }
  return elements;
}

OptionalCount count_tensor_bytes(OptionalCount elements, DType dtype) {
  return dtype == DType::unknown ? std::nullopt : multiply_counts(elements, get_size_bytes(dtype));
}

ShapeLayout complete_layout(const RequestedLayout& requested, const ShapeObservations& observations, AxisSet varied) {
  const ShapeLayout& first = observations.sources[0].shape_layout;
  ShapeLayout shape_layout;
  for (size_t axis = 0; axis < shape_layout.dense.size(); ++axis)
    shape_layout.dense[axis] =
        requested.axes[axis].value_or(axis != length_axis && has_axis(varied, axis) ? 1 : first.dense[axis]);
  const bool keeps_tp = !requested.axes[tp_axis] && !has_axis(varied, tp_axis);
  shape_layout.etp = requested.etp.value_or(keeps_tp ? first.etp : shape_layout.dense[tp_axis]);
  return shape_layout;
}

// Counts each module once, regardless of its number of calls. Numbered experts are distributed over the ep ranks.
OptionalCount compute_parameter_bytes(const ShapeObservations& observations, const ShapeModel& model,
                                      const ShapePrediction& prediction) {
  std::set<std::pair<std::string_view, Symbol>> counted;
  OptionalCount local_bytes = 0, expert_bytes = 0;
  for (size_t index = 0; index < model.rows.size(); ++index) {
    const LawRow& row = model.rows[index];
    for_each_tensor(*row.signature, [&](const TensorSignature& tensor, size_t first) {
      if (tensor.section != Section::parameter) return;
      const OptionalCount bytes =
          count_tensor_bytes(count_tensor_elements(prediction.rows[index], tensor, first), tensor.dtype);
      for (const uint32_t operator_index : row.operators) {
        const Operator& op = observations.operators[operator_index];
        if (!counted.emplace(op.path, tensor.slot).second) continue;
        OptionalCount& total = op.in_numbered_expert ? expert_bytes : local_bytes;
        total = add_counts(total, bytes);
      }
    });
  }
  if (counted.empty() || !expert_bytes) return std::nullopt;
  return add_counts(local_bytes, *expert_bytes / prediction.shape_layout.dense[ep_axis]);
}

}  // namespace

RequestedLayout parse_requested_layout(std::string_view text) {
  RequestedLayout requested;
  const std::vector<std::string_view> names = get_axis_names(all_shape_axes);
  for (const std::string_view item : split(text, ',')) {
    const std::vector<std::string_view> name_and_value = split(item, '=');
    std::string name = to_lower_case(trim(name_and_value[0]));
    if (name == "seq" || name == "seq-length") name = get_axis_name(length_axis);
    const size_t axis = std::ranges::find(names, name == "etp" ? "tp" : name) - names.begin();
    if (name_and_value.size() != 2 || axis == names.size())
      fail("--predict: expected tp, cp, ep, etp or seq_length with a size, as in tp=8,cp=2, but found '{}'", item);
    std::optional<int64_t>& size = name == "etp" ? requested.etp : requested.axes[axis];
    if (size) fail("--predict: {} is given twice", name);
    size = parse_integer(trim(name_and_value[1])).value_or(0);
    if (*size < 1 || *size > max_axis_sizes[axis])
      fail("--predict: {} must be an integer from 1 to {}, but '{}' was given", name, max_axis_sizes[axis],
           name_and_value[1]);
  }
  return requested;
}

ShapePrediction predict_shapes(const ShapeObservations& observations, const ShapeModel& model,
                               const RequestedLayout& requested) {
  if (requested.axes[length_axis] && !observations.has_lengths)
    fail(
        "--predict sets seq_length, but the sequence length of {} is unknown; give --seq-length, or add a seq_length "
        "column to the table",
        observations.sources[0].path);
  ShapePrediction prediction{complete_layout(requested, observations, model.varied)};
  prediction.rows.reserve(model.rows.size());
  std::vector<ExactSize> sizes;
  for (const LawRow& row : model.rows) {
    const AxisSizes layout =
        prediction.shape_layout.get_axis_sizes(observations.operators[row.operators[0]].in_experts);
    PredictedRow& predicted = prediction.rows.emplace_back(PredictedRow{.elements = 0, .bytes = 0});
    predicted.sizes.reserve(row.laws.size());
    for (const Law& law : row.laws) {
      compute_possible_sizes(law, layout, sizes);
      predicted.sizes.push_back(sizes.size() == 1 ? std::optional(sizes[0]) : std::nullopt);
    }
    for_each_tensor(*row.signature, [&](const TensorSignature& tensor, size_t first) {
      // A tensor without dimensions is an empty tensor in a table, and a scalar in a run.
      const OptionalCount elements =
          observations.is_table && tensor.rank == 0 ? 0 : count_tensor_elements(predicted, tensor, first);
      predicted.elements = add_counts(predicted.elements, elements);
      predicted.bytes = add_counts(predicted.bytes, count_tensor_bytes(elements, tensor.dtype));
    });
  }
  prediction.parameter_bytes = compute_parameter_bytes(observations, model, prediction);
  return prediction;
}

}  // namespace rankdiff
