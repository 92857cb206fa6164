#include "rankdiff/report/row_explanation.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "rankdiff/core/text.hpp"
#include "rankdiff/report/violation_text.hpp"

namespace rankdiff {
namespace {

std::string format_relative_error(double fraction) {
  if (fraction < 1e-4) return fmt::format("{:.2g}", fraction);
  return fraction >= 0.1 ? fmt::format("{:.0f}%", 100 * fraction) : fmt::format("{:.2g}%", 100 * fraction);
}

std::string_view get_run_noun(Side side) { return side == golden_side ? "golden run" : "target"; }

class RowExplainer {
 public:
  RowExplainer(const Match& match, const Measurements& measurements, const RootCause& cause)
      : match_(match),
        measurement_(measurements[cause.link]),
        cause_(cause),
        evidence_(*cause.details.rows),
        link_(match.links[cause.link]),
        node_(*match.get_node(link_.row)) {}

  std::string explain_fault() const {
    const bool is_in_golden_run = cause_.side == golden_side && evidence_.pattern != FaultPattern::one_run_only;
    return (is_in_golden_run ? "In the golden run: " : "") + explain_kind() + explain_settings() + explain_diagnosis();
  }

 private:
  std::string_view get_slot_suffix() const { return get_text(link_.name).substr(get_text(link_.name).find('.') + 1); }

  std::string format_parameter_name() const {
    return is_empty(node_.path) ? std::string(get_slot_suffix())
                                : fmt::format("{}.{}", get_text(node_.path), get_slot_suffix());
  }

  // Begins with a capital letter.
  std::string format_subject() const {
    const std::string_view module = is_empty(node_.path) ? "the model" : get_text(node_.path);
    switch (link_.section) {
      case Section::input:
        return node_.name.backward ? fmt::format("The gradient that reaches output {} of {}", get_slot_suffix(), module)
                                   : fmt::format("Input {} of {}", get_slot_suffix(), module);
      case Section::output:
        return node_.name.backward
                   ? fmt::format("The gradient that {} returns for its input {}", module, get_slot_suffix())
                   : fmt::format("Output {} of {}", get_slot_suffix(), module);
      case Section::parameter:
        return "The weight " + format_parameter_name();
      case Section::gradient:
        return "The gradient of " + format_parameter_name();
      case Section::reduced_gradient:
        return "The reduced gradient of " + format_parameter_name();
      case Section::final_gradient:
        return fmt::format("The gradient of {} that the optimizer receives", format_parameter_name());
      case Section::update:
        return "The update of " + format_parameter_name();
      case Section::optimizer_state:
        return "The optimizer state " + format_parameter_name();
      case Section::updated_buffer:
        return fmt::format("The buffer {}, at the end of the step,", format_parameter_name());
      default:
        return "The buffer " + format_parameter_name();
    }
  }

  std::string format_worst_row() const {
    if (evidence_.token >= 0) return fmt::format("sample {}, token {}", evidence_.sample, evidence_.token);
    return evidence_.sample >= 0 ? fmt::format("sample {}, row {}", evidence_.sample, evidence_.row)
                                 : fmt::format("row {}", evidence_.row);
  }

  std::string format_limit() const {
    return std::isfinite(evidence_.limit)
               ? fmt::format(" (round-off explains up to {})", format_relative_error(evidence_.limit))
               : "";
  }

  std::string format_value(const Link& link, Side side) const {
    const Operand& operand = link.operands[side];
    const Value& other = link.operands[get_other_side(side)].get_value();
    const auto members = operand.get_members();
    const auto differing = std::ranges::find_if(
        members, [&](const Member& member) { return member.value != nullptr && !are_identical(*member.value, other); });
    const Value& value = differing != members.end() ? *differing->value : operand.get_value();
    return value.is_tensor() ? "a tensor of shape " + format_list(value.get_shape()) : format_scalar(value);
  }

  // A predicate for the subject.
  std::string describe_mismatch() const {
    switch (evidence_.pattern) {
      case FaultPattern::factor:
        return evidence_.factor == 0 ? "is zero in the target, but not in the golden run"
                                     : fmt::format("is {:.5g} times the golden run's", evidence_.factor);
      case FaultPattern::bias:
        return fmt::format("is biased {} zero by {}{}: {:.3g} times the golden run's, under noise of {}",
                           evidence_.factor > 1 ? "away from" : "toward",
                           format_relative_error(std::abs(evidence_.factor - 1)), format_limit(), evidence_.factor,
                           format_relative_error(evidence_.relative_l2));
      case FaultPattern::few_rows:
        return fmt::format("differs in {} of {} {}: {} has a relative error of {}", evidence_.failed_row_count,
                           evidence_.row_count, evidence_.token >= 0 ? "tokens" : "rows", format_worst_row(),
                           format_relative_error(evidence_.row_error));
      case FaultPattern::from_position:
        return fmt::format("agrees up to token {}, and differs in all later tokens (relative error {})",
                           evidence_.token - 1, format_relative_error(evidence_.relative_l2));
      case FaultPattern::integers:
        if (!link_.get_value().is_tensor())
          return fmt::format("is {} against {}", format_value(link_, target_side), format_value(link_, golden_side));
        return fmt::format("has other integers in {} of {} {}, first in {}", evidence_.failed_row_count,
                           evidence_.row_count, evidence_.token >= 0 ? "tokens" : "rows", format_worst_row());
      case FaultPattern::shape:
        return fmt::format("is {} in the target and {} in the golden run", format_value(link_, target_side),
                           format_value(link_, golden_side));
      default:
        return fmt::format("has a relative error of {}{}{}", format_relative_error(evidence_.relative_l2),
                           format_limit(),
                           evidence_.row >= 0 && evidence_.row_count > 1
                               ? fmt::format("; the worst is {}, with {}", format_worst_row(),
                                             format_relative_error(evidence_.row_error))
                               : "");
    }
  }

  std::string explain_samples() const {
    std::string text = "The runs read different data: ";
    const auto& [target_duplicates, golden_duplicates] = evidence_.duplicate_counts;
    const auto& [target_count, golden_count] = evidence_.sample_counts;
    if (target_duplicates != golden_duplicates) {
      const Side side = target_duplicates > golden_duplicates ? target_side : golden_side;
      return text + fmt::format(
                        "{} of the {}'s {} samples are duplicates of others. Check that each rank reads its own shard.",
                        evidence_.duplicate_counts[side], get_run_noun(side), evidence_.sample_counts[side]);
    }
    if (target_count != golden_count && evidence_.unmatched_count > 0) {
      return text + fmt::format(
                        "the target has {} samples and the golden run {}, so {} are missing from the {}. Check the "
                        "batch size and the sampler.",
                        target_count, golden_count, std::abs(target_count - golden_count),
                        get_run_noun(target_count < golden_count ? target_side : golden_side));
    }
    return text + fmt::format(
                      "{} {} have no equal in the other run, in any order. Check the sampler's seed and position, and "
                      "the preprocessing.",
                      evidence_.different_count + evidence_.unmatched_count,
                      evidence_.counts_tokens ? "tokens" : "samples");
  }

  std::string explain_absence() const {
    const std::string_view holder = get_run_noun(link_.get_side()),
                           other = get_run_noun(get_other_side(link_.get_side()));
    if (link_.section == Section::parameter)
      return fmt::format(
          "{} exists only in the {}. If the {} has it under another name, pair the modules with --layer-mapping.",
          format_subject(), holder, other);
    return fmt::format(
        "{} exists only in the {}. Check that the {} trains this weight, and has given it to its optimizer.",
        format_subject(), holder, other);
  }

  std::string explain_pattern() const {
    switch (evidence_.pattern) {
      case FaultPattern::samples:
        return explain_samples();
      case FaultPattern::one_run_only:
        return explain_absence();
      case FaultPattern::recomputation:
        return fmt::format(
            "{} changed when activation checkpointing recomputed it: {} has a relative error of {}. Check that the "
            "random state is restored, and otherwise suspect the device.",
            format_subject(), format_worst_row(), format_relative_error(evidence_.row_error));
      case FaultPattern::replicas:
        return fmt::format("{} differs between data-parallel replicas, by {}: check {}.", format_subject(),
                           format_relative_error(evidence_.value), format_ranks(cause_.ranks));
      case FaultPattern::loss_factor:
        return fmt::format(
            "The reduced gradients are {:.5g} times the golden run's, and the backward pass already starts with a "
            "factor of {:.5g}. Check how the loss is normalized over micro-batches and ranks.",
            evidence_.factor, evidence_.max_factor);
      case FaultPattern::reduction_factor:
        return fmt::format(
            "The backward passes agree, but the {} are {:.5g} times the golden run's. Check the gradients' reduction, "
            "unscaling and clipping.",
            link_.section == Section::final_gradient ? "gradients that the optimizer receives" : "reduced gradients",
            evidence_.factor);
      case FaultPattern::uneven_factors:
        return fmt::format(
            "The micro-batches are weighted differently: their backward passes start with {:.5g} to {:.5g} times the "
            "golden run's gradient, so the reduced gradients differ by {}. Check whether the loss is averaged over "
            "each micro-batch's tokens, or over all.",
            evidence_.factor, evidence_.max_factor, format_relative_error(evidence_.relative_l2));
      default:
        return "";
    }
  }

  std::string explain_kind() const {
    if (cause_.details.violation.exists()) return format_violation(cause_.details.violation);
    const Statistics& stats = measurement_.statistics[cause_.side].stats;
    if (cause_.kind == Reason::non_finite)
      return fmt::format("{} is not finite (Max {}, Min {}){}.", format_subject(), stats.max, stats.min,
                         evidence_.sample >= 0 ? ", first in " + format_worst_row() : "");
    if (cause_.kind == Reason::missing_reduction)
      return fmt::format("A reduction is missing. {} differs between the ranks, and only their sum matches the {}'s.",
                         format_subject(), get_run_noun(get_other_side(cause_.side)));
    if (cause_.kind == Reason::dtype) {
      return fmt::format(
          "{} has dtype {} in the target and {} in the golden run, although other modules of its class have equal "
          "dtypes.",
          format_subject(), get_name(link_.operands[target_side].get_value().dtype),
          get_name(link_.operands[golden_side].get_value().dtype));
    }
    if (std::string text = explain_pattern(); !text.empty()) return text;
    std::string text = fmt::format("{} {}.", format_subject(), describe_mismatch());
    if (cause_.kind == Reason::replica_mismatch)
      return text + fmt::format(" Other replicas agree with the golden run: check {}.", format_ranks(cause_.ranks));
    if (link_.section == Section::update || link_.section == Section::optimizer_state)
      return "The gradients agree. " + text;
    if (link_.section == Section::input && cause_.row != link_.row)
      return text + " An unrecorded operation in this module produced it.";
    if (link_.section == Section::input && node_.name.backward)
      return text + " The forward pass agrees, so check the loss.";
    return link_.section == Section::output || link_.section == Section::gradient ? "Its inputs agree. " + text : text;
  }

  std::string explain_settings() const {
    constexpr size_t max_setting_count = 4;
    std::vector<std::string> texts;
    for (const uint32_t index : evidence_.setting_links | std::views::take(max_setting_count)) {
      const Link& link = match_.links[index];
      std::string_view name = get_text(link.name);
      name.remove_prefix(name.find('.') + 1);
      if (node_.get_kind() == NodeKind::update && link.row == link_.row) name.remove_prefix(name.find('.') + 1);
      texts.push_back(fmt::format("{}{} is {} against {}", link.section == Section::input ? "argument " : "", name,
                                  format_value(link, target_side), format_value(link, golden_side)));
    }
    return texts.empty() ? "" : fmt::format(" In the target, {}.", fmt::join(texts, ", and "));
  }

  std::string explain_diagnosis() const {
    const ParallelSizeFactor& size = cause_.details.parallel_size;
    switch (cause_.diagnosis) {
      case Diagnosis::dropout:
        return " The random masks differ: record both runs with equal random states, or with dropout disabled.";
      case Diagnosis::batch_statistics:
        return " This module normalizes over each micro-batch, and the runs split the batch differently: use "
               "SyncBatchNorm, or equal micro-batches.";
      case Diagnosis::parallel_size_factor:
        return fmt::format(" The factor is {}the {}'s {} size ({}).", size.is_reciprocal ? "1 over " : "",
                           get_run_noun(size.side), size.axis, size.size);
      case Diagnosis::weight_cast:
        return fmt::format(" The {}'s values were rounded to {}.", get_run_noun(cause_.details.weights.cast_side),
                           get_name(cause_.details.weights.cast_dtype));
      case Diagnosis::wrong_weight:
        return fmt::format(
            " It has the values of the golden run's {} in {}.",
            get_text(match_.links[cause_.details.weights.similar_link].name),
            get_text(match_.get_node(match_.links[cause_.details.weights.similar_link].row, golden_side)->path));
      default:
        return "";
    }
  }

  const Match& match_;
  const Measurement& measurement_;
  const RootCause& cause_;
  const RowEvidence& evidence_;
  const Link& link_;
  const MergedNode& node_;
};

}  // namespace

std::string format_row_explanation(const Match& match, const Measurements& measurements, const RootCause& root_cause) {
  return RowExplainer(match, measurements, root_cause).explain_fault();
}

}  // namespace rankdiff
