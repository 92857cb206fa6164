#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "rankdiff/core/text.hpp"
#include "shapes/shape_format.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_label_width = 96;

std::string format_operator_label(std::string_view path, const Operator& op) {
  std::string label(path);
  if (!is_empty(op.call)) (label += label.empty() ? "" : " ") += get_text(op.call);
  return escape_control_characters(op.backward ? label + " backward" : label);
}

std::string format_dimension_label(Symbol slot, size_t dimension) {
  return fmt::format("{} dimension {}", escape_control_characters(get_text(slot)), dimension);
}

std::string format_byte_size(int64_t bytes) {
  constexpr std::array<std::string_view, 6> units = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, units[unit]);
}

class ShapeTextWriter {
 public:
  ShapeTextWriter(const ShapeReport& report, const TextSink& sink)
      : report_(report), observations_(report.observations), rows_(report.model.rows), sink_(sink) {
    for (const LawRow& row : rows_) {
      label_width_ = std::max(
          label_width_, std::min(format_operator_label(row.path, report.get_operator(row)).size(), max_label_width));
      shows_calls_ = shows_calls_ || row.operators.size() > 1;
    }
  }

  void write_report() {
    write_sources();
    if (report_.prediction) write_prediction(*report_.prediction);
    if (!report_.prediction && !report_.check) write_laws();
    write_signature_mismatches();
    if (report_.check) write_check(*report_.check);
  }

 private:
  void write_rows(const std::function<void(size_t, std::string&)>& append) const {
    const auto render_rows = [&](size_t first, size_t end) {
      std::string text;
      for (size_t index = first; index < end; ++index) append(index, text);
      return text;
    };
    write_in_batches(rows_.size(), render_rows, sink_);
  }

  // Writes a section under `heading`, or nothing if `append` produces no text for any row.
  void write_section(std::string_view heading, const std::function<void(size_t, std::string&)>& append) const {
    std::string text;
    for (size_t index = 0; index < rows_.size(); ++index) append(index, text);
    if (!text.empty()) sink_(fmt::format("\n{}\n{}", heading, text));
  }

  std::string get_row_label(const LawRow& row) const {
    return format_operator_label(row.path, report_.get_operator(row));
  }

  void start_row(std::string_view row_label, std::string_view calls, std::string& text) const {
    text.append(row_label).append(label_width_ + 2 - std::min(label_width_, row_label.size()), ' ');
    if (shows_calls_) text += fmt::format("{:>5}  ", calls);
  }

  void write_sources() const {
    std::string text;
    for (const ShapeSource& source : observations_.sources) {
      const bool is_checked = observations_.has_check && &source == &observations_.sources.back();
      text +=
          fmt::format("{:<13}{} ({}", is_checked ? "Checked:" : "Learnt from:", escape_control_characters(source.path),
                      source.description);
      if (!observations_.is_table && observations_.has_lengths)
        text += fmt::format("; seq_length {}", source.shape_layout.dense[length_axis]);
      text += ")\n";
    }
    if (const AxisSet axes = get_undetermined_axes(observations_, report_.model.varied); axes != 0)
      text += fmt::format("Undetermined, since never varied: {}\n", fmt::join(get_axis_names(axes), ", "));
    const auto has_single_layout = [](const LawRow& row) { return !row.laws.empty() && row.laws[0].varied == 0; };
    if (const auto single_layout_count = std::ranges::count_if(rows_, has_single_layout);
        single_layout_count > 0 && observations_.is_table && report_.model.varied != 0)
      text += fmt::format(
          "Note: {} operator(s), such as {}, occur under only one layout; check for inconsistent spelling\n",
          single_layout_count, get_row_label(*std::ranges::find_if(rows_, has_single_layout)));
    for (const std::string& note : observations_.notes)
      text += fmt::format("Note: {}\n", escape_control_characters(note));
    sink_(text);
  }

  void append_laws(const LawRow& row, std::string& text) const {
    const bool in_experts = report_.get_operator(row).in_experts;
    start_row(get_row_label(row), std::to_string(row.operators.size()), text);
    append_call(*row.signature, text, [&](size_t i) { append_law(row.laws[i], in_experts, text); });
    AxisSet unvaried_axes = 0;
    for (const Law& law : row.laws) unvaried_axes |= law.varied == 0 ? 0 : report_.model.varied & ~AxisSet{law.varied};
    if (unvaried_axes != 0)
      text += fmt::format("  (undetermined: {})", fmt::join(get_axis_names(unvaried_axes, in_experts), ", "));
    text += '\n';
    // Dimensions with the same sizes share a line.
    std::map<std::string, int> counts;
    for (const Law& law : row.laws) {
      if (!law.samples.empty()) ++counts[format_observed_sizes(law, in_experts, false)];
    }
    for_each_dimension(*row.signature, [&](const TensorSignature& tensor, size_t dimension, size_t i) {
      const Law& law = row.laws[i];
      const int same_size_count =
          law.samples.empty() ? 0 : std::exchange(counts[format_observed_sizes(law, in_experts, false)], 0);
      if (same_size_count == 0) return;
      text += fmt::format("    {}{}: {}{}\n", format_dimension_label(tensor.slot, dimension),
                          same_size_count > 1 ? fmt::format(" and {} more", same_size_count - 1) : "",
                          law.kind == LawKind::irregular ? "irregular: " : "",
                          format_observed_sizes(law, in_experts, true));
    });
  }

  void write_laws() const {
    std::string text = "\n";
    start_row("operator", "calls", text);
    sink_(text + (observations_.is_table ? "inputs → outputs\n" : "inputs [parameters] → outputs\n"));
    write_rows([&](size_t index, std::string& output) { append_laws(rows_[index], output); });
    std::array<int64_t, 4> counts_by_kind{};
    for (const LawRow& row : rows_) {
      for (const Law& law : row.laws) ++counts_by_kind[static_cast<size_t>(law.kind)];
    }
    sink_(fmt::format("\nDimensions: {} constant, {} with a law, {} undetermined (? or |), {} irregular (~)\n",
                      counts_by_kind[0], counts_by_kind[1], counts_by_kind[2], counts_by_kind[3]));
  }

  void append_prediction(const LawRow& row, const PredictedRow& predicted, std::string& text) const {
    start_row(get_row_label(row), std::to_string(row.operators.size()), text);
    const std::string amount = predicted.bytes                       ? format_byte_size(*predicted.bytes)
                               : predicted.elements && !has_dtypes() ? std::to_string(*predicted.elements)
                                                                     : "?";
    text += fmt::format("{:>12}  ", amount);
    append_call(*row.signature, text, [&](size_t i) {
      text += predicted.sizes[i]                       ? format_exact_size(*predicted.sizes[i])
              : row.laws[i].kind == LawKind::irregular ? "~"
                                                       : "?";
    });
    text += '\n';
  }

  bool has_dtypes() const { return !observations_.is_table || observations_.table_dtype != DType::unknown; }

  void write_prediction(const ShapePrediction& prediction) const {
    const ShapeLayout& shape_layout = prediction.shape_layout;
    std::string text = fmt::format("\nOn each rank at {}",
                                   format_layout_axes(shape_layout.dense, get_undetermined_axes(observations_, 0)));
    text += shape_layout.etp != shape_layout.dense[tp_axis] ? fmt::format(" etp={}:\n", shape_layout.etp) : ":\n";
    start_row("operator", "calls", text);
    sink_(text + fmt::format("{:>12}  shapes\n", has_dtypes() ? "bytes" : "elements"));
    write_rows(
        [&](size_t index, std::string& output) { append_prediction(rows_[index], prediction.rows[index], output); });
    int64_t predicted_count = 0, indivisible_count = 0, unknown_count = 0;
    write_section("Would not divide:", [&](size_t index, std::string& output) {
      const LawRow& row = rows_[index];
      for_each_dimension(*row.signature, [&](const TensorSignature& tensor, size_t dimension, size_t i) {
        const std::optional<ExactSize>& size = prediction.rows[index].sizes[i];
        ++(!size ? unknown_count : size->is_integer() ? predicted_count : indivisible_count);
        if (!size || size->is_integer()) return;
        output += fmt::format("  {}: {}: {} would be {}\n", get_row_label(row),
                              format_dimension_label(tensor.slot, dimension),
                              format_law(row.laws[i], report_.get_operator(row).in_experts), format_exact_size(*size));
      });
    });
    sink_(fmt::format("\nDimensions: {} predicted, {} would not divide, {} undetermined (?) or irregular (~)\n",
                      predicted_count, indivisible_count, unknown_count));
    if (prediction.parameter_bytes)
      sink_(fmt::format("Parameters on each rank, without a pipeline: {}\n",
                        format_byte_size(*prediction.parameter_bytes)));
  }

  void write_signature_mismatches() const {
    write_section("Calls whose number of tensors or tensor ranks differ from the operator's other calls:",
                  [&](size_t index, std::string& output) {
                    for (const SignatureMismatch& mismatch : rows_[index].signature_mismatches) {
                      output += fmt::format("  {}: {}: {}\n", get_row_label(rows_[index]),
                                            escape_control_characters(format_sources(observations_, mismatch.sources)),
                                            format_observed_shapes(observations_, mismatch.example));
                    }
                  });
  }

  void write_check(const ShapeCheck& check) const {
    std::string text = check.violations.empty() ? "" : "\nDepartures from the laws:\n";
    for (const LawViolation& violation : check.violations) {
      text += fmt::format("  {}: ", format_operator_label(violation.path, report_.get_operator(rows_[violation.row])));
      if (observations_.is_table) text += format_sources(observations_, violation.sources) + ": ";
      if (!is_empty(violation.slot))
        text += (violation.dimension < 0 ? escape_control_characters(get_text(violation.slot))
                                         : format_dimension_label(violation.slot, violation.dimension)) +
                ": ";
      text += fmt::format("{} instead of {}", fmt::join(violation.observed, ", "), violation.expected);
      text +=
          violation.law.empty() || violation.law == violation.expected ? "\n" : fmt::format(" ({})\n", violation.law);
    }
    sink_(text + fmt::format("\nDimensions of {}: {} depart from the laws, {} follow them, {} could not be checked\n",
                             escape_control_characters(observations_.sources.back().path), check.violating_count,
                             check.agreeing_count, check.undecided_count));
  }

  const ShapeReport& report_;
  const ShapeObservations& observations_;
  const std::vector<LawRow>& rows_;
  const TextSink& sink_;
  size_t label_width_ = std::string_view("operator").size();
  bool shows_calls_ = false;
};

}  // namespace

void write_shape_text(const ShapeReport& report, const TextSink& sink) { ShapeTextWriter(report, sink).write_report(); }

}  // namespace rankdiff
