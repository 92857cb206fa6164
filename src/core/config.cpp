#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/core/rule_index.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/core/status.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

constexpr unsigned char default_config_json[] = {
#embed "default.json"
};
// The files of configs/dialects, which CMake joins into one array.
constexpr unsigned char dialects_json[] = {
#embed "dialects.json"
};

using Json = nlohmann::json;
using KeyReaders = std::vector<std::pair<std::string_view, std::function<void(const Json&)>>>;

constexpr size_t max_config_bytes = 16 << 20;
constexpr int max_config_depth = 16;

// Normalizes case and dashes, so that `Rank-Size` and `rank_size` are the same key.
std::string normalize_key(std::string_view key) {
  std::string normalized_key = to_lower_case(trim(key));
  normalized_key.erase(0, normalized_key.find_first_not_of('-'));
  std::ranges::replace(normalized_key, '-', '_');
  return normalized_key;
}

void read_object(const Json& object, const KeyReaders& readers) {
  if (!object.is_object()) fail("expected an object, found {}", object.type_name());
  std::set<std::string> seen_keys;
  for (const auto& [key, value] : object.items()) {
    const std::string normalized_key = normalize_key(key);
    if (!seen_keys.insert(normalized_key).second) fail("duplicate key '{}'", key);
    const auto reader =
        std::ranges::find_if(readers, [&](const auto& entry) { return normalize_key(entry.first) == normalized_key; });
    if (reader == readers.end()) {
      const auto names = readers | std::views::keys | std::ranges::to<std::vector>();
      fail("unknown key '{}'; did you mean '{}'?", key, find_nearest_word(key, names));
    }
    try {
      reader->second(value);
    } catch (const Error& error) {
      fail("{}: {}", key, error.what());
    }
  }
}

// Wraps a single value in an array: wherever a list is expected, one item is accepted too.
Json to_json_array(const Json& value) { return value.is_array() ? value : Json::array({value}); }

std::string to_json_string(const Json& value) {
  if (!value.is_string()) fail("expected a string, found {}", value.type_name());
  return value.get<std::string>();
}

auto make_reader(double& number) {
  return [&number](const Json& value) {
    if (!value.is_number() || value.get<double>() < 0) fail("expected a number of at least 0, found {}", value.dump());
    number = value.get<double>();
  };
}

auto make_reader(bool& flag) {
  return [&flag](const Json& value) {
    if (!value.is_boolean()) fail("expected true or false, found {}", value.dump());
    flag = value.get<bool>();
  };
}

auto make_reader(Patterns& destination) {
  return [&destination](const Json& value) {
    for (const Json& pattern : to_json_array(value)) destination.patterns.push_back(to_json_string(pattern));
  };
}

auto make_reader(ToleranceCoefficients& coefficients) {
  return [&coefficients](const Json& value) {
    read_object(value, {{"storage", make_reader(coefficients.storage)},
                        {"per_depth", make_reader(coefficients.per_depth)},
                        {"accumulation", make_reader(coefficients.accumulation)}});
  };
}

auto make_reader(RoundOff& destination) {
  return [&destination](const Json& value) {
    read_object(value, {{"extremes", make_reader(destination.extremes)},
                        {"mean", make_reader(destination.mean)},
                        {"norm", make_reader(destination.norm)},
                        {"elementwise", make_reader(destination.elementwise)},
                        {"backward_factor", make_reader(destination.backward_factor)},
                        {"gradient_factor", make_reader(destination.gradient_factor)},
                        {"input_gain", make_reader(destination.input_gain)},
                        {"input_ceiling", make_reader(destination.input_ceiling)},
                        {"drift_per_step", make_reader(destination.drift_per_step)},
                        {"baseline_factor", make_reader(destination.baseline_factor)},
                        {"error_margin", make_reader(destination.error_margin)},
                        {"tf32_epsilon", make_reader(destination.tf32_epsilon)},
                        {"fp8_epsilon", make_reader(destination.fp8_epsilon)}});
    if (destination.error_margin < 1) fail("error_margin must be at least 1, found {}", destination.error_margin);
  };
}

auto make_reader(SlotRules& rules, bool with_tolerance) {
  return [&rules, with_tolerance](const Json& value) {
    for (const Json& item : to_json_array(value)) {
      SlotRule& rule = rules.list.emplace_back();
      KeyReaders readers = {{"module", make_reader(rule.module)},
                            {"call", make_reader(rule.call)},
                            {"slot", make_reader(rule.slot)},
                            {"why", to_json_string},
                            {"steps", [&](const Json& steps) {
                               rule.steps =
                                   Selection("steps", steps.is_number() ? steps.dump() : to_json_string(steps));
                             }}};
      rule.source_text = item.dump();
      if (with_tolerance) readers.emplace_back("relative", make_reader(rule.tolerance));
      read_object(item, readers);
      if (with_tolerance && rule.tolerance <= 0) fail("each rule needs a `relative` tolerance above 0");
      if (!with_tolerance && rule.module.patterns.empty() && rule.call.patterns.empty() && rule.slot.patterns.empty()) {
        fail("a rule has no `module`, `call` or `slot` pattern, and would ignore everything; add at least one");
      }
    }
  };
}

auto make_reader(LayerMapping& mapping) {
  return [&mapping](const Json& value) {
    if (!value.is_object()) fail("expected an object with module class names as keys, found {}", value.type_name());
    for (const auto& [class_name, children] : value.items()) {
      if (!children.is_object())
        fail("{}: expected an object that maps target names to golden names, found {}", class_name,
             children.type_name());
      for (const auto& [target, golden] : children.items()) mapping[class_name][target] = to_json_string(golden);
    }
  };
}

auto make_reader(RowLimits& destination) {
  return [&destination](const Json& value) {
    read_object(value, {{"rounding", make_reader(destination.rounding)},
                        {"accumulation", make_reader(destination.accumulation)},
                        {"linear_gain", make_reader(destination.linear_gain)},
                        {"forward_gain", make_reader(destination.forward_gain)},
                        {"backward_gain", make_reader(destination.backward_gain)},
                        {"peer_margin", make_reader(destination.peer_margin)},
                        {"peer_range", make_reader(destination.peer_range)},
                        {"max_drift", make_reader(destination.max_drift)},
                        {"row_factor", make_reader(destination.row_factor)},
                        {"slope_gain", make_reader(destination.slope_gain)},
                        {"slope_sigmas", make_reader(destination.slope_sigmas)},
                        {"slope_per_error", make_reader(destination.slope_per_error)},
                        {"slope_rounding", make_reader(destination.slope_rounding)},
                        {"flip_factor", make_reader(destination.flip_factor)},
                        {"tie_factor", make_reader(destination.tie_factor)},
                        {"state_error", make_reader(destination.state_error)},
                        {"contained_ratio", make_reader(destination.contained_ratio)},
                        {"unrelated_error", make_reader(destination.unrelated_error)},
                        {"max_limit", make_reader(destination.max_limit)}});
  };
}

auto make_reader(Thresholds& destination) {
  return [&destination](const Json& value) {
    read_object(value, {{"least_coverage", make_reader(destination.min_coverage)},
                        {"least_share_of_calls", make_reader(destination.min_call_fraction)},
                        {"least_share_of_one_code", make_reader(destination.min_same_code_fraction)},
                        {"small_elements", make_reader(destination.small_element_count)},
                        {"lasting_calls", make_reader(destination.persistent_call_count)},
                        {"usual_error", make_reader(destination.typical_error)},
                        {"jump_factor", make_reader(destination.jump_factor)},
                        {"most_share_in_reduction", make_reader(destination.max_in_reduction_fraction)},
                        {"drift_jump", make_reader(destination.drift_jump_factor)},
                        {"spike_window", make_reader(destination.spike_window)},
                        {"spike_min_steps", make_reader(destination.spike_min_steps)},
                        {"weight_spike", make_reader(destination.weight_spike_factor)},
                        {"loss_spike", make_reader(destination.loss_spike_factor)},
                        {"gradient_spike", make_reader(destination.gradient_spike_factor)},
                        {"first_products", make_reader(destination.first_matmul_count)}});
  };
}

template <class Enum>
Enum to_enum(const Json& value) {
  const auto names = get_names(Enum{});
  const auto found = std::ranges::find(names, normalize_key(to_json_string(value)));
  if (found == names.end()) fail("expected one of {}, found {}", fmt::join(names, ", "), value.dump());
  return static_cast<Enum>(found - names.begin());
}

auto make_reader(std::vector<Collective>& destination) {
  return [&destination](const Json& value) {
    for (const Json& item : to_json_array(value)) {
      Collective& collective = destination.emplace_back();
      read_object(item, {{"call", make_reader(collective.call)},
                         {"operation", [&](const Json& name) { collective.operation = to_enum<Operation>(name); }},
                         {"sent", make_reader(collective.sent_argument)},
                         {"coalescible", make_reader(collective.is_coalescible)}});
    }
  };
}

auto make_reader(std::vector<OptimizerOperation>& destination) {
  return [&destination](const Json& value) {
    for (const Json& item : to_json_array(value)) {
      OptimizerOperation& term = destination.emplace_back();
      read_object(item, {{"call", make_reader(term.call)},
                         {"frames", make_reader(term.frames)},
                         {"on_weight", make_reader(term.requires_weight_argument)},
                         {"means", [&](const Json& description) { term.description = to_json_string(description); }}});
    }
  };
}

KeyReaders make_pattern_readers(FrameworkPatterns& patterns) {
  return {{"wrappers", make_reader(patterns.wrappers)},
          {"experts", make_reader(patterns.experts)},
          {"offsets", make_reader(patterns.additive_parameters)},
          {"interleaved", make_reader(patterns.interleaved)},
          {"token_masks", make_reader(patterns.token_masks)},
          {"token_positions", make_reader(patterns.token_positions)},
          {"random", make_reader(patterns.random_operations)},
          {"kinked", make_reader(patterns.non_smooth_activations)},
          {"batch_statistics", make_reader(patterns.batch_statistics)},
          {"products", make_reader(patterns.matmuls)},
          {"convolutions", make_reader(patterns.convolutions)},
          {"accelerators", make_reader(patterns.accelerators)},
          {"library_frames", make_reader(patterns.library_frames)},
          {"backward_frames", make_reader(patterns.backward_frames)},
          {"deferred_sources", make_reader(patterns.deferred_sources)},
          {"communication", make_reader(patterns.communication)},
          {"batched_transfers", make_reader(patterns.batched_transfers)},
          {"collectives", make_reader(patterns.collectives)},
          {"update_terms", make_reader(patterns.optimizer_operations)},
          {"ignore", make_reader(patterns.ignore, false)}};
}

void read_dialects(const Json& dialects, Rules& rules) {
  for (const Json& item : to_json_array(dialects)) {
    if (rules.dialects.size() == max_dialects) fail("more than the limit of {} dialects", max_dialects);
    const size_t previous_rule_count = rules.ignore.list.size();
    Dialect& dialect = rules.dialects.emplace_back();
    const KeyReaders detection_readers = {{"frameworks", make_reader(dialect.frameworks)},
                                          {"calls", make_reader(dialect.calls)},
                                          {"frames", make_reader(dialect.frames)}};
    KeyReaders readers = make_pattern_readers(rules);
    readers.append_range(
        KeyReaders{{"name", [&](const Json& name) { dialect.name = to_json_string(name); }},
                   {"version", to_json_string},
                   {"signs", [&](const Json& value) { read_object(value, detection_readers); }},
                   {"matmul", [&](const Json& name) { dialect.matmul = to_enum<MatmulPrecision>(name); }},
                   {"records_own_gradients", make_reader(dialect.records_micro_batch_gradients)},
                   {"overlaps_reductions", make_reader(dialect.overlaps_reductions)}});
    read_object(item, readers);
    for (SlotRule& rule : std::span(rules.ignore.list).subspan(previous_rule_count)) rule.source_text.clear();
    if (dialect.name.empty()) fail("each dialect needs a `name`");
  }
}

KeyReaders make_rule_readers(Rules& rules) {
  KeyReaders readers = make_pattern_readers(rules);
  readers.append_range(KeyReaders{{"round_off", make_reader(rules.round_off)},
                                  {"row_limits", make_reader(rules.row_limits)},
                                  {"thresholds", make_reader(rules.thresholds)},
                                  {"tolerances", make_reader(rules.tolerances, true)},
                                  {"accept", make_reader(rules.accept, false)},
                                  {"mapping", make_reader(rules.mapping)},
                                  {"dialects", [&rules](const Json& value) { read_dialects(value, rules); }}});
  return readers;
}

void build_rule_indexes(Rules& rules) {
  for (SlotRules* slot_rules : {&rules.ignore, &rules.tolerances, &rules.accept}) build_rule_index(*slot_rules);
}

// Rejects duplicate keys, of which nlohmann::json would silently keep the last, and limits the nesting depth.
Json parse_strict_json(const std::string& text) {
  std::vector<std::set<std::string>> open_object_keys;
  const auto validate_event = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > max_config_depth) fail("nested deeper than the limit of {}", max_config_depth);
    if (event == Json::parse_event_t::object_start) open_object_keys.emplace_back();
    if (event == Json::parse_event_t::object_end) open_object_keys.pop_back();
    if (event == Json::parse_event_t::key && !open_object_keys.back().insert(parsed.get<std::string>()).second) {
      fail("duplicate key '{}'", parsed.get<std::string>());
    }
    return event != Json::parse_event_t::object_end;
  };
  // With a callback, the parser rescans an array after each object in it. To avoid quadratic time, the validation
  // pass discards every object, and a second pass builds the document.
  std::ignore = Json::parse(text, validate_event, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  return Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

}  // namespace

Rules get_default_rules() {
  Rules rules;
  read_object(Json::parse(default_config_json), make_rule_readers(rules));
  read_dialects(Json::parse(dialects_json), rules);
  build_rule_indexes(rules);
  return rules;
}

Rules restore_naming_rules(const std::string& config_text) {
  Rules rules = get_default_rules();
  if (config_text.empty()) return rules;
  try {
    for (const Json config = parse_strict_json(config_text); const auto& [key, value] : config.items()) {
      if (normalize_key(key) == "wrappers") make_reader(rules.wrappers)(value);
      if (normalize_key(key) == "dialects") read_dialects(value, rules);
    }
  } catch (const std::exception& error) {
    fail("the config stored in the result file is invalid: {}", error.what());
  }
  build_rule_indexes(rules);
  return rules;
}

std::map<std::string, std::vector<std::string>> read_config(const std::string& path,
                                                            const std::vector<std::string_view>& option_names,
                                                            Rules& rules) {
  std::map<std::string, std::vector<std::string>> options;
  KeyReaders readers = make_rule_readers(rules);
  for (const std::string_view name : option_names) {
    readers.emplace_back(name, [&options, name](const Json& value) {
      if (value.is_null() || value == false) return;
      std::vector<std::string>& arguments = options[std::string(name)];
      if (value == true) return;
      for (const Json& item : to_json_array(value)) {
        // Format numbers as doubles, so that 2.0 becomes "2" and is valid for an integer option.
        arguments.push_back(item.is_number() ? fmt::format("{}", item.get<double>()) : to_json_string(item));
      }
    });
  }
  const std::string text = read_file(path, max_config_bytes);
  try {
    read_object(parse_strict_json(text), readers);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail("{}: not valid UTF-8 JSON: {}", path, message.substr(message.find("] ") + 2));
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
  build_rule_indexes(rules);
  return options;
}

}  // namespace rankdiff
