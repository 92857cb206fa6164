#include <nlohmann/json.hpp>

#include "shapes/shape_format.hpp"

namespace rankdiff {
namespace {

using Json = nlohmann::ordered_json;

constexpr int format_version = 1;

std::string dump_json(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

Json to_json_or_null(const std::optional<int64_t>& number) { return number ? Json(*number) : Json(); }

Json build_axis_sizes_json(const ShapeObservations& observations, const AxisSizes& layout, bool in_experts = false) {
  Json json;
  for (size_t axis = 0; axis < layout.size(); ++axis) {
    if (axis != length_axis || observations.has_lengths)
      json[std::string(get_axis_name(axis, in_experts))] = layout[axis];
  }
  return json;
}

Json build_shape_layout_json(const ShapeObservations& observations, const ShapeLayout& shape_layout) {
  Json json = build_axis_sizes_json(observations, shape_layout.dense);
  json["etp"] = shape_layout.etp;
  return json;
}

Json build_operator_json(const std::string& path, const Operator& op) {
  Json json = Json::object();
  json["name"] = path;
  if (is_empty(op.call)) return json;
  json["kind"] = op.is_module ? "module" : "api";
  json["call"] = get_text(op.call);
  json["direction"] = op.backward ? "backward" : "forward";
  return json;
}

Json build_dimension_json(const ShapeObservations& observations, const Law& law, bool in_experts) {
  Json json;
  json["kind"] = get_name(law.kind);
  json["law"] = format_law(law, in_experts);
  json["undetermined_axes"] = get_axis_names(get_undetermined_axes(observations, law.varied), in_experts);
  for (const LayoutSizes& observed : group_sizes_by_layout(law))
    json["seen"].push_back(
        {{"layout", build_axis_sizes_json(observations, *observed.layout, in_experts)}, {"sizes", observed.sizes}});
  return json;
}

// A size that is fractional or exceeds int64 is written as a string.
Json build_size_json(const std::optional<ExactSize>& size) {
  if (!size) return {};
  return size->is_integer() && size->numerator <= INT64_MAX ? Json(static_cast<int64_t>(size->numerator))
                                                            : Json(format_exact_size(*size));
}

Json build_row_json(const ShapeReport& report, size_t index) {
  const LawRow& row = report.model.rows[index];
  const Operator& op = report.get_operator(row);
  const PredictedRow* predicted = report.prediction ? &report.prediction->rows[index] : nullptr;
  Json json = build_operator_json(row.path, op), tensors = Json::array();
  json["calls"] = row.operators.size();
  if (predicted != nullptr) {
    json["elements"] = to_json_or_null(predicted->elements);
    json["bytes"] = to_json_or_null(predicted->bytes);
  }
  for (const SignatureMismatch& mismatch : row.signature_mismatches) {
    json["misfits"].push_back({{report.observations.is_table ? "rows" : "sources", mismatch.sources},
                               {"shapes", format_observed_shapes(report.observations, mismatch.example)}});
  }
  for_each_tensor(*row.signature, [&](const TensorSignature& tensor, size_t first) {
    Json entry, dimensions = Json::array(), shape = Json::array();
    for (size_t i = first; i < first + tensor.rank; ++i) {
      dimensions.push_back(build_dimension_json(report.observations, row.laws[i], op.in_experts));
      if (predicted != nullptr) shape.push_back(build_size_json(predicted->sizes[i]));
    }
    entry["slot"] = get_text(tensor.slot);
    if (tensor.dtype != DType::unknown) entry["dtype"] = get_name(tensor.dtype);
    if (predicted != nullptr) entry["predicted"] = std::move(shape);
    entry["dimensions"] = std::move(dimensions);
    tensors.push_back(std::move(entry));
  });
  json["tensors"] = std::move(tensors);
  return json;
}

Json build_check_json(const ShapeReport& report, const ShapeCheck& check) {
  Json violations = Json::array();
  for (const LawViolation& violation : check.violations) {
    Json json = build_operator_json(violation.path, report.get_operator(report.model.rows[violation.row]));
    if (!is_empty(violation.slot)) json["slot"] = get_text(violation.slot);
    if (violation.dimension >= 0) json.update({{"dimension", violation.dimension}, {"law", violation.law}});
    json.update({{"expected", violation.expected}, {"seen", violation.observed}});
    if (report.observations.is_table) json["rows"] = violation.sources;
    violations.push_back(std::move(json));
  }
  return {{"departing", check.violating_count},
          {"agreeing", check.agreeing_count},
          {"undecided", check.undecided_count},
          {"departures", std::move(violations)}};
}

Json build_header_json(const ShapeReport& report) {
  const ShapeObservations& observations = report.observations;
  Json json = {{"version", format_version}};
  for (const ShapeSource& source : observations.sources) {
    Json entry = {{"path", source.path},
                  {"checked", observations.has_check && &source == &observations.sources.back()}};
    if (!observations.is_table) entry["layout"] = build_shape_layout_json(observations, source.shape_layout);
    json["sources"].push_back(std::move(entry));
  }
  json["undetermined_axes"] = get_axis_names(get_undetermined_axes(observations, report.model.varied));
  json["notes"] = observations.notes;
  if (report.prediction) {
    json["prediction"] = {{"layout", build_shape_layout_json(observations, report.prediction->shape_layout)},
                          {"parameter_bytes", to_json_or_null(report.prediction->parameter_bytes)}};
  }
  if (report.check) json["check"] = build_check_json(report, *report.check);
  return json;
}

}  // namespace

// Streams one operator per line, so that the report of a large table is never fully in memory.
void write_shape_json(const ShapeReport& report, const TextSink& sink) {
  std::string header = "{\n";
  for (const Json members = build_header_json(report); const auto& member : members.items())
    header += dump_json(member.key()) + ": " + dump_json(member.value()) + ",\n";
  sink(header + R"("operators": [)");
  const auto render_rows = [&](size_t first, size_t end) {
    std::string text;
    for (size_t index = first; index < end; ++index)
      (text += index == 0 ? "\n" : ",\n") += dump_json(build_row_json(report, index));
    return text;
  };
  write_in_batches(report.model.rows.size(), render_rows, sink);
  sink("\n]}\n");
}

}  // namespace rankdiff
