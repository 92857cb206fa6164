#include "rankdiff/analysis/classify/diagnosis.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "rankdiff/analysis/classify/parallel_size.hpp"
#include "rankdiff/analysis/tolerance/tolerance.hpp"

namespace rankdiff {
namespace {

bool is_unmatched_module(const Match& match, std::span<const SlotVerdict> slots, const RootCause& root_cause) {
  return root_cause.kind == Reason::structure &&
         (root_cause.link == no_link || (!match.links[root_cause.first_mismatch].is_paired() &&
                                         slots[root_cause.first_mismatch].violation == nullptr));
}

Violation find_audit_violation(std::span<const SlotVerdict> slots, const RootCause& root_cause) {
  for (const uint32_t link_index : {root_cause.first_mismatch, root_cause.confirming_mismatch}) {
    const SlotVerdict& slot = slots[link_index];
    if (slot.violation != nullptr && slot.reason == root_cause.kind) return *slot.violation;
  }
  return {};
}

// An error that does not affect the first tokens points at the KV cache or at a document boundary.
std::optional<ErrorStart> find_error_start(const Match& match, const Measurements& measurements,
                                           const RootCause& root_cause) {
  using Boundary = ErrorStart::Boundary;
  // Only the values of modules are measured per token.
  const auto has_token_errors = [&](uint32_t link_index) {
    const TensorOutcome* tensor = measurements.elements.find(link_index);
    return tensor != nullptr && !tensor->tokens.empty();
  };
  const uint32_t link_index =
      has_token_errors(root_cause.first_mismatch) ? root_cause.first_mismatch : root_cause.confirming_mismatch;
  if (!has_token_errors(link_index)) return std::nullopt;
  const TensorOutcome& tensor = *measurements.elements.find(link_index);
  const float tolerance = measurements[link_index].tolerance;
  const auto starts_at_arrival = [&](TokenArrival arrival) {
    return tensor.error_by_arrival[std::to_underlying(TokenArrival::first)] <= tolerance &&
           tensor.error_by_arrival[std::to_underlying(arrival)] > tolerance;
  };
  if (starts_at_arrival(TokenArrival::packed)) return ErrorStart{Boundary::packed_document};
  const auto first_mismatch =
      std::ranges::find_if(tensor.tokens, [&](const TokenError& token) { return token.relative_l2 > tolerance; });
  // Token 0 attends only to itself, so any fault in attention starts at token 1.
  if (first_mismatch == tensor.tokens.end() || first_mismatch - tensor.tokens.begin() < 2) return std::nullopt;
  const int64_t position = first_mismatch->position;
  if (tensor.is_by_token)
    return ErrorStart{starts_at_arrival(TokenArrival::decoded) ? Boundary::decoded_tokens : Boundary::none, position};
  const auto has_call_ending_at_position = [&](const Operand& operand) {
    return operand.grid.micro_batch_count > 1 &&
           std::ranges::contains(operand.get_value().get_shape().first(2), position);
  };
  const bool is_second_call = std::ranges::any_of(match.links[link_index].operands, has_call_ending_at_position);
  return ErrorStart{is_second_call ? Boundary::second_call : Boundary::none, position};
}

std::optional<ParallelSizeFactor> find_parallel_size_factor(const ComparisonInput& input, double factor) {
  std::vector<ParallelSizeFactor> candidates;
  std::vector<double> sizes;
  for (const Side side : input.get_sides()) {
    const Layout& layout = input.get_layout(side);
    for (const auto& [axis, size] :
         {std::pair("tp", layout.tp), {"dp", layout.dp}, {"cp", layout.cp}, {"ep", layout.ep}, {"pp", layout.pp}}) {
      if (size <= 1) continue;
      candidates.push_back({side, axis, size});
      sizes.push_back(size);
    }
  }
  return match_parallel_size(factor, sizes, measured_factor_tolerance).transform([&](ParallelSizeMatch size_match) {
    ParallelSizeFactor result = candidates[size_match.index];
    result.is_reciprocal = size_match.is_reciprocal;
    return result;
  });
}

WeightComparison count_differing_weights(const Match& match, const Measurements& measurements) {
  WeightComparison weights;
  std::set<Symbol> module_types;
  for (const Link& link : match.links) {
    const Measurement& measurement = measurements[match.get_index(link)];
    const MergedNode& node = *match.get_node(link.row);
    if (link.section != Section::parameter || node.is_recomputed || !(measurement.agrees() || measurement.differs()))
      continue;
    ++weights.compared_count;
    weights.differing_count += measurement.differs();
    weights.identical_count += measurement.agrees() && !(measurement.error > 0);
    if (measurement.differs()) module_types.insert(node.type);
  }
  if (weights.differing_count > 1 && module_types.size() == 1) weights.common_module_type = *module_types.begin();
  return weights;
}

// True if the Max and Min of `rounded` are those of `original` after a cast to `dtype`, and the cast changed them.
bool is_result_of_cast(const Statistics& rounded, const Statistics& original, DType dtype) {
  const auto round_to_dtype = [&](double value) {
    const double spacing = get_epsilon(dtype) * std::exp2(std::floor(std::log2(std::abs(value))));
    return std::nearbyint(value / spacing) * spacing;
  };
  return rounded.max == round_to_dtype(original.max) && rounded.min == round_to_dtype(original.min) &&
         (rounded.max != original.max || rounded.min != original.min);
}

// Explains the differing weight at `link_index`, and stores the supporting values in `weights`.
Diagnosis diagnose_weight(const Match& match, const Measurements& measurements, uint32_t link_index,
                          WeightComparison& weights) {
  const Measurement& measurement = measurements[link_index];
  const MergedStatistics& target = measurement.statistics[target_side];
  if (measurement.is_wrongly_interleaved || !target.has_field(known_extremes) || target.stats.max == target.stats.min)
    return Diagnosis::none;
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const Side side : {target_side, golden_side}) {
      if (!is_result_of_cast(measurement.statistics[side].stats, measurement.statistics[get_other_side(side)].stats,
                             dtype))
        continue;
      weights.cast_side = side;
      weights.cast_dtype = dtype;
      return Diagnosis::weight_cast;
    }
  }
  for (const Link& link : match.links) {
    const Statistics& golden = measurements[match.get_index(link)].statistics[golden_side].stats;
    if (link.section == Section::parameter && link.operands[golden_side].exists() &&
        match.get_index(link) != link_index && golden.max == target.stats.max && golden.min == target.stats.min) {
      weights.similar_link = match.get_index(link);
      return Diagnosis::wrong_weight;
    }
  }
  return Diagnosis::none;
}

// True if `patterns` match the type of the node at `row` or of its parent.
bool matches_node_or_parent(const Match& match, int32_t row, const auto& patterns) {
  return std::ranges::any_of(std::array{row, match.rows[row].parent}, [&](int32_t candidate_row) {
    const Node* node = candidate_row == no_node ? nullptr : match.get_node(candidate_row);
    return node != nullptr && patterns.matches(to_lower_case(get_text(node->type)));
  });
}

bool draws_random_numbers(const Match& match, int32_t row) {
  const auto& patterns = match.input->rules->random_operations;
  const auto is_zero_rate = [](const Link& link) {
    return link.get_value().kind == ValueKind::real && link.get_value().stats.max == 0;
  };
  // Fused attention draws its mask internally, so only an argument such as `dropout_p` shows it.
  const auto is_dropout_rate = [&](const Link& link) {
    return link.section == Section::input && link.get_value().kind == ValueKind::real &&
           link.get_value().stats.max > 0 && patterns.matches(get_text(link.name));
  };
  return std::ranges::any_of(match.get_links(row), is_dropout_rate) ||
         (matches_node_or_parent(match, row, patterns) && std::ranges::none_of(match.get_links(row), is_zero_rate));
}

bool normalizes_over_different_batches(const Match& match, int32_t row) {
  return match.input->has_golden() &&
         match.get_run(target_side).micro_batch_keys.size() != match.get_run(golden_side).micro_batch_keys.size() &&
         matches_node_or_parent(match, row, match.input->rules->batch_statistics);
}

// Returns the finest matmul precision that explains the error. Returns fp32 if none does, if the tolerance already
// allows for that precision, or if the error does not start in the first matmuls of the forward pass.
MatmulPrecision infer_matmul_precision(const Match& match, const Measurements& measurements,
                                       const RootCause& root_cause) {
  const Rules& rules = *match.input->rules;
  const auto is_innermost_matmul = [&](const Link& link) {
    return match.rows[link.row].end == link.row + 1 && match.is_matmul_output(link);
  };
  const Link& first_mismatch = match.links[root_cause.first_mismatch];
  if (match.get_node(first_mismatch.row)->in_backward ||
      !(match.is_matmul_output(first_mismatch) || match.is_matmul_output(match.links[root_cause.link])) ||
      static_cast<double>(std::count_if(match.links.data(), &first_mismatch, is_innermost_matmul)) >=
          rules.thresholds.first_matmul_count)
    return MatmulPrecision::fp32;
  const Measurement& measurement = measurements[root_cause.first_mismatch];
  for (const MatmulPrecision precision : {MatmulPrecision::tf32, MatmulPrecision::fp8}) {
    const Tolerance tolerance =
        RoundOffModel(rules.round_off, 0)
            .compute_tolerance(RoundOffModel::TensorUse::activation, rules.round_off.get_matmul_epsilon(precision));
    if (tolerance.relative[measurement.worst_measure] >= measurement.error) {
      const MatmulPrecision known_precision =
          std::max(match.get_run(target_side).properties.matmul, match.get_run(golden_side).properties.matmul);
      return precision > known_precision ? precision : MatmulPrecision::fp32;
    }
  }
  return MatmulPrecision::fp32;
}

// For a root cause whose kind does not explain the mismatch.
Diagnosis diagnose_value(const Match& match, const Measurements& measurements, const RootCause& root_cause,
                         DiagnosisDetails& details) {
  if (draws_random_numbers(match, root_cause.row)) return Diagnosis::dropout;
  if (normalizes_over_different_batches(match, root_cause.row)) return Diagnosis::batch_statistics;
  if (const MatmulPrecision precision = infer_matmul_precision(match, measurements, root_cause);
      precision != MatmulPrecision::fp32)
    return precision == MatmulPrecision::tf32 ? Diagnosis::matmul_tf32 : Diagnosis::matmul_fp8;
  const Link& link = match.links[root_cause.first_mismatch];
  if (link.section == Section::gradient &&
      (match.get_node(link, target_side).is_api() || match.get_node(link, golden_side).is_api())) {
    details.pooled_gradient_count =
        std::max(link.operands[target_side].piece_count, link.operands[golden_side].piece_count);
    return Diagnosis::flat_gradient_buffer;
  }
  return Diagnosis::none;
}

}  // namespace

void diagnose_row_fault(const Match& match, const Measurements& measurements, RootCause& root_cause) {
  if (root_cause.link == no_link || !root_cause.details.rows || !match.links[root_cause.link].is_paired()) return;
  const bool is_forward = !match.get_node(root_cause.row)->in_backward;
  if (root_cause.kind == Reason::parameter) {
    root_cause.diagnosis = diagnose_weight(match, measurements, root_cause.link, root_cause.details.weights);
  } else if (root_cause.kind == Reason::scale) {
    const auto parallel_size = find_parallel_size_factor(*match.input, root_cause.factor);
    if (parallel_size) root_cause.diagnosis = Diagnosis::parallel_size_factor;
    root_cause.details.parallel_size = parallel_size.value_or(ParallelSizeFactor{});
  } else if (root_cause.kind == Reason::value && is_forward && draws_random_numbers(match, root_cause.row)) {
    root_cause.diagnosis = Diagnosis::dropout;
  } else if (root_cause.kind == Reason::value && normalizes_over_different_batches(match, root_cause.row)) {
    root_cause.diagnosis = Diagnosis::batch_statistics;
  }
}

DiagnosisResult diagnose_root_cause(const Match& match, const Measurements& measurements,
                                    std::span<const SlotVerdict> slots, const RootCause& root_cause) {
  DiagnosisResult result;
  DiagnosisDetails& details = result.details;
  details.is_unmatched_module = is_unmatched_module(match, slots, root_cause);
  if (details.is_unmatched_module) return result;
  details.error_start = find_error_start(match, measurements, root_cause);
  details.violation = find_audit_violation(slots, root_cause);
  if (details.violation.exists() || root_cause.is_onset) return result;
  switch (root_cause.kind) {
    case Reason::non_finite:
    case Reason::missing_reduction:
    case Reason::replica_mismatch:
    case Reason::update:
    case Reason::input:
    case Reason::argument:
      break;
    case Reason::parameter:
      details.weights = count_differing_weights(match, measurements);
      result.code = diagnose_weight(match, measurements, root_cause.first_mismatch, details.weights);
      break;
    case Reason::scale:
      if (const auto parallel_size = find_parallel_size_factor(*match.input, root_cause.factor)) {
        result.code = Diagnosis::parallel_size_factor;
        details.parallel_size = *parallel_size;
      }
      break;
    default:
      result.code = diagnose_value(match, measurements, root_cause, details);
  }
  return result;
}

}  // namespace rankdiff
