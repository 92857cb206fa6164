#include "report/vis_details.hpp"

#include <fmt/format.h>

#include <charconv>

#include "rankdiff/report/descriptions.hpp"
#include "rankdiff/report/json_text.hpp"
#include "report/dump_entry.hpp"
#include "report/run_tree.hpp"
#include "report/slot_fields.hpp"

namespace rankdiff {
namespace {

bool is_slot_paired(const SlotRow& slot) {
  return slot.sides[target_side].exists() && slot.sides[golden_side].exists();
}

std::string_view strip_quotes(std::string_view quoted) { return quoted.substr(1, quoted.size() - 2); }

}  // namespace

const std::string& VisDetailsFormatter::get_quoted(Symbol text) {
  return get_or_compute(quoted_, text, [&] { return format_json_string(get_text(text)); });
}

// The plugin expects every field as a string.
void VisDetailsFormatter::add_field(std::string_view key, std::string_view plain_text) {
  begin_json_item(json_).append(1, '"').append(key).append("\": \"").append(plain_text) += '"';
}

void VisDetailsFormatter::add_number(std::string_view key, auto number, std::string_view unit) {
  if (std::isnan(number)) return add_field(key, "nan");
  std::array<char, 40> text{};
  add_field(key, {text.data(), std::ranges::copy(unit, std::to_chars(text.begin(), text.end(), number).ptr).out});
}

std::string VisDetailsFormatter::format_slots(int64_t row, std::string_view name, bool selects_outputs) {
  json_.assign(1, '{');
  // The plugin aligns the two runs' slots by position, so unmatched slots go last.
  for (const bool paired : {true, false}) {
    for (const SlotRow& slot : get_slots(result_.tables, result_.tables.nodes[row])) {
      if (!slot.sides[side_].exists() || (slot.section == Section::output) != selects_outputs ||
          is_slot_paired(slot) != paired)
        continue;
      std::string_view suffix = strip_quotes(get_quoted(slot.name));
      if (slot.section == Section::gradient) suffix.remove_prefix(suffix.find('.') + 1);
      begin_json_item(json_).append(name.substr(0, name.size() - 1)).append(1, '.').append(suffix) += "\": {";
      add_record(slot);
      if (side_ == target_side && paired) add_metrics(slot);
      if (side_ == target_side) add_verdict(slot);
      json_ += '}';
    }
  }
  return json_ += '}';
}

void VisDetailsFormatter::add_record(const SlotRow& slot) {
  const SlotSide& side_data = slot.sides[side_];
  const std::string_view shape_or_value = strip_quotes(get_quoted(side_data.value_text));
  add_field("type", get_record_type(slot.kind, side_data));
  if (slot.kind == ValueKind::tensor) {
    add_field("dtype", format_record_dtype(side_data.dtype));
    add_field("shape", shape_or_value);
  } else {
    add_field("value", shape_or_value);
    add_field("dtype", fmt::format("<class {}>", get_record_type(slot.kind, side_data)));
    add_field("shape", "[]");
  }
  for (const StatisticField& field : statistic_fields) {
    if (slot.kind != ValueKind::tensor) {
      add_field(field.key, shape_or_value);
    } else {
      field.is_known(side_data) ? add_number(field.key, field.get_value(side_data)) : add_field(field.key, "null");
    }
  }
  add_field("requires_grad",
            side_data.requires_grad == OptionalBool::unrecorded ? "null" : get_name(side_data.requires_grad));
  add_field("data_name", "-1");
  add_field("placement", get_name(side_data.placement));
}

void VisDetailsFormatter::add_metrics(const SlotRow& slot) {
  const SlotSide &target = slot.sides[target_side], &golden = slot.sides[golden_side];
  const auto is_known = [&](size_t i) {
    return statistic_fields[i].is_known(target) && statistic_fields[i].is_known(golden);
  };
  for (size_t i = 0; i < statistic_fields.size(); ++i) {
    const std::string_view key = statistic_fields[i].difference_key;
    is_known(i) && !std::isnan(slot.difference[i]) ? add_number(key, slot.difference[i])
                                                   : add_field(key, is_known(i) ? "Nan" : "N/A");
  }
  for (size_t i = 0; i < statistic_fields.size(); ++i) {
    const std::string_view key = statistic_fields[i].relative_key;
    if (!is_known(i) || statistic_fields[i].get_value(golden) == 0) {
      add_field(key, "N/A");
    } else {
      // A percentage, to six decimals.
      std::isnan(slot.relative[i]) ? add_field(key, "Nan")
                                   : add_number(key, std::round(slot.relative[i] * 1e8) / 1e6, "%");
    }
  }
  if (const TensorRow* tensor = find_tensor_row(result_.tables, &slot - result_.tables.slots.data())) {
    for (const TensorField& field : tensor_fields) add_number(field.key, field.get_value(*tensor));
  }
  add_field("Requires_grad Consistent", target.requires_grad == golden.requires_grad ? "True" : "False");
}

void VisDetailsFormatter::add_verdict(const SlotRow& slot) {
  if (!std::isnan(slot.error)) {
    add_number("Error", slot.error);
    add_number("Tolerance", slot.tolerance);
  }
  add_field("Result", get_name(slot.status));
  add_field("Err_message",
            slot.status == Status::pass ? "[]" : fmt::format(R"([\"{}\"])", get_description(slot.reason)));
}

std::string VisDetailsFormatter::format_remarks(int64_t row) const {
  const NodeRow& node = result_.tables.nodes[row];
  const NodeSide& side_data = node.sides[side_];
  std::vector<std::string> lines;
  if (!is_empty(side_data.ranks)) {
    lines.push_back(fmt::format(
        "rank(s) {}: {}", get_text(side_data.ranks),
        fill_pattern(get_text(side_ == target_side ? node.recorded_name : side_data.name), side_data.call)));
  }
  if (side_ == target_side) {
    lines.push_back(fmt::format("{}{}{}: {} (#{})", get_name(node.status), node.cause == Cause::none ? "" : ", ",
                                get_name(node.cause), get_description(node.reason), row));
    const auto origin = std::ranges::find(result_.summary.origins, row, &Divergence::row);
    if (origin != result_.summary.origins.end()) lines.push_back(origin->explanation);
    if (!is_empty(node.blamed_ranks)) lines.push_back(fmt::format("blames rank(s) {}", get_text(node.blamed_ranks)));
  }
  for (const SlotRow& slot : get_slots(result_.tables, node)) {
    if (slot.status == Status::error && node.cause == Cause::origin) add_rank_values(slot, lines);
  }
  return format_json_list(lines);
}

void VisDetailsFormatter::add_rank_values(const SlotRow& slot, std::vector<std::string>& lines) const {
  const auto index = static_cast<uint32_t>(&slot - result_.tables.slots.data());
  for (const RankValueRow& rank_value :
       std::ranges::equal_range(result_.tables.rank_values, index, {}, &RankValueRow::slot)) {
    if (rank_value.side != side_) continue;
    lines.push_back(fmt::format("{} on rank {}: Max {}, Min {}, Mean {}, Norm {}", get_text(slot.name), rank_value.rank,
                                rank_value.stats[0], rank_value.stats[1], rank_value.stats[2], rank_value.stats[3]));
  }
}

}  // namespace rankdiff
