#include "rankdiff/report/summary_text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "rankdiff/core/text.hpp"
#include "rankdiff/report/descriptions.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {
namespace {

constexpr size_t line_width = 100, max_listed_items = 4;

// Wraps labelled lines. All text from a trace passes through add_line, which escapes control characters.
class SummaryPage {
 public:
  explicit SummaryPage(std::string initial_text = "") : text_(std::move(initial_text)) {}

  void add_heading(std::string_view text) { text_ += fmt::format("{}{}\n", text_.empty() ? "" : "\n", text); }

  void add_line(std::string_view label, std::string_view text) {
    std::string current_line = label.empty() ? "  -" : fmt::format("  {:<8}", label);
    const size_t indent = current_line.size();
    const std::string escaped_text = escape_control_characters(text);
    for (const std::string_view word : split(escaped_text, ' ')) {
      if (current_line.size() > indent && current_line.size() + word.size() >= line_width)
        text_ += std::exchange(current_line, std::string(indent, ' ')) + "\n";
      current_line.append(" ").append(word);
    }
    text_ += current_line + "\n";
  }

  void add_list(const std::vector<std::string>& items) {
    for (size_t i = 0; i < std::min(items.size(), max_listed_items); ++i) add_line("", items[i]);
    if (items.size() > max_listed_items)
      add_line("", fmt::format("and {} more; --summary writes the full list", items.size() - max_listed_items));
  }

  std::string release_text() { return std::move(text_); }

 private:
  std::string text_;
};

std::string format_ranks_suffix(const std::vector<int>& ranks) {
  return ranks.empty() ? "" : ", " + format_ranks(ranks);
}

std::string_view format_precision(double epsilon) {
  if (epsilon > get_epsilon(DType::bfloat16)) return "fp8";
  if (epsilon > get_epsilon(DType::float16)) return "bf16";
  if (epsilon > get_epsilon(DType::float32)) return "fp16 or TF32";
  return epsilon > get_epsilon(DType::float64) ? "fp32" : "fp64";
}

// Returns, for example, "2 of 2 model outputs, 104 of 104 weights, 98 of 104 gradients".
std::string format_coverage(const Summary& summary) {
  const bool uses_golden = summary.has_golden() && !summary.selects_ranks;
  const Coverage& coverage = summary.counters.coverage[uses_golden ? golden_side : target_side];
  std::vector<std::string> parts;
  for (const auto& [count, label] :
       {std::pair(coverage.outputs, "model outputs"),
        {coverage.weights, "weights"},
        {coverage.gradients, "gradients"},
        {coverage.updates, "updates"},
        {coverage.optimizer_calls, "optimizer calls"},
        {coverage.weights.recorded_count == 0 ? coverage.calls : CoverageCount{}, "calls"}}) {
    if (count.recorded_count > 0)
      parts.push_back(fmt::format("{} of {} {}", count.compared_count, count.recorded_count, label));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

void add_inconclusive_reasons(const Summary& summary, SummaryPage& page) {
  page.add_heading("Why");
  for (const InconclusiveReason& reason :
       std::span(summary.inconclusive_reasons).first(std::min(summary.inconclusive_reasons.size(), max_listed_items))) {
    page.add_line("reason", reason.description);
    page.add_line("action", reason.suggested_action);
  }
}

void add_origins(const Summary& summary, SummaryPage& page) {
  const bool has_replicas = summary.runs[target_side].layout.layout.dp > 1;
  const auto format_position = [&](const Divergence& origin) {
    return format_step_position(origin.step, origin.replica, origin.micro_step, origin.direction, has_replicas) +
           format_ranks_suffix(origin.ranks);
  };
  const auto format_module = [](const Divergence& origin) {
    return origin.module.empty() ? "(the top-level model, or code outside it)" : origin.module;
  };
  const Divergence& first = summary.origins[0];
  page.add_heading("First divergence");
  page.add_line("module", format_module(first));
  page.add_line("node", first.slot.empty() ? first.node : fmt::format("{}, {}", first.node, first.slot));
  page.add_line("where", format_position(first));
  if (!first.source.empty()) page.add_line("source", first.source);
  page.add_line("kind", get_name(first.kind));
  page.add_line("why", first.explanation);
  std::vector<std::string> further_origins;
  for (const Divergence& origin : std::span(summary.origins).subspan(1))
    further_origins.push_back(
        fmt::format("{}: {}; {}", format_module(origin), get_name(origin.kind), format_position(origin)));
  if (further_origins.empty()) return;
  page.add_heading("Further origins");
  page.add_list(further_origins);
}

void add_runs(const Summary& summary, SummaryPage& page) {
  page.add_heading("Runs");
  for (size_t side = 0; side < summary.runs.size(); ++side) {
    const RunSummary& run = summary.runs[side];
    std::string text = fmt::format("{} ({}", run.path, run.layout.layout.format_description());
    if (!run.layout.inferred_axes.empty())
      text += fmt::format("; inferred {}", fmt::join(run.layout.inferred_axes, ", "));
    if (!run.dialects.empty()) text += fmt::format("; {}", fmt::join(run.dialects, ", "));
    if (run.matmul != MatmulPrecision::fp32) text += fmt::format("; matmuls in {}", get_name(run.matmul));
    if (!run.layout.assumption.empty()) text += "; " + run.layout.assumption;
    page.add_line(summary.has_golden() ? get_name(static_cast<Side>(side)) : "run", text + ")");
  }
  if (!summary.differing_settings.empty())
    page.add_line("settings", fmt::format("{}", fmt::join(summary.differing_settings, "; ")));
  const Counters& counters = summary.counters;
  std::vector<std::string> counts;
  counts.reserve(status_count);
  for (int status = 0; status < status_count; ++status)
    counts.push_back(fmt::format("{} {}", counters.nodes[status], get_name(static_cast<Status>(status))));
  page.add_line("nodes", fmt::format("{}, in step(s) {}", fmt::join(counts, ", "), format_ranges(summary.steps)));
  if (const std::string coverage = format_coverage(summary); !coverage.empty()) page.add_line("judged", coverage);
  std::vector<std::string> suppressions;
  for (int reason = 0; reason < reason_count; ++reason) {
    if (counters.suppressed_slots[reason] > 0)
      suppressions.push_back(
          fmt::format("{} {}", counters.suppressed_slots[reason], get_name(static_cast<Reason>(reason))));
  }
  if (!suppressions.empty())
    page.add_line("excused",
                  fmt::format("slots whose difference is not counted as an error: {}", fmt::join(suppressions, ", ")));
  if (counters.module_slots_paired > 0)
    page.add_line(
        "modules",
        fmt::format("{} module calls of the golden run were matched, and {} of their {} tensors compared",
                    counters.golden_modules_matched, counters.module_slots_judged, counters.module_slots_paired));
  if (counters.tensors_compared > 0) {
    const std::string sketched =
        counters.tensors_estimated > 0 ? fmt::format(", and {} by their sketches", counters.tensors_estimated) : "";
    page.add_line("tensors", fmt::format("{} compared element by element{}",
                                         counters.tensors_compared - counters.tensors_estimated, sketched));
  }
  if (counters.scored_positions > 0) {
    page.add_line("logits",
                  fmt::format("the most likely token's log-probability differs by {:.2g} on average and {:.2g} "
                              "at most, over {} positions",
                              counters.log_probability_sum / static_cast<double>(counters.scored_positions),
                              counters.log_probability_max, counters.scored_positions));
  }
  std::vector<std::string> rerouted_layers;
  for (const Rerouting& layer : summary.reroutings) {
    if (layer.moved_count > 0)
      rerouted_layers.push_back(fmt::format("{}{} of {} in {}", layer.is_exact ? "" : "at least ", layer.moved_count,
                                            layer.routed_count, get_text(layer.module)));
  }
  if (!rerouted_layers.empty())
    page.add_line("rerouted", fmt::format("tokens routed to different experts: {}", fmt::join(rerouted_layers, ", ")));
  const auto format_layout = [&](Side side) { return summary.runs[side].layout.layout.format_description(); };
  if (!summary.first_inexact.empty() && format_layout(target_side) == format_layout(golden_side))
    page.add_line("exact", "the runs are bitwise equal before " + summary.first_inexact);
  if (summary.gradient_scale != 1)
    page.add_line("scale",
                  fmt::format("the target's gradients are {:g} times the golden run's, which the layouts explain",
                              summary.gradient_scale));
}

void add_gaps(const Summary& summary, SummaryPage& page) {
  std::map<std::tuple<int, Side, std::string>, std::vector<int>> by_last_call;
  for (const StoppedRank& stopped_rank : summary.stopped_ranks)
    by_last_call[{stopped_rank.step, stopped_rank.side, stopped_rank.last_call}].push_back(stopped_rank.rank);
  std::vector<std::string> stopped;
  for (const auto& [group_key, ranks] : by_last_call) {
    const auto& [step, side, call] = group_key;
    stopped.push_back(fmt::format("{}{}, in step {}: {}", get_name(side), format_ranks_suffix(ranks), step,
                                  call.empty() ? "recorded no calls" : "the last recorded call is " + call));
  }
  if (!stopped.empty()) page.add_heading("Stopped early");
  page.add_list(stopped);
  std::vector<std::string> unjudged;
  for (int reason = 0; reason < reason_count; ++reason) {
    // msprobe lists many calls, such as views, whose values it never records.
    if (summary.counters.unjudged_nodes[reason] > 0 && static_cast<Reason>(reason) != Reason::no_data)
      unjudged.push_back(fmt::format("{} node(s): {}", summary.counters.unjudged_nodes[reason],
                                     get_description(static_cast<Reason>(reason))));
  }
  for (int absence = 0; absence < unmatched_reason_count; ++absence) {
    if (summary.counters.unmatched_nodes[absence] > 0)
      unjudged.push_back(fmt::format("{} node(s): {}", summary.counters.unmatched_nodes[absence],
                                     get_description(static_cast<UnmatchedReason>(absence))));
  }
  if (!unjudged.empty() || !summary.not_compared.empty()) page.add_heading("Not compared");
  page.add_list(summary.not_compared);
  for (const std::string& line : unjudged) page.add_line("", line);
}

}  // namespace

std::string format_step_position(int step, int replica, int micro_step, Direction direction, bool has_replicas) {
  const std::string initial_text =
      has_replicas ? fmt::format("step {}, replica {}", step, replica) : fmt::format("step {}", step);
  return micro_step == after_micro_batches
             ? initial_text + ", after the last backward pass"
             : fmt::format("{}, micro-step {}, {} pass", initial_text, micro_step, get_name(direction));
}

std::string format_headline(const Summary& summary) {
  const std::string coverage = format_coverage(summary);
  switch (summary.verdict) {
    case Verdict::diverged:
      return summary.has_golden() ? "" : "the run fails a consistency check";
    case Verdict::incomplete:
      return "no error was found, but a rank stopped early";
    case Verdict::inconclusive:
      return fmt::format("{}{}{}",
                         summary.inconclusive_reasons.empty() ? "" : summary.inconclusive_reasons[0].description,
                         coverage.empty() ? "" : "; judged ", coverage);
    case Verdict::same:
      break;
  }
  if (summary.counters.slots_judged == 0) return "the call structure agrees; no values were compared";
  std::string text = summary.has_golden() ? "the runs agree within round-off" : "the run passes all consistency checks";
  if (const auto [fine, coarse] = std::ranges::minmax(summary.counters.run_epsilons);
      fine > 0 && format_precision(fine) != format_precision(coarse))
    text = fmt::format("the runs agree within the round-off of {}, the coarser of their precisions",
                       format_precision(coarse));
  if (!coverage.empty()) text += ", in " + coverage;
  if (const SensitivitySummary& sensitivity = summary.sensitivity; std::isfinite(sensitivity.scale[0])) {
    text += fmt::format("; in the forward pass, a wrong factor of {:.2g}%{} would have been found",
                        100 * sensitivity.scale[0],
                        std::isfinite(sensitivity.token[0])
                            ? fmt::format(", or an error of {:.2g}% in one token,", 100 * sensitivity.token[0])
                            : "");
  }
  if (!summary.exclusions.empty())
    text +=
        fmt::format("; not covered: {}{}", summary.exclusions[0],
                    summary.exclusions.size() > 1 ? fmt::format(", and {} more", summary.exclusions.size() - 1) : "");
  return text;
}

std::string format_brief_summary(const Summary& summary) {
  SummaryPage page;
  std::string title(get_name(summary.verdict));
  std::ranges::transform(title, title.begin(), [](unsigned char character) { return std::toupper(character); });
  const std::string headline = format_headline(summary);
  page.add_heading(headline.empty() ? title : title + ": " + escape_control_characters(headline));
  if (!summary.inconclusive_reasons.empty()) add_inconclusive_reasons(summary, page);
  if (!summary.origins.empty()) add_origins(summary, page);
  return page.release_text();
}

std::string format_summary(const Summary& summary) {
  SummaryPage page(format_brief_summary(summary));
  add_runs(summary, page);
  add_gaps(summary, page);
  if (!summary.unused_rules.empty()) page.add_heading("Rules that matched nothing");
  page.add_list(summary.unused_rules);
  return page.release_text();
}

}  // namespace rankdiff
