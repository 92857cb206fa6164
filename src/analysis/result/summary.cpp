#include "rankdiff/analysis/result/summary.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {
using Json = nlohmann::ordered_json;

constexpr std::array<std::string_view, 4> verdict_names = {"same", "diverged", "incomplete", "inconclusive"};

constexpr std::array<std::pair<std::string_view, CoverageCount Coverage::*>, 6> coverage_members = {{
    {"outputs", &Coverage::outputs},
    {"weights", &Coverage::weights},
    {"gradients", &Coverage::gradients},
    {"optimizer_calls", &Coverage::optimizer_calls},
    {"calls", &Coverage::calls},
    {"updates", &Coverage::updates},
}};

std::span<const std::string_view> get_names(Verdict /*which*/) { return verdict_names; }

// The visit_ functions describe the JSON schema once. They serialize with JsonWriter and deserialize with JsonReader.
struct JsonWriter {
  Json& json;

  template <class T>
  void operator()(std::string_view key, const T& value) const {
    if constexpr (std::is_enum_v<T>) {
      json[std::string(key)] = get_name(value);
    } else {
      json[std::string(key)] = value;
    }
  }
  bool contains(std::string_view /*key*/) const { return true; }
  JsonWriter operator[](std::string_view key) const { return {json[std::string(key)]}; }
  template <class T, class Describe>
  void visit_list(std::string_view key, std::vector<T>& items, Describe&& visit_item) const {
    Json& array = json[std::string(key)] = Json::array();
    for (T& item : items) visit_item(JsonWriter{array.emplace_back()}, item);
  }
};

struct JsonReader {
  const Json& json;

  template <class T>
  void operator()(std::string_view key, T& value) const {
    if constexpr (std::is_enum_v<T>) {
      const auto names = get_names(value);
      const auto name = std::ranges::find(names, json.at(std::string(key)).get<std::string>());
      if (name == names.end()) fail("its summary has an unknown value for '{}'", key);
      value = static_cast<T>(name - names.begin());
    } else {
      json.at(std::string(key)).get_to(value);
    }
  }
  bool contains(std::string_view key) const { return json.contains(key); }
  JsonReader operator[](std::string_view key) const { return {json.at(std::string(key))}; }
  template <class T, class Describe>
  void visit_list(std::string_view key, std::vector<T>& items, Describe&& visit_item) const {
    for (const Json& item : json.at(std::string(key))) visit_item(JsonReader{item}, items.emplace_back());
  }
};

const auto visit_divergence = [](auto visitor, Divergence& origin) {
  visitor("step", origin.step);
  visitor("replica", origin.replica);
  visitor("micro_step", origin.micro_step);
  visitor("direction", origin.direction);
  visitor("module", origin.module);
  visitor("node", origin.node);
  visitor("slot", origin.slot);
  visitor("ranks", origin.ranks);
  visitor("kind", origin.kind);
  if (visitor.contains("diagnosis")) visitor("diagnosis", origin.diagnosis);
  visitor("source", origin.source);
  visitor("explanation", origin.explanation);
  visitor("side", origin.side);
  visitor("row", origin.row);
};

void visit_run_summary(auto visitor, RunSummary& run) {
  Layout& layout = run.layout.layout;
  for (const auto& [axis, size] : {std::pair("ranks", &layout.rank_count),
                                   {"tp", &layout.tp},
                                   {"pp", &layout.pp},
                                   {"vpp", &layout.vpp},
                                   {"dp", &layout.dp},
                                   {"cp", &layout.cp},
                                   {"ep", &layout.ep}}) {
    visitor["layout"](axis, *size);
  }
  visitor("etp", layout.etp);
  visitor("order", layout.order);
  visitor("inferred", run.layout.inferred_axes);
  visitor("assumption", run.layout.assumption);
  visitor("path", run.path);
  visitor("task", run.task);
  visitor("level", run.level);
  if (!visitor.contains("dialects")) return;
  visitor("dialects", run.dialects);
  visitor("matmul", run.matmul);
}

// Visits the nonzero `counts` by name. The keys that are already in `named_counts` are written even if they are 0.
void visit_counts(auto visitor, std::string_view key, std::span<int64_t> counts, auto get_count_name,
                  std::map<std::string, int64_t> named_counts = {}) {
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] != 0) named_counts[std::string(get_count_name(i))] = counts[i];
  }
  visitor(key, named_counts);
  for (size_t i = 0; i < counts.size(); ++i) counts[i] = named_counts[std::string(get_count_name(i))];
}

// The evidence for the verdict. Results of rankdiff 1.0 have none of these keys.
void visit_verdict_evidence(auto visitor, Summary& summary) {
  Counters& counters = summary.counters;
  visitor("headline", summary.headline);
  visitor.visit_list("doubts", summary.inconclusive_reasons, [](auto item_visitor, InconclusiveReason& reason) {
    if (item_visitor.contains("code")) item_visitor("code", reason.code);
    item_visitor("why", reason.description);
    item_visitor("remedy", reason.suggested_action);
  });
  visitor("left_out", summary.exclusions);
  visitor["log_probability_gaps"]("positions", counters.scored_positions);
  visitor["log_probability_gaps"]("sum", counters.log_probability_sum);
  visitor["log_probability_gaps"]("max", counters.log_probability_max);
  if (visitor.contains("rerouted_tokens")) {
    visitor.visit_list("rerouted_tokens", summary.reroutings, [](auto item_visitor, Rerouting& layer) {
      std::string module(get_text(layer.module));
      item_visitor("module", module);
      layer.module = intern(module);
      item_visitor("moved", layer.moved_count);
      item_visitor("routed", layer.routed_count);
      item_visitor("is_exact", layer.is_exact);
    });
  }
  visitor("first_inexact", summary.first_inexact);
  visitor("unused_rules", summary.unused_rules);
  visitor("selects_ranks", summary.selects_ranks);
  for (size_t side = 0; side < std::min(summary.runs.size(), counters.coverage.size()); ++side) {
    for (const auto& [name, coverage_member] : coverage_members) {
      if (!visitor[get_names(target_side)[side]]["coverage"].contains(name)) continue;
      const auto item_visitor = visitor[get_names(target_side)[side]]["coverage"][name];
      item_visitor("judged", (counters.coverage[side].*coverage_member).compared_count);
      item_visitor("recorded", (counters.coverage[side].*coverage_member).recorded_count);
    }
  }
  visit_counts(visitor, "excuses", counters.suppressed_slots, [](size_t i) { return get_names(Reason{})[i]; });
  visit_counts(visitor, "unmatched", counters.unmatched_nodes,
               [](size_t i) { return get_names(UnmatchedReason{})[i]; });
}

// Writes null where a size is unknown, and leaves the key out if all are.
template <class Visitor>
void visit_sensitivity(Visitor visitor, SensitivitySummary& sensitivity) {
  constexpr bool is_reading = std::is_same_v<Visitor, JsonReader>;
  if (is_reading ? !visitor.contains("sensitivity") : std::isnan(sensitivity.scale[0])) return;
  for (const auto& [name, sizes] : {std::pair("scale", &sensitivity.scale), {"token", &sensitivity.token}}) {
    for (size_t direction = 0; direction < sizes->size(); ++direction) {
      const auto item_visitor = visitor["sensitivity"][name];
      const std::string key(get_names(Direction{})[direction]);
      if (!is_reading || !item_visitor.json.at(key).is_null()) item_visitor(key, (*sizes)[direction]);
    }
  }
}

void visit_summary(auto visitor, Summary& summary) {
  Counters& counters = summary.counters;
  visitor("verdict", summary.verdict);
  for (size_t side = 0; side < summary.runs.size(); ++side)
    visit_run_summary(visitor[get_names(target_side)[side]], summary.runs[side]);
  for (int status = 0; status < status_count; ++status)
    visitor["nodes"](get_names(Status{})[status], counters.nodes[status]);
  if (summary.has_golden()) {
    visitor["coverage"]("golden_modules_matched", counters.golden_modules_matched);
    visitor["coverage"]("module_slots_paired", counters.module_slots_paired);
    visitor["coverage"]("module_slots_judged", counters.module_slots_judged);
    visitor["tensors"]("compared", counters.tensors_compared);
    visitor["tensors"]("fell_back_to_statistics", counters.tensors_unreadable);
    if (visitor["tensors"].contains("by_sketches")) visitor["tensors"]("by_sketches", counters.tensors_estimated);
    visitor("gradient_scale", summary.gradient_scale);
  }
  visitor("slots_judged", counters.slots_judged);
  // The keys of rankdiff 1.0 are always written; newer ones only if their count is nonzero.
  std::map<std::string, int64_t> unjudged;
  for (const char* name :
       {"no_data", "no_statistics", "ignored", "contained", "unconfirmed", "sizes_differ", "ranks_missing"})
    unjudged[name] = 0;
  visit_counts(visitor, "unjudged", counters.unjudged_nodes, [](size_t i) { return get_names(Reason{})[i]; }, unjudged);
  if (visitor.contains("headline")) visit_verdict_evidence(visitor, summary);
  visit_sensitivity(visitor, summary.sensitivity);
  if (visitor.contains("differing_settings")) visitor("differing_settings", summary.differing_settings);
  visitor("steps", summary.steps);
  visitor("not_compared", summary.not_compared);
  visitor.visit_list("stopped_early", summary.stopped_ranks, [](auto item_visitor, StoppedRank& stopped) {
    item_visitor("side", stopped.side);
    item_visitor("step", stopped.step);
    item_visitor("rank", stopped.rank);
    item_visitor("last_call", stopped.last_call);
  });
  visitor("origin_count", summary.origin_count);
  visitor.visit_list("origins", summary.origins, visit_divergence);
  visitor("options", summary.options);
  visitor("config", summary.config);
}

}  // namespace

Coverage& Coverage::operator+=(const Coverage& other) {
  for (const auto& [name, coverage_member] : coverage_members) {
    (this->*coverage_member).compared_count += (other.*coverage_member).compared_count;
    (this->*coverage_member).recorded_count += (other.*coverage_member).recorded_count;
  }
  return *this;
}

Counters& Counters::operator+=(const Counters& other) {
  const auto add_counts = [&]<class Counts>(Counts Counters::* counts) {
    for (size_t i = 0; i < (this->*counts).size(); ++i) (this->*counts)[i] += (other.*counts)[i];
  };
  add_counts(&Counters::nodes);
  add_counts(&Counters::unjudged_nodes);
  add_counts(&Counters::suppressed_slots);
  add_counts(&Counters::unmatched_nodes);
  add_counts(&Counters::coverage);
  sensitivity += other.sensitivity;
  std::ranges::transform(run_epsilons, other.run_epsilons, run_epsilons.begin(), std::ranges::max);
  log_probability_sum += other.log_probability_sum;
  log_probability_max = std::max(log_probability_max, other.log_probability_max);
  for (const auto count :
       {&Counters::golden_modules_matched, &Counters::module_slots_paired, &Counters::module_slots_judged,
        &Counters::unmatched_end_tokens, &Counters::unmatched_tokens, &Counters::nodes_paired, &Counters::slots_judged,
        &Counters::unmeasured_slots, &Counters::noisy_values, &Counters::tensors_compared, &Counters::tensors_estimated,
        &Counters::tensors_unreadable, &Counters::scored_positions, &Counters::one_sided_calls,
        &Counters::hidden_gradients, &Counters::unexplained_slots, &Counters::ignored_module_slots}) {
    this->*count += other.*count;
  }
  return *this;
}

std::string_view get_name(Verdict verdict) { return verdict_names[static_cast<int>(verdict)]; }

std::string to_json(const Summary& summary) {
  Summary copy = summary;
  Json json = {{"verdict", nullptr}, {"headline", nullptr}, {"first_divergence", nullptr}};
  visit_summary(JsonWriter{json}, copy);
  if (!copy.origins.empty()) visit_divergence(JsonWriter{json["first_divergence"]}, copy.origins[0]);
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

Summary parse_summary_json(std::string_view text) {
  try {
    const Json json = Json::parse(text);
    Summary summary;
    summary.runs.resize(json.contains("baseline") ? 3 : json.contains("golden") ? 2 : 1);
    visit_summary(JsonReader{json}, summary);
    for (RunSummary& run : summary.runs) {
      Layout& layout = run.layout.layout;
      if (std::min({layout.tp, layout.cp, layout.pp, layout.ep, layout.etp}) < 1 || layout.rank_count > max_ranks)
        fail("its summary has an invalid parallel layout");
      layout.finalize();
    }
    return summary;
  } catch (const Json::exception& error) {
    fail("its summary is corrupt: {}", error.what());
  }
}

}  // namespace rankdiff
