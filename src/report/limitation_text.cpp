#include "rankdiff/report/limitation_text.hpp"

#include <fmt/format.h>

#include <stdexcept>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

struct LimitationText {
  std::string description;
  std::string suggested_action;  // empty for an exclusion
};

std::string_view format_run_name(const Summary& summary, Side side) {
  return !summary.has_golden() ? "run" : side == golden_side ? "golden run" : "target";
}

std::string format_coverage_action(CoverageCause cause) {
  switch (cause) {
    case CoverageCause::missing_ranks:
      return "provide all the ranks that hold shards of these tensors, or use a golden run with the same layout";
    case CoverageCause::different_levels:
      return "record both runs at the same level";
    case CoverageCause::unmatched_modules:
      return "pair the modules with --layer-mapping, or record both runs with the same filters";
    case CoverageCause::unrecorded_values:
      break;
  }
  return "record the values of both runs, with the same task and the same filters";
}

LimitationText format_limitation(const Summary& summary, const Limitation& limitation) {
  const std::string_view run_name = format_run_name(summary, limitation.side);
  const int64_t count = limitation.count;
  const auto format_coverage = [&](std::string_view items) -> LimitationText {
    return {fmt::format("only {} of the {}'s {} {} could be {}", count, run_name, limitation.total, items,
                        summary.has_golden() ? "compared" : "checked"),
            format_coverage_action(limitation.coverage_cause)};
  };
  using enum LimitationCode;
  switch (limitation.code) {
    case unexplained_differences:
      return {
          fmt::format("{} value(s) differ, but not enough is known to call them errors or harmless; the first is {}",
                      count, limitation.detail),
          "inspect the first with `rankdiff show`; if a run uses TF32 or FP8 matmuls, give --matmul; for more "
          "evidence, record full tensors or give --baseline; to accept the difference, add a rule to --config"};
    case values_in_one_run:
      return {fmt::format("{} module call(s) have recorded values in only one run", count),
              "record both runs with the same task and filters, and do not edit the recorded files"};
    case output_coverage:
      return format_coverage("model outputs");
    case weight_coverage:
      return format_coverage("weights");
    case gradient_coverage:
      return format_coverage("weight gradients");
    case update_coverage:
      return {format_coverage("weight updates").description,
              "make both runs call their optimizer inside the recorded step"};
    case call_coverage:
      return format_coverage("calls");
    case optimizer_in_one_run:
      return {fmt::format("only the {} recorded its optimizer", run_name),
              summary.runs[get_other_side(limitation.side)].task == "sketch"
                  ? fmt::format("record both runs with rankdiff_record, or the {} at level L0", run_name)
                  : "record both runs at level mix, up to the end of the optimizer step"};
    case unknown_layer_numbers:
      return {fmt::format("in step {}, passes on {} of the {}, whose global layer numbers depend on missing pipeline "
                          "stages",
                          limitation.step, format_ranks(limitation.numbers), run_name),
              "add the ranks of the pipeline stages before or after them"};
    case truncated_dump:
      return {fmt::format("in step {}, the calls after {} on {} of the {}, whose dump.json ends before its "
                          "construct.json does",
                          limitation.step, limitation.detail, format_ranks(limitation.numbers), run_name),
              "copy the dump again after the job has finished writing it, or record it without `scope`"};
    case sliced_tensors:
      return {"tensors of which msprobe's `slice` option kept different parts in the two runs",
              "record both runs without `slice`, or in the same layout"};
    case tokens_in_one_run:
      return {fmt::format("{} token(s) that only one run processed", count), "run both jobs on the same sequences"};
    case padding_in_statistics:
      return {"the activations, whose statistics include padding tokens that the other run lacks",
              "record both runs with tensors, or with the same padding"};
    case unused_accept_rules:
      return {fmt::format("{} slots that differ, although no `accept` rule matched a difference", count),
              "remove the rules under `accept` from the config"};
    case unreadable_tensors:
      return {
          fmt::format("the elements of {} slot(s), which were compared by their statistics only; the first cause: {}",
                      count, limitation.detail)};
    case overflow_steps:
      return {fmt::format("the gradients of step(s) {}, which both runs skipped after the same fp16 overflow",
                          format_ranges(limitation.numbers))};
    case end_tokens_in_one_run:
      return {fmt::format("{} token(s) at the ends of sequences, which only one run processed", count)};
    case last_token_logits:
      return {"the logits, because one run keeps only the last token's: only their range was checked"};
    case accepted_differences:
      return {fmt::format("{} slots that differ at or after an accepted difference", count)};
    case hidden_gradients:
      return {
          fmt::format("{} weight gradients that one run could not record, because they are in a flat buffer", count)};
    case ignored_tensors:
      return {fmt::format("{} module tensors that a rule ignores", count)};
    case structure_only:
      return {"all values, because a dump of task `structure` records only the calls"};
    case unmeasured_values:
      return {fmt::format("{} value(s) that the recorder could not measure", count)};
    case noisy_values:
      return {
          fmt::format("{} update(s) with equal hyperparameters, or gradient(s) of vectors, whose round-off hides even "
                      "a factor of 2",
                      count)};
    case updates_not_compared:
      return {fmt::format("the reduced gradients and updates, which only the {} recorded", run_name)};
    case unspecified:
    case selected_steps_missing:
    case steps_in_one_run:
    case selected_ranks_missing:
    case ranks_missing:
      break;
  }
  throw std::logic_error(fmt::format("limitation '{}' must be recorded with record_gap", get_name(limitation.code)));
}

}  // namespace

void record_limitation(Summary& summary, const Limitation& limitation) {
  auto [description, suggested_action] = format_limitation(summary, limitation);
  switch (get_effect(limitation.code)) {
    case LimitationEffect::insufficient_evidence:
      summary.inconclusive_reasons.push_back({limitation.code, std::move(description), std::move(suggested_action)});
      break;
    case LimitationEffect::gap:
      record_gap(summary, limitation.code, description, std::move(suggested_action));
      break;
    case LimitationEffect::exclusion:
      record_exclusion(summary, description);
      break;
  }
}

void record_gap(Summary& summary, LimitationCode code, const std::string& description, std::string suggested_action) {
  summary.not_compared.push_back(description);
  summary.inconclusive_reasons.push_back({code, "not compared: " + description, std::move(suggested_action)});
}

void record_exclusion(Summary& summary, const std::string& description) {
  summary.not_compared.push_back(description);
  summary.exclusions.push_back(description);
}

}  // namespace rankdiff
