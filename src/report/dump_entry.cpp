#include "report/dump_entry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "rankdiff/core/text.hpp"
#include "rankdiff/report/json_text.hpp"
#include "report/slot_fields.hpp"

namespace rankdiff {
namespace {

// Formats `value` as Python's json module does: a float always has a decimal point or an exponent.
std::string format_json_number(double value, bool is_real) {
  if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  if (!is_real) return fmt::format("{:.0f}", value);
  std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::vector<int64_t> parse_integer_list(Symbol list_text) {
  std::vector<int64_t> numbers;
  std::string_view text = get_text(list_text);
  if (text.size() <= 2) return numbers;
  for (const std::string_view item : split(text.substr(1, text.size() - 2), ','))
    numbers.push_back(parse_integer(trim(item)).value_or(0));
  return numbers;
}

double count_shape_elements(const std::vector<int64_t>& shape) {
  double elements = 1;
  for (const int64_t size : shape) elements *= static_cast<double>(size);
  return elements;
}

// Returns a shape for the merged tensor. Statistics do not identify the sharded dimension, so an unsharded golden
// tensor's shape is used if it fits. Otherwise the shards are stacked along a new first dimension, or concatenated if
// they are vectors or have unequal sizes.
std::vector<int64_t> get_merged_shape(const SlotRow& slot) {
  const SlotSide& side_data = slot.sides[target_side];
  const auto elements = static_cast<double>(side_data.elements);
  std::vector<int64_t> shape = parse_integer_list(side_data.value_text);
  if (count_shape_elements(shape) == elements) return shape;
  std::vector<int64_t> golden = parse_integer_list(slot.sides[golden_side].value_text);
  if (golden.size() == shape.size() && count_shape_elements(golden) == elements) return golden;
  if (shape.size() < 2) return {side_data.elements};
  if (count_shape_elements(shape) == 0 || std::fmod(elements, count_shape_elements(shape)) != 0) {
    shape.erase(shape.begin());  // experts hold unequal numbers of tokens
    if (count_shape_elements(shape) == 0 || std::fmod(elements, count_shape_elements(shape)) != 0)
      return {side_data.elements};
  }
  shape.insert(shape.begin(), static_cast<int64_t>(elements / count_shape_elements(shape)));
  return shape;
}

std::string format_tensor_fields(const SlotRow& slot) {
  const SlotSide& side_data = slot.sides[target_side];
  std::string json = fmt::format(R"("dtype": "{}", "shape": {})", format_record_dtype(side_data.dtype),
                                 format_list(get_merged_shape(slot)));
  for (const StatisticField& field : statistic_fields) {
    const bool is_real =
        is_floating(side_data.dtype) || side_data.dtype == DType::unknown || field.known != known_extremes;
    const std::string value = !field.is_known(side_data) ? "null"
                              : !is_real && side_data.dtype == DType::boolean
                                  ? (field.get_value(side_data) != 0 ? "true" : "false")
                                  : format_json_number(field.get_value(side_data), is_real);
    fmt::format_to(std::back_inserter(json), R"(, "{}": {})", field.key, value);
  }
  if (side_data.requires_grad != OptionalBool::unrecorded)
    fmt::format_to(std::back_inserter(json), R"(, "requires_grad": {})", side_data.requires_grad == OptionalBool::yes);
  return json;
}

std::string format_scalar_value(ValueKind kind, const SlotSide& side_data) {
  const std::string_view text = get_text(side_data.value_text);
  if (kind == ValueKind::sizes || kind == ValueKind::group)
    return format_list(parse_integer_list(side_data.value_text));
  if (side_data.known == 0) return format_json_string(text);
  if (side_data.dtype == DType::boolean) return side_data.stats.max != 0 ? "true" : "false";
  // Prefer the recorded text: a double cannot represent every 64-bit integer.
  const bool is_digits =
      !text.empty() && text.find_first_not_of("0123456789", text[0] == '-') == std::string_view::npos;
  return kind != ValueKind::real && is_digits ? std::string(text)
                                              : format_json_number(side_data.stats.max, kind == ValueKind::real);
}

std::string format_value_record(const SlotRow& slot) {
  const SlotSide& side_data = slot.sides[target_side];
  const std::string_view type = get_record_type(slot.kind, side_data);
  if (slot.kind == ValueKind::tensor) return fmt::format(R"({{"type": "{}", {}}})", type, format_tensor_fields(slot));
  return fmt::format(R"({{"type": "{}", "{}": {}}})", type, slot.kind == ValueKind::group ? "group_ranks" : "value",
                     format_scalar_value(slot.kind, side_data));
}

// A slot, with the suffix of its name that is relative to the JSON list or object being written.
struct SlotPath {
  std::string_view path;
  const SlotRow* slot = nullptr;

  std::string_view get_first_component() const { return path.substr(0, path.find('.')); }
  SlotPath drop_first_component() const {
    return {path.substr(std::min(get_first_component().size() + 1, path.size())), slot};
  }
  // Returns the first path component as a list index, or -1 if it is not one.
  int64_t get_list_index() const {
    constexpr int64_t max_list_length = 1 << 16;
    const int64_t number = parse_integer(get_first_component()).value_or(-1);
    return number < max_list_length && std::to_string(number) == get_first_component() ? number : -1;
  }
};
using SlotPaths = std::vector<SlotPath>;

// Uses each remaining path, including its dots, as a single key. Reading the dump flattens it to the same slot name.
std::string format_json_object(const SlotPaths& items, bool wraps_values_in_lists = false) {
  std::string json = "{";
  for (const SlotPath& item : items) {
    begin_json_item(json) += format_json_string(item.path) + ": ";
    json +=
        wraps_values_in_lists ? fmt::format("[{}]", format_value_record(*item.slot)) : format_value_record(*item.slot);
  }
  return json + "}";
}

std::string format_nested_json(const SlotPaths& items) {
  if (items.size() == 1 && items[0].path.empty()) return format_value_record(*items[0].slot);
  std::map<int64_t, SlotPaths> by_index;
  for (const SlotPath& item : items) {
    if (item.get_list_index() < 0) return format_json_object(items);
    by_index[item.get_list_index()].push_back(item.drop_first_component());
  }
  std::string json = "[";
  int64_t next_index = 0;
  for (const auto& [index, children] : by_index) {
    while (next_index++ < index) begin_json_item(json) += "null";
    begin_json_item(json) += format_nested_json(children);
  }
  return json + "]";
}

}  // namespace

std::string format_dump_entry(const CallName& name, std::span<const SlotRow> slots, bool is_recomputed) {
  SlotPaths arguments, keywords, parameters, outputs, gradients;
  for (const SlotRow& slot : slots) {
    const SlotPath item = SlotPath{get_text(slot.name), &slot}.drop_first_component();
    SlotPaths& section = slot.section == Section::gradient             ? gradients
                         : slot.section == Section::output             ? outputs
                         : slot.section == Section::parameter          ? parameters
                         : name.backward || item.get_list_index() >= 0 ? arguments
                                                                       : keywords;
    section.push_back(item);
  }
  if (name.kind == NodeKind::gradient) return format_json_object(gradients, true);
  std::string json = name.backward ? fmt::format(R"({{"input": {})", format_nested_json(arguments))
                                   : fmt::format(R"({{"input_args": {}, "input_kwargs": {})",
                                                 format_nested_json(arguments), format_json_object(keywords));
  json.append(R"(, "output": )").append(format_nested_json(outputs));
  if (!parameters.empty()) json.append(R"(, "parameters": )").append(format_json_object(parameters));
  return json + (is_recomputed ? R"(, "is_recompute": true})" : "}");
}

double get_elements_per_rank(const SlotSide& side_data) {
  return count_shape_elements(parse_integer_list(side_data.value_text));
}

std::string_view get_record_type(ValueKind kind, const SlotSide& side_data) {
  constexpr std::array<std::string_view, 8> by_kind = {
      "torch.Tensor", "int", "float", "str", "torch.Size", "torch.ProcessGroup", "torch.device", "str"};
  return kind == ValueKind::integer && side_data.dtype == DType::boolean ? "bool" : by_kind[static_cast<size_t>(kind)];
}

std::string format_record_dtype(DType dtype) { return fmt::format("torch.{}", get_name(dtype)); }

}  // namespace rankdiff
