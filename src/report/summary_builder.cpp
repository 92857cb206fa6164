#include "rankdiff/report/summary_builder.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/report/limitation_text.hpp"
#include "rankdiff/report/summary_text.hpp"
#include "rankdiff/report/violation_text.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_listed_origins = 20;

Divergence to_divergence(const StepOrigin& step_origin) {
  const Origin& origin = step_origin.origin;
  const NodeReference& node = origin.node;
  return {.row = node.row,
          .step = step_origin.step,
          .replica = node.replica,
          .micro_step = node.micro_step,
          .direction = node.direction,
          .kind = origin.kind,
          .side = origin.side,
          .module = std::string(get_text(node.module)),
          .node = fill_pattern(get_text(node.name), node.call),
          .slot = std::string(get_text(origin.slot)),
          .source = std::string(get_text(node.source)),
          .explanation = format_step_origin(step_origin),
          .ranks = origin.ranks,
          .diagnosis = origin.diagnosis};
}

// One fault recurs in each micro-batch, replica and step, and in each weight of a module. It is listed only once.
bool is_origin_listed(const Summary& summary, const Origin& origin) {
  return std::ranges::any_of(summary.origins, [&](const Divergence& listed) {
    return listed.module == get_text(origin.node.module) && listed.kind == origin.kind && listed.side == origin.side;
  });
}

}  // namespace

void record_step_result(Summary& summary, const StepResult& result) {
  for (const RowAmendment& amendment : result.amendments) count_amendment(amendment, summary.counters);
  for (const StepOrigin& step_origin : result.origins) {
    if (summary.origins.size() < max_listed_origins && !is_origin_listed(summary, step_origin.origin))
      summary.origins.push_back(to_divergence(step_origin));
  }
  const StepHistory& history = result.history;
  summary.origin_count = history.origin_count;
  if (!history.first_inexact_slot.empty())
    summary.first_inexact = fmt::format("step {}, {}", history.first_inexact_step, history.first_inexact_slot);
  summary.gradient_scale = result.gradient_scale.value_or(summary.gradient_scale);
  for (const Limitation& gap : result.gaps) record_limitation(summary, gap);
  summary.stopped_ranks.append_range(result.stopped_ranks);
}

void record_verdict(Summary& summary, const VerdictResult& result) {
  for (const Limitation& limitation : result.limitations) record_limitation(summary, limitation);
  if (result.empty_comparison != EmptyComparison::none) {
    std::string exclusions;
    for (const std::string& description : summary.not_compared) exclusions += "; not compared: " + description;
    fail("nothing could be {}: {}{}", summary.has_golden() ? "compared" : "checked",
         result.empty_comparison == EmptyComparison::no_common_calls ? "the runs have no call in common"
                                                                     : "no call has usable recorded values",
         exclusions);
  }
  summary.verdict = result.verdict;
  summary.sensitivity = summarize_sensitivity(summary.counters.sensitivity);
  if (summary.verdict != Verdict::inconclusive) summary.inconclusive_reasons.clear();
  summary.headline = format_headline(summary);
}

}  // namespace rankdiff
