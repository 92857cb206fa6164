#include "rankdiff/report/explanation.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rankdiff/report/row_explanation.hpp"
#include "rankdiff/report/violation_text.hpp"
#include "report/weights_text.hpp"

namespace rankdiff {
namespace {

std::string_view get_run_label(Side side) { return side == golden_side ? "golden run" : "target"; }

std::string format_in_both_runs(std::string_view target, std::string_view golden) {
  return fmt::format("{} in the target and {} in the golden run", target, golden);
}

std::string format_argument_value(const Value& value) {
  return value.is_tensor() ? "a tensor of shape " + format_list(value.get_shape()) : format_scalar(value);
}

std::string format_error_percentage(double relative_error) {
  const double percentage = 100 * relative_error;
  return percentage >= 10 ? fmt::format("{:.0f}%", percentage) : fmt::format("{:.2g}%", percentage);
}

std::string format_norm_or_bounds(const MergedStatistics& statistics, double scale) {
  if (!statistics.is_sum) return fmt::format("{:.4g}", statistics.stats.norm / scale);
  return fmt::format("between {:.4g} and {:.4g} (bounds from its partial sums)", statistics.min_norm / scale,
                     statistics.max_norm / scale);
}

std::string describe_error_start(const ErrorStart& start) {
  switch (start.boundary) {
    case ErrorStart::Boundary::packed_document:
      return " The first document of each packed sequence agrees, and the error starts at its boundary.";
    case ErrorStart::Boundary::decoded_tokens:
      return fmt::format(" The prompt agrees: the error starts at position {}, with the decoded tokens.",
                         start.position);
    case ErrorStart::Boundary::second_call:
      return fmt::format(" Earlier tokens agree: the error starts at position {}, where the second call begins.",
                         start.position);
    case ErrorStart::Boundary::none:
      break;
  }
  return fmt::format(" Earlier tokens agree: the error starts at position {}.", start.position);
}

// A method named `describe_*` returns a clause that starts with a slot name. One named `explain_*` returns sentences.
class Explainer {
 public:
  Explainer(const Match& match, const Measurements& measurements, const RootCause& root_cause)
      : match_(match), measurements_(measurements), root_cause_(root_cause), details_(root_cause.details) {}

  std::string explain_root_cause() const {
    if (details_.is_unmatched_module) return explain_unmatched_module();
    const bool is_in_golden_run = root_cause_.side == golden_side && root_cause_.kind != Reason::update;
    return (is_in_golden_run ? "In the golden run: " : "") + explain_kind() +
           details_.error_start.transform(describe_error_start).value_or("");
  }

 private:
  const Link& get_link(uint32_t link_index) const { return match_.links[link_index]; }
  std::string_view get_slot_name(uint32_t link_index) const { return get_text(get_link(link_index).name); }
  std::string format_call_name(uint32_t link_index) const {
    return format_name(match_.get_node(get_link(link_index).row)->name);
  }

  // The value on the first rank of the root cause, or else the operand's first value.
  const Value& get_faulty_value(uint32_t link_index, Side side) const {
    const Operand& operand = get_link(link_index).operands[side];
    for (const Member& member : operand.get_members()) {
      if (member.value != nullptr && side == root_cause_.side &&
          std::ranges::binary_search(root_cause_.ranks, member.rank))
        return *member.value;
    }
    return operand.get_value();
  }

  std::string describe_argument(uint32_t link_index) const {
    const Value &target = get_faulty_value(link_index, target_side),
                &golden = get_faulty_value(link_index, golden_side);
    if (target.is_tensor() && golden.is_tensor()) {
      return fmt::format(
          "{} has requires_grad {}", get_slot_name(link_index),
          format_in_both_runs(target.requires_grad ? "True" : "False", golden.requires_grad ? "True" : "False"));
    }
    return fmt::format("{} is {}", get_slot_name(link_index),
                       format_in_both_runs(format_argument_value(target), format_argument_value(golden)));
  }

  std::string describe_elementwise_error(uint32_t link_index, const TensorOutcome& tensor) const {
    const Measurement& measurement = measurements_[link_index];
    const std::string position =
        fmt::format("{}{}", get_text(tensor.row.worst_position), tensor.is_by_token ? " (sample and token first)" : "");
    if (tensor.is_estimate()) {
      return fmt::format(
          "{} has a relative error of about {:.2g} (tolerance {:.2g}); its worst row, {}, has a relative error of {}",
          get_slot_name(link_index), measurement.error, measurement.tolerance, position,
          format_error_percentage(tensor.row.worst_row_error));
    }
    return fmt::format("{} has a relative error of {:.2g} (tolerance {:.2g}); its worst element, {}, is {}",
                       get_slot_name(link_index), measurement.error, measurement.tolerance, position,
                       format_in_both_runs(fmt::format("{:.7g}", tensor.row.worst_target),
                                           fmt::format("{:.7g}", tensor.row.worst_golden)));
  }

  std::string describe_numeric_error(uint32_t link_index) const {
    const Measurement& measurement = measurements_[link_index];
    if (const TensorOutcome* tensor = measurements_.elements.find(link_index);
        tensor != nullptr && measurement.worst_measure == elementwise_measure)
      return describe_elementwise_error(link_index, *tensor);
    const auto& [target, golden] = measurement.statistics;
    const double scale = measurement.scale;
    if (measurement.worst_measure == norm_measure && (target.is_sum || golden.is_sum)) {
      return fmt::format("{} has Norm {}", get_slot_name(link_index),
                         format_in_both_runs(format_norm_or_bounds(target, scale), format_norm_or_bounds(golden, 1)));
    }
    const bool is_max_worse = !(std::abs(target.stats.max / scale - golden.stats.max) <
                                std::abs(target.stats.min / scale - golden.stats.min));
    const auto& [statistic, member] = measurement.worst_measure == mean_measure   ? std::pair("Mean", &Statistics::mean)
                                      : measurement.worst_measure == norm_measure ? std::pair("Norm", &Statistics::norm)
                                      : is_max_worse                              ? std::pair("Max", &Statistics::max)
                                                                                  : std::pair("Min", &Statistics::min);
    std::string target_text = fmt::format("{:.7g}", target.stats.*member / scale);
    if (scale != 1) target_text += fmt::format(" (after dividing by the gradient scale {:g})", scale);
    std::string text = fmt::format("{} has {} {}", get_slot_name(link_index), statistic,
                                   format_in_both_runs(target_text, fmt::format("{:.7g}", golden.stats.*member)));
    if (measurement.tolerance > 0)
      text += fmt::format(" (relative error {:.2g}, tolerance {:.2g})", measurement.error, measurement.tolerance);
    return text;
  }

  // What differs at `link_index`, whatever the kind of the root cause.
  std::string describe_mismatch(uint32_t link_index) const {
    const std::string_view slot = get_slot_name(link_index);
    if (!get_link(link_index).is_paired()) return fmt::format("{} is wrong", slot);
    const Measurement& measurement = measurements_[link_index];
    const Value &target = get_faulty_value(link_index, target_side),
                &golden = get_faulty_value(link_index, golden_side);
    if (!target.is_tensor() || !golden.is_tensor()) return describe_argument(link_index);
    if (measurement.reason == Reason::structure) {
      return fmt::format("{} has the per-rank shape {}", slot,
                         format_in_both_runs(format_list(target.get_shape()), format_list(golden.get_shape())));
    }
    if (measurement.is_wrongly_interleaved) {
      const int32_t group_count = measurements_.elements.find(link_index)->group_count;
      return fmt::format("{} has the right elements, but its QKV layout ({}) is not the one that attention reads", slot,
                         group_count > 0 ? fmt::format("interleaved in {} groups", group_count)
                                         : "all queries, then all keys, then all values");
    }
    if (measurement.is_reordered) {
      return fmt::format(
          "{} has the right statistics, but its shards are in an order that the parallel layouts do not explain", slot);
    }
    if (measurement.has_misplaced_experts) {
      return fmt::format("{} holds the right experts in the wrong order on {}", slot, format_ranks(root_cause_.ranks));
    }
    if (measurement.agrees_as_partial_sums)
      return fmt::format("{} looks like an unreduced partial sum on each rank", slot);
    if (measurement.error > measurement.tolerance || measurement.agrees()) return describe_numeric_error(link_index);
    if (target.dtype != golden.dtype) {
      return fmt::format("{} has dtype {} (to compare runs of different precision, pass --baseline)", slot,
                         format_in_both_runs(get_name(target.dtype), get_name(golden.dtype)));
    }
    if (target.requires_grad != golden.requires_grad) return describe_argument(link_index);
    return fmt::format("{} has a different checksum on {}{}", slot, format_ranks(root_cause_.ranks),
                       target.has_field(known_extremes) ? ", although its statistics agree" : "");
  }

  std::string describe_first_mismatch() const { return describe_mismatch(root_cause_.first_mismatch); }

  // Says how the first mismatch relates to the root cause. Empty if it is simply a slot of that call.
  std::string format_introduction() const {
    const uint32_t first_mismatch = root_cause_.first_mismatch;
    const Link& link = get_link(root_cause_.link);
    if (link.is_ignored) {
      return fmt::format("A rule ignores its {}, but a later value shows that it is wrong: in {}, ",
                         get_slot_name(root_cause_.link), format_call_name(first_mismatch));
    }
    if (root_cause_.link != first_mismatch) {
      return fmt::format("Its {} {}, but a later value shows that it is wrong: in {}, ",
                         get_slot_name(root_cause_.link),
                         link.is_paired() ? "could not be verified directly" : "has no counterpart in the other run",
                         format_call_name(first_mismatch));
    }
    // The HTML report finds this call by its name followed by a space.
    if (link.row != root_cause_.row) {
      return fmt::format("The input of {} differs. An unrecorded operation in this module produced it: ",
                         format_call_name(root_cause_.link));
    }
    return "";
  }

  std::string explain_unmatched_module() const {
    const Side side = match_.rows[root_cause_.row].target == no_node ? golden_side : target_side;
    return fmt::format(
        "Only the {0} has this module: no module of the {1} matches it. If the {1} has it under another name, pair the "
        "two with --layer-mapping.",
        get_run_label(side), get_run_label(get_other_side(side)));
  }

  std::string explain_non_finite() const {
    const uint32_t link_index = root_cause_.first_mismatch;
    const Statistics& stats = get_faulty_value(link_index, root_cause_.side).stats;
    return fmt::format("{}{} is not finite on {} (Max {}, Min {}){}.", format_introduction(), get_slot_name(link_index),
                       format_ranks(root_cause_.ranks), stats.max, stats.min,
                       is_result(get_link(link_index).section) ? ", although the inputs of this call are finite" : "");
  }

  std::string explain_missing_reduction() const {
    const uint32_t link_index = measurements_[root_cause_.first_mismatch].agrees_as_partial_sums
                                    ? root_cause_.first_mismatch
                                    : root_cause_.confirming_mismatch;
    const auto& statistics = measurements_[link_index].statistics;
    const Side side = root_cause_.side;
    return fmt::format(
        "A reduction is missing: {} differs between {}, and the sum of their Means ({:.6g}) matches the Mean in the {} "
        "({:.6g}).",
        get_slot_name(link_index), format_ranks(root_cause_.ranks), statistics[side].stats.mean,
        get_run_label(get_other_side(side)), statistics[get_other_side(side)].stats.mean);
  }

  std::string explain_update() const {
    const Link& link = get_link(root_cause_.first_mismatch);
    // Starts in lower case, because the step's classification prepends a clause that names the weight.
    return fmt::format(
        "only the {}'s optimizer makes this call, which changes the weight's Norm from {:.8g} to {:.8g}.",
        get_run_label(link.get_side()), match_.get_links(root_cause_.row)[0].get_value().stats.norm,
        link.get_value().stats.norm);
  }

  std::string explain_scale() const {
    std::string text = fmt::format("{}{} is {:.6g} times its expected value.", format_introduction(),
                                   get_slot_name(root_cause_.scaled_link), root_cause_.factor);
    if (root_cause_.argument_link != no_link)
      text += fmt::format(" An argument differs too: {}.", describe_argument(root_cause_.argument_link));
    if (root_cause_.diagnosis == Diagnosis::parallel_size_factor) {
      const ParallelSizeFactor& factor = details_.parallel_size;
      text += fmt::format(
          " The factor is {}the {}'s {} size ({}): check for a sum in place of a mean, or for a "
          "missing or extra division by that size.",
          factor.is_reciprocal ? "1 over " : "", get_run_label(factor.side), factor.axis, factor.size);
    }
    return text;
  }

  std::string explain_argument() const {
    const Measurement& measurement = measurements_[root_cause_.first_mismatch];
    std::string text = fmt::format("An argument differs: {}.", describe_argument(root_cause_.argument_link != no_link
                                                                                     ? root_cause_.argument_link
                                                                                     : root_cause_.first_mismatch));
    if (measurement.error > measurement.tolerance) text += fmt::format(" In addition, {}.", describe_first_mismatch());
    return text;
  }

  std::string explain_diagnosis() const {
    const std::string mismatch = describe_first_mismatch();
    switch (root_cause_.diagnosis) {
      case Diagnosis::dropout:
        return fmt::format(
            "The random masks differ between the runs, so nothing after this call can be compared: {}. Record both "
            "runs with dropout disabled.",
            mismatch);
      case Diagnosis::batch_statistics:
        return fmt::format(
            "This call normalizes with the statistics of each rank's micro-batch, and the runs split the batch "
            "differently: {}. Use SyncBatchNorm, or the same micro-batch size in both runs.",
            mismatch);
      case Diagnosis::matmul_tf32:
      case Diagnosis::matmul_fp8:
        return fmt::format(
            "The error starts in the first matmuls and has the size of {0} round-off: {1}. If either run computes its "
            "matmuls in {0}, which the dumps do not show, pass --matmul {0}.",
            get_name(root_cause_.diagnosis == Diagnosis::matmul_tf32 ? MatmulPrecision::tf32 : MatmulPrecision::fp8),
            mismatch);
      case Diagnosis::flat_gradient_buffer:
        return fmt::format(
            "One run keeps its gradients in a flat buffer, so the fault may be in any of the {} gradients that are "
            "compared together here: {}.",
            details_.pooled_gradient_count, mismatch);
      default:
        break;
    }
    const std::string introduction = format_introduction();
    const bool is_result_of_call = introduction.empty() && is_result(get_link(root_cause_.first_mismatch).section) &&
                                   measurements_[root_cause_.first_mismatch].reason == Reason::value;
    return fmt::format("{}{}.", is_result_of_call ? "The inputs agree, but " : introduction, mismatch);
  }

  std::string explain_kind() const {
    if (details_.violation.exists()) return format_violation(details_.violation);
    if (root_cause_.is_onset) {
      return fmt::format("The error jumps at this call and stays high: {}. The mismatch is confirmed in {}, where {}.",
                         describe_first_mismatch(), format_call_name(root_cause_.confirming_mismatch),
                         describe_mismatch(root_cause_.confirming_mismatch));
    }
    switch (root_cause_.kind) {
      case Reason::non_finite:
        return explain_non_finite();
      case Reason::missing_reduction:
        return explain_missing_reduction();
      case Reason::replica_mismatch:
        return fmt::format("{}{}. The replicas of this tensor disagree: check {}.", format_introduction(),
                           describe_first_mismatch(), format_ranks(root_cause_.ranks));
      case Reason::parameter:
        return fmt::format("The weights differ: {}. {}", describe_first_mismatch(),
                           describe_weights(match_, root_cause_));
      case Reason::update:
        return explain_update();
      case Reason::input:
        return fmt::format("The input data differ: {}. Check that both runs read the same samples in the same order.",
                           describe_first_mismatch());
      case Reason::scale:
        return explain_scale();
      case Reason::argument:
        return explain_argument();
      default:
        return explain_diagnosis();
    }
  }

  const Match& match_;
  const Measurements& measurements_;
  const RootCause& root_cause_;
  const DiagnosisDetails& details_;
};

}  // namespace

std::string format_explanation(const Match& match, const Measurements& measurements,
                               const Classification& /*classification*/, const RootCause& root_cause) {
  if (root_cause.details.rows) return format_row_explanation(match, measurements, root_cause);
  return Explainer(match, measurements, root_cause).explain_root_cause();
}

}  // namespace rankdiff
