#include <fmt/format.h>
#include <fmt/ranges.h>

#include "rankdiff/report/csv.hpp"
#include "shapes/shape_format.hpp"

namespace rankdiff {
namespace {

// The cells of one CSV row, except those that identify the operator.
struct ShapeCsvLine {
  Symbol slot{};
  int64_t dimension = -1;
  std::string_view kind;
  std::string law, undetermined, observed, predicted;
  std::optional<int64_t> bytes;
};

void add_line(CsvWriter& csv, const std::string& path, const Operator& op, size_t call_count,
              const ShapeCsvLine& line) {
  const auto add_number_or_blank = [&](int64_t number) { number >= 0 ? csv.add_number(number) : csv.add_blank(); };
  csv.add_text(path);
  csv.add_text(op.call);
  csv.add_text(is_empty(op.call) ? "" : op.backward ? "backward" : "forward");
  csv.add_number(call_count);
  csv.add_text(line.slot);
  add_number_or_blank(line.dimension);
  for (const std::string_view cell :
       std::initializer_list<std::string_view>{line.kind, line.law, line.undetermined, line.observed, line.predicted})
    csv.add_text(cell);
  add_number_or_blank(line.bytes.value_or(-1));
  csv.end_row();
}

// Prefixes a fractional size, because a spreadsheet would parse 8/3 as a date.
std::string format_predicted_size(const std::optional<ExactSize>& size) {
  if (!size) return "";
  return size->is_integer() ? format_exact_size(*size) : "not whole: " + format_exact_size(*size);
}

void add_row(CsvWriter& csv, const ShapeReport& report, size_t index) {
  const ShapeObservations& observations = report.observations;
  const LawRow& row = report.model.rows[index];
  const Operator& op = report.get_operator(row);
  for_each_dimension(*row.signature, [&](const TensorSignature& tensor, size_t dimension, size_t i) {
    const Law& law = row.laws[i];
    ShapeCsvLine line{
        tensor.slot,
        static_cast<int64_t>(dimension),
        get_name(law.kind),
        format_law(law, op.in_experts),
        fmt::format("{}",
                    fmt::join(get_axis_names(get_undetermined_axes(observations, law.varied), op.in_experts), " ")),
        format_observed_sizes(law, op.in_experts, false)};
    if (report.prediction) {
      line.predicted = format_predicted_size(report.prediction->rows[index].sizes[i]);
      line.bytes = report.prediction->rows[index].bytes;
    }
    add_line(csv, row.path, op, row.operators.size(), line);
  });
  for (const SignatureMismatch& mismatch : row.signature_mismatches) {
    add_line(csv, row.path, op, row.operators.size(),
             {.kind = "misfit",
              .observed = format_sources(observations, mismatch.sources) + ": " +
                          format_observed_shapes(observations, mismatch.example)});
  }
}

}  // namespace

void write_shape_csv(const ShapeReport& report, const TextSink& sink) {
  CsvWriter csv;
  for (const std::string_view name : {"name", "call", "direction", "calls", "slot", "dimension", "kind", "law",
                                      "undetermined_axes", "seen", "predicted", "call_bytes"})
    csv.add_text(name);
  csv.end_row();
  sink(csv.take_rows());
  const auto render_rows = [&](size_t first, size_t end) {
    CsvWriter batch;
    for (size_t index = first; index < end; ++index) add_row(batch, report, index);
    return batch.take_rows();
  };
  write_in_batches(report.model.rows.size(), render_rows, sink);
  if (!report.check) return;
  for (const LawViolation& violation : report.check->violations) {
    add_line(csv, violation.path, report.get_operator(report.model.rows[violation.row]), violation.call_count,
             {violation.slot, violation.dimension, "departure", violation.law, "",
              fmt::format("{}", fmt::join(violation.observed, ", ")), violation.expected});
  }
  sink(csv.take_rows());
}

}  // namespace rankdiff
