#include "rankdiff/report/slots_csv.hpp"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "rankdiff/core/parallel.hpp"
#include "rankdiff/report/csv.hpp"
#include "report/slot_fields.hpp"

namespace rankdiff {
namespace {

constexpr size_t slots_per_batch = 2048;

struct SlotCsvRow {
  const NodeRow& node;
  const SlotRow& slot;
  const TensorRow* tensor;
};

// A CsvWriter that also writes enums by name, and leaves a metric blank if it is NaN (not computed).
class SlotCsvWriter : public CsvWriter {
 public:
  template <class Enum>
  void add_enum(Enum value) {
    static const auto symbols = get_names(Enum{}) | std::views::transform(intern) | std::ranges::to<std::vector>();
    add_text(symbols[std::to_underlying(value)]);
  }
  void add_metric(auto value) { std::isnan(value) ? add_blank() : add_number(value); }
};

struct CsvColumn {
  std::string name;
  std::function<void(SlotCsvWriter&, const SlotCsvRow&)> write_cell;
};

class SlotCsvColumns {
 public:
  explicit SlotCsvColumns(const Result& result) {
    add_location();
    add_verdict();
    add_side(target_side);
    if (result.summary.has_golden()) {
      add_side(golden_side);
      add_differences();
    }
    if (!result.tables.tensors.empty()) add_tensor_metrics();
    add_column("source", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_text(row.node.source); });
  }

  std::string format_header() const {
    CsvWriter out;
    for (const CsvColumn& column : columns_) out.add_text(column.name);
    out.end_row();
    return out.take_rows();
  }

  void write_row(SlotCsvWriter& out, const SlotCsvRow& row) const {
    for (const CsvColumn& column : columns_) column.write_cell(out, row);
    out.end_row();
  }

 private:
  void add_column(std::string name, std::function<void(SlotCsvWriter&, const SlotCsvRow&)> write_cell) {
    columns_.push_back({std::move(name), std::move(write_cell)});
  }

  void add_location() {
    add_column("step", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_number(row.node.step); });
    add_column("replica", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_number(row.node.replica); });
    add_column("micro_step", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_number(row.node.micro_step); });
    add_column("direction", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.node.direction); });
    add_column("node", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_number(row.slot.node); });
    add_column("module", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_text(row.node.module); });
    add_column("slot", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_text(row.slot.name); });
    add_column("kind", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.slot.kind); });
  }

  void add_verdict() {
    add_column("status", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.slot.status); });
    add_column("reason", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.slot.reason); });
    add_column("error", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_metric(row.slot.error); });
    add_column("tolerance", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_metric(row.slot.tolerance); });
    add_column("node_status", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.node.status); });
    add_column("node_cause", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.node.cause); });
    add_column("blamed_ranks", [](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_text(row.node.blamed_ranks); });
  }

  void add_side(Side side) {
    const auto make_column_name = [&](std::string_view field) { return fmt::format("{}_{}", get_name(side), field); };
    add_column(make_column_name("name"), [=](SlotCsvWriter& out, const SlotCsvRow& row) {
      out.add_text(row.node.sides[side].format_full_name());
    });
    add_column(make_column_name("ranks"),
               [=](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_text(row.node.sides[side].ranks); });
    add_column(make_column_name("placement"),
               [=](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_enum(row.slot.sides[side].placement); });
    add_column(make_column_name("dtype"), [=](SlotCsvWriter& out, const SlotCsvRow& row) {
      row.slot.sides[side].dtype == DType::unknown ? out.add_blank() : out.add_enum(row.slot.sides[side].dtype);
    });
    add_column(make_column_name("shape"),
               [=](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_text(row.slot.sides[side].value_text); });
    add_column(make_column_name("elements"), [=](SlotCsvWriter& out, const SlotCsvRow& row) {
      const SlotSide& side_data = row.slot.sides[side];
      side_data.exists() && row.slot.kind == ValueKind::tensor ? out.add_number(side_data.elements) : out.add_blank();
    });
    for (const StatisticField& field : statistic_fields) {
      add_column(make_column_name(field.column), [=](SlotCsvWriter& out, const SlotCsvRow& row) {
        const SlotSide& side_data = row.slot.sides[side];
        field.is_known(side_data) ? out.add_number(field.get_value(side_data)) : out.add_blank();
      });
    }
  }

  void add_differences() {
    for (size_t i = 0; i < statistic_fields.size(); ++i) {
      add_column(fmt::format("{}_difference", statistic_fields[i].column),
                 [=](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_metric(row.slot.difference[i]); });
      add_column(fmt::format("{}_relative_error", statistic_fields[i].column),
                 [=](SlotCsvWriter& out, const SlotCsvRow& row) { out.add_metric(row.slot.relative[i]); });
    }
  }

  void add_tensor_metrics() {
    for (const TensorField& field : tensor_fields) {
      add_column(std::string(field.column), [=](SlotCsvWriter& out, const SlotCsvRow& row) {
        row.tensor != nullptr ? out.add_number(field.get_value(*row.tensor)) : out.add_blank();
      });
    }
  }

  std::vector<CsvColumn> columns_;
};

}  // namespace

void write_slots_csv(const Result& result, OutputFile& file) {
  const Tables& tables = result.tables;
  const SlotCsvColumns columns(result);
  file.append(columns.format_header());
  std::vector<std::string> batches((tables.slots.size() + slots_per_batch - 1) / slots_per_batch);
  const auto format_batch = [&](size_t batch_index) {
    SlotCsvWriter out;
    for (size_t i = batch_index * slots_per_batch;
         i < std::min((batch_index + 1) * slots_per_batch, tables.slots.size()); ++i)
      columns.write_row(out, {tables.nodes[tables.slots[i].node], tables.slots[i], find_tensor_row(tables, i)});
    batches[batch_index] = out.take_rows();
  };
  produce_in_order(batches.size(), format_batch,
                   [&](size_t batch_index) { file.append(std::string(std::move(batches[batch_index]))); });
}

}  // namespace rankdiff
