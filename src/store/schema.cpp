#include "rankdiff/store/schema.hpp"

#include <fmt/core.h>

#include <cstring>

namespace rankdiff {
namespace {
using Meaning = Column::Meaning;

constexpr std::array<std::string_view, 4> statistic_names = {"max", "min", "mean", "norm"};

template <class T>
constexpr Column::Type get_column_type() {
  if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? Column::Type::float32 : Column::Type::float64;
  if constexpr (sizeof(T) == 4) return std::is_signed_v<T> ? Column::Type::int32 : Column::Type::uint32;
  return sizeof(T) == 1 ? Column::Type::uint8 : Column::Type::int64;
}

// Builds a TableSchema. Column offsets are computed from the addresses of the fields of an example row.
template <class Row>
class SchemaBuilder {
 public:
  SchemaBuilder(std::string_view name, std::string_view description) : schema_{name, description, sizeof(Row)} {}

  template <class T>
  Column& operator()(std::string name, const T& field, std::string description,
                     Meaning meaning = std::is_same_v<T, Symbol> ? Meaning::text : Meaning::number) {
    const size_t offset = reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&row);
    return schema_.columns.emplace_back(
        Column{std::move(name), std::move(description), offset, sizeof(T), get_column_type<T>(), meaning});
  }
  template <class Enum>
  Column& add_enum_column(std::string name, const Enum& field, std::string_view enum_name, std::string description) {
    Column& column = (*this)(std::move(name), field, std::move(description), Meaning::name);
    column.enum_name = enum_name;
    column.names = get_names(field);
    return column;
  }
  TableSchema build_schema() { return std::move(schema_); }

  const Row row{};

 private:
  TableSchema schema_;
};

TableSchema describe_nodes() {
  SchemaBuilder<NodeRow> add("nodes", "One row per call, in the order of execution, parents before children");
  const NodeRow& row = add.row;
  add("parent", row.parent, "row of the parent; -1 at the top", Meaning::node_row);
  add("golden_parent", row.golden_parent, "row of the parent in the golden run's own tree; -1 at the top",
      Meaning::node_row);
  add("first_slot", row.first_slot, "row of the first slot", Meaning::slot_row);
  add("slot_count", row.slot_count, "number of slots", Meaning::slot_count);
  add("step", row.step, "training step");
  add("replica", row.replica, "the target's dp index");
  add("micro_step", row.micro_step, "micro-batch index within the replica; -1 for calls after the last micro-batch");
  add.add_enum_column("kind", row.kind, "node_kind", "kind of node");
  add.add_enum_column("direction", row.direction, "direction", "forward or backward pass");
  add("module", row.module, "path of the innermost module, with global numbers");
  for (const Side side : {target_side, golden_side}) {
    const auto make_column_name = [&](std::string_view field) { return fmt::format("{}_{}", get_name(side), field); };
    const NodeSide& side_data = row.sides[side];
    add(make_column_name("name"), side_data.name,
        "name with global numbers, and {} for the counter; empty if this run lacks the node");
    add(make_column_name("call"), side_data.call, "call counter; -1 if there is none");
    add(make_column_name("ranks"), side_data.ranks, "ranks that it was merged from");
    add(make_column_name("stack"), side_data.stack, "Python stack, innermost frame first", Meaning::stack);
    add.add_enum_column(make_column_name("overflow"), side_data.overflow, "overflow", "overflow level");
  }
  add("recorded_name", row.recorded_name, "target_name as the first rank recorded it, with local numbers");
  add("source", row.source, "file and line that made the call");
  add.add_enum_column("status", row.status, "status", "verdict on the node").is_amendable = true;
  add("precision_index", row.precision_index, "0 pass, 0.5 warning, 1 error, NaN not judged").is_amendable = true;
  add.add_enum_column("cause", row.cause, "cause", "whether an error begins here").is_amendable = true;
  add.add_enum_column("reason", row.reason, "reason", "why it has this status").is_amendable = true;
  add("blamed_ranks", row.blamed_ranks, "target ranks that the error is attributed to").is_amendable = true;
  add("error", row.error, "relative error of the slot with the largest ratio of error to tolerance");
  add("tolerance", row.tolerance, "that slot's tolerance");
  add.add_enum_column("basis", row.basis, "basis", "why the two calls were paired").is_optional = true;
  add.add_enum_column("absence", row.absence, "absence", "why a node with values has no counterpart").is_optional =
      true;
  return add.build_schema();
}

TableSchema describe_slots() {
  SchemaBuilder<SlotRow> add("slots",
                             "One row per argument, parameter, result or gradient of a node, merged over the ranks");
  const SlotRow& row = add.row;
  add("node", row.node, "row of the node", Meaning::node_row);
  add("name", row.name, "as in input.0, parameters.weight or output.0");
  add.add_enum_column("section", row.section, "section", "role of the value in the call");
  add.add_enum_column("kind", row.kind, "value_kind", "kind of value");
  for (const Side side : {target_side, golden_side}) {
    const auto make_column_name = [&](std::string_view field) { return fmt::format("{}_{}", get_name(side), field); };
    const SlotSide& side_data = row.sides[side];
    add.add_enum_column(make_column_name("placement"), side_data.placement, "placement",
                        "how the ranks' values were merged; empty if this run lacks the slot");
    add.add_enum_column(make_column_name("tp_placement"), side_data.tp_placement, "placement",
                        "placement along the tp axis only");
    add.add_enum_column(make_column_name("dtype"), side_data.dtype, "dtype", "element type");
    add(make_column_name("shape"), side_data.value_text, "a tensor's shape on one rank; any other value as text");
    add(make_column_name("elements"), side_data.elements, "elements of the merged tensor");
    add.add_enum_column(make_column_name("requires_grad"), side_data.requires_grad, "flag", "as recorded");
    add(make_column_name("known"), side_data.known, "which statistics exist: 1 max and min, 2 mean, 4 norm");
    add(make_column_name("max"), side_data.stats.max, "largest element");
    add(make_column_name("min"), side_data.stats.min, "smallest element");
    add(make_column_name("mean"), side_data.stats.mean, "mean of the elements");
    add(make_column_name("norm"), side_data.stats.norm, "L2 norm");
  }
  for (size_t i = 0; i < statistic_names.size(); ++i) {
    add(fmt::format("{}_difference", statistic_names[i]), row.difference[i],
        "target / gradient scale (if any) - golden");
    add(fmt::format("{}_relative_error", statistic_names[i]), row.relative[i], "|difference| / |golden|");
  }
  add("error", row.error, "the relative error that determines the status");
  add("tolerance", row.tolerance, "largest relative error attributable to round-off");
  add.add_enum_column("status", row.status, "status", "verdict on the slot");
  add.add_enum_column("reason", row.reason, "reason", "why it has this status");
  return add.build_schema();
}

TableSchema describe_rank_values() {
  SchemaBuilder<RankValueRow> add("rank_values", "Each rank's own statistics, for the slots on which the ranks differ");
  add("slot", add.row.slot, "row of the slot", Meaning::slot_row);
  add.add_enum_column("side", add.row.side, "side", "which run");
  add("rank", add.row.rank, "rank in that run");
  for (size_t i = 0; i < statistic_names.size(); ++i)
    add(std::string(statistic_names[i]), add.row.stats[i], "as recorded; NaN if not");
  return add.build_schema();
}

TableSchema describe_tensors() {
  SchemaBuilder<TensorRow> add("tensors", "Metrics of the slots that were compared element by element");
  const TensorRow& row = add.row;
  add("slot", row.slot, "row of the slot", Meaning::slot_row);
  add("relative_l2", row.relative_l2, "euclidean_distance divided by the golden norm");
  add("cosine", row.cosine, "cosine similarity");
  add("euclidean_distance", row.euclidean_distance, "L2 norm of the difference");
  add("max_absolute_error", row.max_absolute_error, "largest difference");
  add("max_relative_error", row.max_relative_error, "largest difference relative to its golden element");
  add("one_thousandth_ratio", row.one_thousandth_ratio, "fraction of elements with a relative error below 0.001");
  add("five_thousandths_ratio", row.five_thousandths_ratio, "fraction of elements with a relative error below 0.005");
  add("mare", row.mare, "maximum relative error of the dual benchmark");
  add("mere", row.mere, "mean relative error of the dual benchmark");
  add("rmse", row.rmse, "root mean squared error");
  add("worst_index", row.worst_index, "row-major index of the largest difference");
  add("worst_target", row.worst_target, "target element at worst_index");
  add("worst_golden", row.worst_golden, "golden element at worst_index");
  add("worst_place", row.worst_position, "coordinates of that element in the merged tensor").is_optional = true;
  add("worst_rank", row.worst_rank, "target rank that holds that element").is_optional = true;
  add.add_enum_column("is_estimate", row.is_estimate, "flag", "whether the metrics are estimated from sketches")
      .is_optional = true;
  add("worst_row_error", row.worst_row_error,
      "sketches only: the worst row's error, relative to its norm or a typical row's")
      .is_optional = true;
  add("slope", row.slope, "sketches only: the target's scale relative to the golden run's, minus 1").is_optional = true;
  add("slope_error", row.slope_error, "the standard error of slope").is_optional = true;
  add("l2_limit", row.l2_limit, "the limit of the relative L2 error").is_optional = true;
  add("slope_limit", row.slope_limit, "the limit of the slope's magnitude").is_optional = true;
  add("row_limit", row.row_limit, "the limit of worst_row_error").is_optional = true;
  add.add_enum_column("limit_source", row.limit_source, "limit_source", "where the limits come from").is_optional =
      true;
  add("baseline_relative_l2", row.baseline_relative_l2, "relative_l2 of the baseline; NaN without a baseline");
  add("baseline_mare", row.baseline_mare, "mare of the baseline");
  add("baseline_mere", row.baseline_mere, "mere of the baseline");
  add("baseline_rmse", row.baseline_rmse, "rmse of the baseline");
  add.add_enum_column("dual_benchmark_passes", row.dual_benchmark_passes, "flag", "empty without a baseline");
  add("small_values", row.small_values, "golden elements near zero; counted only with a baseline");
  add("small_value_errors", row.small_value_errors, "small values whose error in the target exceeds the limit");
  add("baseline_small_value_errors", row.baseline_small_value_errors,
      "small values whose error in the baseline exceeds the limit");
  add.add_enum_column("small_values_pass", row.small_values_pass, "flag", "empty where the rule does not apply");
  return add.build_schema();
}

TableSchema describe_links() {
  SchemaBuilder<LinkRow> add("links",
                             "One row per rank and communication; rows of equal step, side, channel, operation and "
                             "sequence belong to one communication, and a send pairs with a receive");
  add("node", add.row.node, "row of the node", Meaning::node_row);
  add.add_enum_column("side", add.row.side, "side", "which run");
  add("rank", add.row.rank, "rank in that run");
  add.add_enum_column("operation", add.row.operation, "operation", "communication operation");
  add("channel", add.row.channel, "the group's ranks, 'all' for the default group, or 'sender>receiver'");
  add("sequence", add.row.sequence, "how many such operations came before it on this channel in this step");
  add("root", add.row.root, "the root's or the peer's rank; -1 if there is none");
  return add.build_schema();
}

TableSchema describe_ranks() {
  SchemaBuilder<RankRow> add("ranks", "One row per rank that was read");
  const RankRow& row = add.row;
  add.add_enum_column("side", row.side, "side", "which run");
  add("rank", row.rank, "rank in that run");
  for (const auto& [axis, field] :
       {std::pair("tp", &row.tp), {"cp", &row.cp}, {"dp", &row.dp}, {"pp", &row.pp}, {"ep", &row.ep}}) {
    add(axis, *field, "its index along this axis");
  }
  add("precision_index", row.precision_index, "maximum over the nodes that blame this rank; 0 if all its nodes pass");
  add.add_enum_column("stopped_early", row.stopped_early, "flag", "whether its dump ends early in any step");
  add("last_call", row.last_call, "the last call that it recorded");
  return add.build_schema();
}

TableSchema describe_modules() {
  SchemaBuilder<ModuleRow> add("modules", "One row per module, over all steps, micro-steps and ranks");
  add("module", add.row.module, "path with global numbers");
  add("precision_index", add.row.precision_index, "maximum over the module's nodes and the API calls directly in it");
  add("error_ratio", add.row.error_ratio, "largest error / tolerance of those nodes");
  add("layer", add.row.layer, "path of the layer that contains the module; empty for a module that encloses layers")
      .is_optional = true;
  return add.build_schema();
}

TableSchema describe_tokens() {
  SchemaBuilder<TokenRow> add("tokens", "Error of module outputs per token position, in runs without a backward pass");
  add("slot", add.row.slot, "row of the slot", Meaning::slot_row);
  add("position", add.row.position, "0-based token position in the sequence");
  add("relative_l2", add.row.relative_l2, "relative L2 error at this position, over all sequences of the batch");
  add("log_probability_gap", add.row.log_probability_gap,
      "logits only: largest log-probability difference of the golden run's most likely token");
  TableSchema schema = add.build_schema();
  for (Column& column : schema.columns) column.is_optional = true;
  return schema;
}

template <size_t Size>
void gather_column(const char* rows, size_t row_bytes, size_t count, char* column) {
  for (size_t i = 0; i < count; ++i) std::memcpy(column + i * Size, rows + i * row_bytes, Size);
}

ColumnTable transpose_rows(const TableSchema& schema, const char* rows, size_t count) {
  ColumnTable table{count};
  if (count == 0) return table;
  for (const Column& column : schema.columns) table.columns.emplace_back(count * column.size, '\0');
  constexpr size_t rows_in_cache = 128;
  for (size_t first_row = 0; first_row < count; first_row += rows_in_cache) {
    for (size_t c = 0; c < schema.columns.size(); ++c) {
      const Column& column = schema.columns[c];
      const auto copy_column = column.size == 1   ? gather_column<1>
                               : column.size == 4 ? gather_column<4>
                                                  : gather_column<8>;
      copy_column(rows + first_row * schema.row_bytes + column.offset, schema.row_bytes,
                  std::min(rows_in_cache, count - first_row), &table.columns[c][first_row * column.size]);
    }
  }
  return table;
}

template <class Row>
void shift_rows(std::string& column, uint64_t offset) {
  for (Row& row : view_elements<Row>(column)) row += static_cast<int64_t>(row) == no_row ? 0 : static_cast<Row>(offset);
}

}  // namespace

const std::vector<TableSchema>& get_schemas() {
  static const std::vector<TableSchema> table_schemas = {describe_nodes(),   describe_slots(), describe_rank_values(),
                                                         describe_tensors(), describe_links(), describe_ranks(),
                                                         describe_modules(), describe_tokens()};
  return table_schemas;
}

ColumnBlock to_columns(const Tables& tables) {
  ColumnBlock block;
  for_each_table(tables, [&](TableIndex index, const auto& rows) {
    block[index] = transpose_rows(get_schemas()[index], reinterpret_cast<const char*>(rows.data()), rows.size());
  });
  return block;
}

void shift_references(ColumnBlock& block, uint64_t first_node, uint64_t first_slot) {
  for (size_t t = 0; t < block.size(); ++t) {
    for (size_t c = 0; c < block[t].columns.size(); ++c) {
      const Column& column = get_schemas()[t].columns[c];
      if (column.meaning != Meaning::node_row && column.meaning != Meaning::slot_row) continue;
      const auto shift_column = column.size == 8 ? shift_rows<int64_t> : shift_rows<uint32_t>;
      shift_column(block[t].columns[c], column.meaning == Meaning::node_row ? first_node : first_slot);
    }
  }
}

ColumnTable ColumnTable::slice_rows(uint64_t first_row, uint64_t count) const {
  ColumnTable sliced{count};
  for (const std::string& column : columns) {
    const size_t size = column.size() / row_count;
    sliced.columns.push_back(column.substr(first_row * size, count * size));
  }
  return sliced;
}

}  // namespace rankdiff
