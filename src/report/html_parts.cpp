#include "rankdiff/report/html_parts.hpp"

#include <fmt/format.h>

#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>

namespace rankdiff {
namespace {

// Pads `bytes` to a multiple of 8: a JavaScript typed array must be aligned to its element size.
void pad_to_alignment(std::string& bytes) {
  bytes.append((sizeof(double) - bytes.size() % sizeof(double)) % sizeof(double), ' ');
}

template <class T>
constexpr std::string_view array_type = std::is_floating_point_v<T> ? (sizeof(T) == 4 ? "Float32" : "Float64")
                                        : sizeof(T) == 1            ? "Uint8"
                                        : std::is_signed_v<T>       ? "Int32"
                                                                    : "Uint32";
template <class T, size_t N>
constexpr std::string_view array_type<std::array<T, N>> = array_type<T>;

}  // namespace

class HtmlPartEncoder::PartBuilder {
 public:
  explicit PartBuilder(HtmlPartEncoder& owner) : owner_(owner) {}

  // Returns a function that adds a column of `rows`, given the column name and a projection from row to value.
  template <class Row>
  auto make_column_adder(const std::string& name, const std::vector<Row>& rows) {
    return [this, name, &rows](const std::string& column, auto field) {
      using Stored = decltype(to_stored_value(std::invoke(field, rows[0])));
      const size_t offset = columns_.size(), size = rows.size() * sizeof(Stored);
      header_[name][column] = {array_type<Stored>, offset, size};
      columns_.resize(offset + size);
      for (size_t i = 0; i < rows.size(); ++i) {
        const Stored value = to_stored_value(std::invoke(field, rows[i]));
        std::memcpy(&columns_[offset + i * sizeof value], &value, sizeof value);
      }
      pad_to_alignment(columns_);
    };
  }

  std::string build_part() const {
    std::string bytes = header_.dump();
    pad_to_alignment(bytes);
    return bytes + "       \n" + columns_;
  }

 private:
  uint32_t to_stored_value(Symbol text) { return owner_.get_string_index(text); }
  static double to_stored_value(int64_t value) { return static_cast<double>(value); }
  // Interleaved, because the four statistics of a tensor repeat together and then compress well.
  static std::array<double, 4> to_stored_value(const Statistics& stats) {
    return {stats.max, stats.min, stats.mean, stats.norm};
  }
  static auto to_stored_value(auto value) { return value; }

  HtmlPartEncoder& owner_;
  nlohmann::json header_;
  std::string columns_;
};

std::string HtmlPartEncoder::encode_tree(const std::vector<NodeRow>& nodes, const std::vector<SlotDigest>& digests,
                                         const HtmlOverview& overview, bool with_magnitudes) {
  PartBuilder part(*this);
  const auto add = part.make_column_adder("nodes", nodes);
  add("parent", &NodeRow::parent);
  add("golden_parent", &NodeRow::golden_parent);
  add("first_slot", &NodeRow::first_slot);
  add("slot_count", &NodeRow::slot_count);
  add("recorded_name", &NodeRow::recorded_name);
  add("module", &NodeRow::module);
  add("layer", [&](const NodeRow& node) { return overview.get_layer(node.module); });
  add("source", &NodeRow::source);
  add("blamed_ranks", &NodeRow::blamed_ranks);
  add("error", &NodeRow::error);
  add("tolerance", &NodeRow::tolerance);
  add("kind", &NodeRow::kind);
  add("direction", &NodeRow::direction);
  add("status", &NodeRow::status);
  add("cause", &NodeRow::cause);
  add("reason", &NodeRow::reason);
  add("basis", &NodeRow::basis);
  add("absence", &NodeRow::absence);
  add("golden_module", [&](const NodeRow& node) { return overview.get_golden_module(node); });
  const auto add_digest = part.make_column_adder("nodes", digests);
  add_digest("slot_reasons", &SlotDigest::reasons);
  add_digest("judged", &SlotDigest::judged);
  add_digest("not_judged", &SlotDigest::not_judged);
  add_digest("result_l2", &SlotDigest::result_l2);
  add_digest("slot_names", &SlotDigest::slot_names);
  if (with_magnitudes) add_digest("magnitude", &SlotDigest::magnitude);
  for (const Side side : {target_side, golden_side}) {
    const auto add_side_column = part.make_column_adder(std::string(get_name(side)), nodes);
    const auto make_side_projection = [=](auto field) {
      return [=](const NodeRow& node) { return node.sides[side].*field; };
    };
    add_side_column("name", make_side_projection(&NodeSide::name));
    add_side_column("call", make_side_projection(&NodeSide::call));
    add_side_column("ranks", make_side_projection(&NodeSide::ranks));
    add_side_column("stack", make_side_projection(&NodeSide::stack));
    add_side_column("overflow", make_side_projection(&NodeSide::overflow));
  }
  return part.build_part();
}

std::string HtmlPartEncoder::encode_details(const Tables& tables) {
  PartBuilder part(*this);
  const auto add = part.make_column_adder("slots", tables.slots);
  add("name", &SlotRow::name);
  add("kind", &SlotRow::kind);
  add("status", &SlotRow::status);
  add("reason", &SlotRow::reason);
  add("error", &SlotRow::error);
  add("tolerance", &SlotRow::tolerance);
  add("difference", &SlotRow::difference);
  for (const Side side : {target_side, golden_side}) {
    const auto add_side_column = part.make_column_adder(std::string(get_name(side)), tables.slots);
    const auto make_side_projection = [=](auto field) {
      return [=](const SlotRow& slot) { return slot.sides[side].*field; };
    };
    add_side_column("stats", make_side_projection(&SlotSide::stats));
    add_side_column("known", make_side_projection(&SlotSide::known));
    add_side_column("elements", make_side_projection(&SlotSide::elements));
    add_side_column("form", make_side_projection(&SlotSide::value_text));
    add_side_column("placement", make_side_projection(&SlotSide::placement));
    add_side_column("tp_placement", make_side_projection(&SlotSide::tp_placement));
    add_side_column("dtype", make_side_projection(&SlotSide::dtype));
    add_side_column("requires_grad", make_side_projection(&SlotSide::requires_grad));
  }
  const auto add_value = part.make_column_adder("rank_values", tables.rank_values);
  add_value("slot", &RankValueRow::slot);
  add_value("side", &RankValueRow::side);
  add_value("rank", &RankValueRow::rank);
  add_value("stats", &RankValueRow::stats);
  const auto add_metric = part.make_column_adder("tensors", tables.tensors);
  for (const Column& column : get_schemas()[tensors_table].columns) {
    const auto add_column_as = [&]<class T>(T value) {
      add_metric(column.name, [&](const TensorRow& row) {
        std::memcpy(&value, reinterpret_cast<const char*>(&row) + column.offset, sizeof value);
        return value;
      });
    };
    if (column.type == Column::Type::float64) add_column_as(double{});
    if (column.type == Column::Type::int64) add_column_as(int64_t{});
    if (column.type == Column::Type::int32) add_column_as(int32_t{});
    if (column.type == Column::Type::uint32)
      column.holds_symbols() ? add_column_as(Symbol{}) : add_column_as(uint32_t{});
    if (column.type == Column::Type::uint8) add_column_as(uint8_t{});
  }
  return part.build_part();
}

std::string HtmlPartEncoder::encode_step(const std::vector<HeatCell>& heat_cells, const std::vector<LinkRow>& links) {
  PartBuilder part(*this);
  const auto add_cell = part.make_column_adder("heat", heat_cells);
  add_cell("layer", &HeatCell::layer);
  add_cell("ranks", &HeatCell::ranks);
  add_cell("direction", &HeatCell::direction);
  add_cell("grade", &HeatCell::grade);
  add_cell("row", &HeatCell::row);
  add_cell("error_ratio", &HeatCell::error_ratio);
  const auto add_link = part.make_column_adder("links", links);
  add_link("node", &LinkRow::node);
  add_link("side", &LinkRow::side);
  add_link("rank", &LinkRow::rank);
  add_link("operation", &LinkRow::operation);
  add_link("channel", &LinkRow::channel);
  add_link("sequence", &LinkRow::sequence);
  return part.build_part();
}

std::string HtmlPartEncoder::encode_ranks(const std::vector<RankRow>& rank_rows) {
  PartBuilder part(*this);
  const auto add = part.make_column_adder("ranks", rank_rows);
  add("side", &RankRow::side);
  add("rank", &RankRow::rank);
  add("tp", &RankRow::tp);
  add("cp", &RankRow::cp);
  add("dp", &RankRow::dp);
  add("pp", &RankRow::pp);
  add("ep", &RankRow::ep);
  return part.build_part();
}

uint32_t HtmlPartEncoder::get_string_index(Symbol text) {
  return get_or_compute(string_indices_, text, [&] {
    strings_.push_back(get_text(text));
    return static_cast<uint32_t>(strings_.size() - 1);
  });
}

}  // namespace rankdiff
