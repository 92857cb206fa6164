#include "support/synthetic_run.hpp"

#include <fmt/core.h>

#include <ranges>
#include <stdexcept>

#include "rankdiff/import/msprobe/rank_importer.hpp"
#include "rankdiff/report/explanation.hpp"

namespace rankdiff::test {
namespace {

constexpr uint8_t all_statistics = known_extremes | known_mean | known_norm;

Value make_number(double number, ValueKind kind, DType dtype) {
  return {.stats = {number, number, number, std::abs(number)},
          .kind = kind,
          .dtype = dtype,
          .known_fields = all_statistics};
}

}  // namespace

Value make_tensor(int id, DType dtype) {
  const double size = 1 + 0.37 * id;
  return reshape_value(
      {.stats = {3.1 * size, -2.9 * size - 0.1, 0.1 * size, 64 * size}, .dtype = dtype, .known_fields = all_statistics},
      {32, 128});
}

Value scale_value(Value value, double factor) {
  value.stats = {value.stats.max * factor, value.stats.min * factor, value.stats.mean * factor,
                 value.stats.norm * factor};
  return value;
}

Value reshape_value(Value value, const std::vector<int64_t>& shape) {
  value.list = intern_list(shape);
  return value;
}

Value make_scalar(double number, bool requires_grad) {
  Value value = make_number(number, ValueKind::tensor, DType::float32);
  value.requires_grad = requires_grad;
  return value;
}

Value make_real(double number) { return make_number(number, ValueKind::real, DType::float64); }
Value make_integer(int number) { return make_number(number, ValueKind::integer, DType::int64); }

RankBuilder& RankBuilder::begin_call(std::string_view name, const Values& inputs, const Values& weights) {
  construct_entries_.push_back({parse_call_name(name), open_calls_.empty() ? CallName{} : open_calls_.back().name});
  OpenCall& call = open_calls_.emplace_back(OpenCall{construct_entries_.back().name});
  stacks_.push_back({call.name, intern(source_line_.empty() ? get_text(call.name.stem) : source_line_)});
  for (const auto& [index, input] : std::views::enumerate(inputs))
    call.slots.push_back({{intern(fmt::format("input.{}", index)), Section::input}, input});
  for (const auto& [index, weight] : std::views::enumerate(weights))
    call.slots.push_back({{intern(index == 0 ? "parameters.weight" : "parameters.bias"), Section::parameter}, weight});
  return *this;
}

RankBuilder& RankBuilder::add_keyword_argument(std::string_view name, const Value& value) {
  open_calls_.back().slots.push_back({{intern(fmt::format("input.{}", name)), Section::input}, value});
  return *this;
}

RankBuilder& RankBuilder::end_call(const Values& outputs) {
  for (const auto& [index, output] : std::views::enumerate(outputs))
    open_calls_.back().slots.push_back({{intern(fmt::format("output.{}", index)), Section::output}, output});
  if (open_calls_.back().name.kind != NodeKind::scope) add_entry(open_calls_.back());
  open_calls_.pop_back();
  return *this;
}

RankBuilder& RankBuilder::add_gradient(std::string_view name, const Value& value) {
  add_entry({parse_call_name(fmt::format("{}.parameters_grad.0", name)),
             {{{intern("parameters_grad.weight"), Section::gradient}, value}}});
  return *this;
}

RankBuilder& RankBuilder::set_source_line(std::string_view line) {
  source_line_ = line;
  return *this;
}

void RankBuilder::add_entry(const OpenCall& call) {
  chunk_.entries.push_back(
      {call.name, static_cast<uint32_t>(chunk_.slots.size()), static_cast<uint32_t>(call.slots.size()), true});
  for (const auto& [slot, value] : call.slots) {
    chunk_.slots.push_back(slot);
    chunk_.values.push_back(value);
  }
}

RankDump RankBuilder::build_dump() const {
  return {"synthetic", chunk_.task, chunk_.level, {chunk_}, {construct_entries_}, {stacks_}};
}

SyntheticComparison::SyntheticComparison(const SyntheticRun& target, const SyntheticRun& golden, int micro_batch)
    : input{&rules} {
  for (const SyntheticRun* run : {&target, &golden}) {
    if (run->ranks.empty()) continue;
    Layout& layout = layouts_.emplace_back();
    layout.tp = layout.etp = run->tp;
    layout.pp = run->pp;
    layout.cp = run->cp;
    layout.rank_count = std::max(static_cast<int>(run->ranks.size()), run->tp * run->pp * run->cp);
    layout.finalize();
    std::vector<Slice>& slices = slices_.emplace_back();
    // Keep only the slices of dp replica 0.
    for (int rank = 0; rank < std::ssize(run->ranks); ++rank) {
      for (Slice& slice : build_rank_graph(run->ranks[rank].build_dump(), rank, rules).slices) {
        if (slice.pass.micro_batch == micro_batch && layout.get_coordinates(rank).dp == 0)
          slices.push_back(std::move(slice));
      }
    }
    deduplicate_slices(slices, layout);
    const std::vector<MicroBatchKey> micro_batch_keys = {{0, micro_batch}};
    input.runs.emplace_back(layout, micro_batch_keys, 1, merge_slices(slices, micro_batch_keys, layout, rules, {}));
  }
  match = match_runs(input);
  reclassify_with_elements({});
}

void SyntheticComparison::reclassify_with_elements(const std::vector<std::pair<uint32_t, TensorOutcome>>& outcomes) {
  measurements = measure_links(match, {{outcomes.begin(), outcomes.end()}});
  work_item = classify_work_item(match, measurements, format_explanation);
}

uint32_t SyntheticComparison::find_link(std::string_view node, std::string_view slot) const {
  for (const Link& link : match.links) {
    if (format_name(match.get_node(link.row)->name) == node && get_text(link.name) == slot)
      return match.get_index(link);
  }
  throw std::runtime_error(fmt::format("node '{}' has no slot '{}'", node, slot));
}

std::string SyntheticComparison::format_verdict(std::string_view node, std::string_view slot) const {
  const SlotVerdict& found = work_item.classification.slots[find_link(node, slot)];
  return fmt::format("{} {}", get_name(found.status), get_name(found.reason));
}

std::string SyntheticComparison::get_root_cause_name() const {
  return work_item.classification.root_causes.empty()
             ? ""
             : format_name(match.get_node(work_item.classification.root_causes[0].row)->name);
}

}  // namespace rankdiff::test
