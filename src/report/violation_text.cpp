#include "rankdiff/report/violation_text.hpp"

#include <fmt/format.h>

#include <ranges>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

std::string format_interned_ranks(Symbol ranks) {
  return format_ranks(std::ranges::to<std::vector<int>>(get_list(ranks)));
}

std::string format_snapshot_pair(const Violation& violation) {
  const auto& [first, second] = violation.tensors;
  return fmt::format("rank {} has Max {:.7g} and Norm {:.7g}, but rank {} has Max {:.7g} and Norm {:.7g}", first.rank,
                     first.max, first.norm, second.rank, second.max, second.norm);
}

std::string format_tp_mismatch(const Violation& violation, std::string_view justification) {
  return fmt::format("{} differs between the tp ranks: {}. It must be equal on all of them, {}.",
                     get_text(violation.slot), format_snapshot_pair(violation), justification);
}

std::string format_collective_name(const Violation& violation) {
  return fmt::format("{} over {}", get_name(violation.operation), format_interned_ranks(violation.group_ranks));
}

std::string format_spike(const Violation& violation, std::string_view subject) {
  const bool rises = violation.actual > violation.expected;
  std::string text =
      fmt::format("{} {} to {:.4g}, from at {} {:.4g} in the preceding steps.", subject, rises ? "jumps" : "drops",
                  violation.actual, rises ? "most" : "least", violation.expected);
  const auto& [current, earlier] = violation.tensors;
  if (violation.code == ViolationCode::weight_spike || std::isnan(earlier.norm)) return text;
  const std::string_view slot = get_text(violation.slot);
  return text + fmt::format(" The {} of this module's {} goes from at most {:.4g} to {:.4g}.",
                            slot.starts_with("output") ? "RMS" : "norm", slot, earlier.norm, current.norm);
}

}  // namespace

std::string format_violation(const Violation& violation) {
  const auto& [first, second] = violation.tensors;
  switch (violation.code) {
    case ViolationCode::none:
      break;
    case ViolationCode::gradient_shape:
      return fmt::format("The gradient {} has shape {}, but its weight has shape {}.", get_text(violation.slot),
                         format_list(get_list(first.shape)), format_list(get_list(second.shape)));
    case ViolationCode::tp_mismatch_in_layer:
      return format_tp_mismatch(violation, "as it is in the other layers");
    case ViolationCode::tp_mismatch_in_norm:
      return format_tp_mismatch(violation, "because each rank applies it to the whole hidden dimension");
    case ViolationCode::tp_mismatch_after_input:
      return format_tp_mismatch(violation, "because the layer's input is replicated");
    case ViolationCode::transfer_mismatch:
      return fmt::format(
          "Rank {} sent a tensor with Norm {:.6g} and Max {:.6g}, but rank {} received one with Norm {:.6g} and Max "
          "{:.6g}.",
          first.rank, first.norm, first.max, second.rank, second.norm, second.max);
    case ViolationCode::collective_arguments:
      return fmt::format("The members of this {} pass different tensor sizes, dtypes or reduce ops.",
                         format_collective_name(violation));
    case ViolationCode::collective_results:
      return fmt::format("This {} must return the same tensor on every rank, but the result differs on {}.",
                         format_collective_name(violation), format_interned_ranks(violation.faulty_ranks));
    case ViolationCode::collective_mean:
    case ViolationCode::collective_max:
      return fmt::format(
          "The result of this {} has {} {:.6g}, but its inputs imply {:.6g}.", format_collective_name(violation),
          violation.code == ViolationCode::collective_mean ? "Mean" : "Max", violation.actual, violation.expected);
    case ViolationCode::collective_skipped:
      return fmt::format("Rank {} called this {}, but {} of its process group skipped it.", first.rank,
                         get_name(violation.operation), format_interned_ranks(violation.faulty_ranks));
    case ViolationCode::replica_weights:
      return fmt::format("The replicas of {} differ: {}.", get_text(violation.slot), format_snapshot_pair(violation));
    case ViolationCode::gradient_scale_change:
      return fmt::format(
          "The gradient scale changes within the step: the gradient that enters the model is {:g} times the golden "
          "run's in this micro-batch, but {:g} times in the first micro-batch.",
          violation.actual, violation.expected);
    case ViolationCode::weight_drift_jump:
      return fmt::format("The median error of the weights is {:.0f} times that of the previous step.",
                         violation.actual);
    case ViolationCode::weight_spike:
      return format_spike(violation, fmt::format("The RMS of {}", get_text(violation.slot)));
    case ViolationCode::loss_spike:
      return format_spike(violation, "The loss");
    case ViolationCode::gradient_spike:
      return format_spike(violation, "The total gradient norm");
  }
  return "";
}

std::string format_step_origin(const StepOrigin& step_origin) {
  const Origin& origin = step_origin.origin;
  std::string text = origin.explanation;
  if (origin.violation.exists()) {
    if (!text.empty()) text += ' ';
    if (origin.side == golden_side) text += "In the golden run: ";
    text += format_violation(origin.violation);
  }
  switch (step_origin.update_evidence) {
    case UpdateEvidence::none:
      break;
    case UpdateEvidence::next_step_weights:
      return fmt::format(
          "The gradients of step {} agree, but step {} starts with different weights, so check the optimizer step "
          "between them. {}",
          step_origin.step, step_origin.step + 1, text);
    case UpdateEvidence::optimizer_call: {
      // The slot is named like "parameters.weight".
      const std::string_view slot = get_text(step_origin.weight_slot);
      return fmt::format("The gradients agree, but {} of {}{} differs: {}", origin.update_term,
                         get_text(origin.node.module), slot.substr(slot.find('.')), text);
    }
  }
  return text;
}

}  // namespace rankdiff
