#include <cstdlib>

#include "rankdiff/core/error.hpp"
#include "rankdiff/shapes/shape_report.hpp"
#include "rankdiff/shapes/table.hpp"

// The input is a shape table and, after a form feed, a second table to check against it. Without a second table, the
// first must satisfy the laws learned from it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace rankdiff;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const size_t separator_position = text.find('\f');
  const bool checks_itself = separator_position == std::string_view::npos;
  try {
    const ShapeObservations sightings = read_shape_tables(
        {"table", text.substr(0, separator_position)},
        TableText{"checked", checks_itself ? text : text.substr(separator_position + 1)}, DType::float32);
    const ShapeModel model = fit_laws(sightings);
    ShapeReport report{sightings, model};
    const auto ignore = [](std::string_view) {};
    write_shape_text(report, ignore);
    report.prediction =
        predict_shapes(sightings, model, parse_requested_layout(size % 2 == 0 ? "tp=3,cp=2" : "ep=65536"));
    report.check = check_shapes(sightings, model);
    if (checks_itself && !report.check->violations.empty()) std::abort();
    for (const auto write : {write_shape_text, write_shape_json, write_shape_csv}) write(report, ignore);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
