#include "rankdiff/trace/run_properties.hpp"

#include <ranges>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {
namespace {

// The innermost frames identify the framework that made a call. The outer frames are the same for most calls.
std::string_view get_inner_frames(Symbol stack) {
  constexpr size_t max_bytes = 512;
  return get_text(stack).substr(0, max_bytes);
}

void detect_dialects(std::string_view text, Patterns Dialect::* patterns, const Rules& rules,
                     RunProperties& properties) {
  properties.is_on_accelerator = properties.is_on_accelerator || rules.accelerators.matches(text);
  for (size_t i = 0; i < rules.dialects.size(); ++i) {
    const Dialect& dialect = rules.dialects[i];
    if ((properties.dialects >> i & 1) == 0 && (dialect.*patterns).matches(text))
      properties |=
          {uint64_t{1} << i, 0, dialect.matmul, dialect.records_micro_batch_gradients, dialect.overlaps_reductions};
  }
}

void detect_call_properties(const Slice& slice, const RecorderHeader& header, const Rules& rules,
                            RunProperties& properties) {
  FlatSet<Symbol> seen;
  bool has_convolution = false;
  for (const Node& node : slice.nodes) {
    properties.has_experts |= node.in_experts;
    properties.has_non_smooth_activations |= node.has_non_smooth_operator;
    if (!seen.insert(node.is_api() ? node.name.stem : node.type).second) continue;
    detect_dialects(get_text(node.name.stem), &Dialect::calls, rules, properties);
    detect_dialects(get_inner_frames(node.stack), &Dialect::frames, rules, properties);
    properties.has_non_smooth_activations = properties.has_non_smooth_activations ||
                                            rules.non_smooth_activations.matches(to_lower_case(get_text(node.type)));
    has_convolution = has_convolution || rules.convolutions.matches(to_lower_case(get_text(node.type)));
  }
  for (const Value& value : slice.values[0]) {
    if (value.kind == ValueKind::device && seen.insert(value.detail).second)
      properties.is_on_accelerator |= rules.accelerators.matches(get_text(value.detail));
  }
  if (has_convolution && properties.is_on_accelerator && header.uses_tf32_convolution)
    properties |= {.matmul = MatmulPrecision::tf32};
}

// A dump does not record the `slice` option. Infer it if several matmuls exist and none has a weight shape that matches
// its input and output features.
bool has_sliced_tensors(const Slice& slice, const Rules& rules) {
  int mismatch_count = 0;
  for (const Node& node : slice.nodes) {
    const MatmulOperands operands = get_matmul_operands(slice, node, rules);
    if (!operands.is_valid() || operands.weight->is_dtensor) continue;
    const std::array features = {operands.input->get_shape().back(), operands.output->get_shape().back()};
    if (std::ranges::is_permutation(features, operands.weight->get_shape())) return false;
    ++mismatch_count;
  }
  return mismatch_count > 1;
}

bool has_fp16_overflow(const Slice& slice) {
  return std::ranges::any_of(slice.values[0],
                             [](const Value& value) { return value.dtype == DType::float16 && value.has_overflow(); });
}

}  // namespace

RunProperties& RunProperties::operator|=(const RunProperties& other) {
  dialects |= other.dialects;
  max_epsilon = std::max(max_epsilon, other.max_epsilon);
  matmul = std::max(matmul, other.matmul);
  for (const auto flag :
       {&RunProperties::records_micro_batch_gradients, &RunProperties::overlaps_reductions,
        &RunProperties::is_on_accelerator, &RunProperties::is_sliced, &RunProperties::has_truncated_values,
        &RunProperties::records_no_values, &RunProperties::has_fp16_overflow, &RunProperties::is_sketched,
        &RunProperties::has_update, &RunProperties::has_non_smooth_activations, &RunProperties::has_experts})
    this->*flag |= other.*flag;
  return *this;
}

MatmulOperands get_matmul_operands(const Slice& slice, const Node& node, const Rules& rules) {
  MatmulOperands operands;
  for (uint32_t i = node.first_slot; i < node.first_slot + node.slot_count; ++i) {
    const Value& value = slice.values[0][i];
    const Section section = slice.slots[i].section;
    if (!value.is_float_tensor() || value.get_shape().empty()) continue;
    const bool may_be_weight =
        node.is_api() ? section == Section::input && operands.input != nullptr : section == Section::parameter;
    const Value*& operand = may_be_weight               ? operands.weight
                            : section == Section::input ? operands.input
                                                        : operands.output;
    if (operand == nullptr && (!may_be_weight || value.get_shape().size() == 2)) operand = &value;
  }
  const bool is_complete = operands.input != nullptr && operands.weight != nullptr && operands.output != nullptr;
  return is_complete && !node.name.backward && (!node.is_api() || rules.matmuls.matches(get_text(node.type)))
             ? operands
             : MatmulOperands{};
}

RunProperties detect_run_properties(const RankGraph& graph, const Rules& rules) {
  RunProperties properties{.records_no_values = graph.task == "structure",
                           .is_sketched = graph.recorder.version > 0,
                           .has_update = graph.recorder.has_update};
  properties.is_on_accelerator = graph.recorder.is_on_accelerator;
  detect_dialects(graph.framework, &Dialect::frameworks, rules, properties);
  bool has_fp16 = false;
  for (const Slice& slice : graph.slices) {
    if (slice.pass.micro_batch != 0 || slice.pass.backward) continue;
    detect_call_properties(slice, graph.recorder, rules, properties);
    properties.is_sliced = properties.is_sliced || (!properties.is_sketched && has_sliced_tensors(slice, rules));
    for (const Value& value : slice.values[0]) {
      has_fp16 |= value.dtype == DType::float16;
      properties.max_epsilon = std::max(properties.max_epsilon, static_cast<float>(get_epsilon(value.dtype)));
    }
  }
  if (!properties.is_on_accelerator) properties.matmul = MatmulPrecision::fp32;
  if (graph.recorder.uses_tf32_matmul && properties.is_on_accelerator) properties |= {.matmul = MatmulPrecision::tf32};
  // rankdiff_record reads each gradient before it enters a reduction.
  if (properties.is_sketched) properties.overlaps_reductions = false;
  properties.has_fp16_overflow = has_fp16 && std::ranges::any_of(graph.slices, has_fp16_overflow);
  return properties;
}

std::vector<std::string> get_dialect_names(const RunProperties& properties, const Rules& rules) {
  std::vector<std::string> names;
  for (const auto& [index, dialect] : std::views::enumerate(rules.dialects)) {
    if ((properties.dialects >> index & 1) != 0) names.push_back(dialect.name);
  }
  return names;
}

}  // namespace rankdiff
