#pragma once

#include <string>
#include <vector>

#include "rankdiff/core/dialect.hpp"
#include "rankdiff/trace/node.hpp"
#include "rankdiff/trace/value.hpp"

namespace rankdiff {

struct RankGraph;
struct Rules;
struct Slice;

// The numerical and recording properties of a run, detected from one step of its dump.
struct RunProperties {
  uint64_t dialects = 0;  // one bit per detected entry of Rules::dialects
  float max_epsilon = 0;  // the largest epsilon among the dtypes of the forward pass
  MatmulPrecision matmul = MatmulPrecision::fp32;
  bool records_micro_batch_gradients = false, overlaps_reductions = false;
  bool is_on_accelerator = false;
  bool is_sliced = false;             // msprobe's `slice` option truncated the tensors
  bool records_no_values = false;     // task `structure`
  bool has_truncated_values = false;  // dump.json ends before construct.json
  bool has_fp16_overflow = false;
  bool is_sketched = false, has_update = false;  // rankdiff_record wrote the dump; it saw an optimizer step
  bool has_non_smooth_activations = false, has_experts = false;

  RunProperties& operator|=(const RunProperties& other);
};

RunProperties detect_run_properties(const RankGraph& graph, const Rules& rules);

std::vector<std::string> get_dialect_names(const RunProperties& properties, const Rules& rules);

// The floating-point tensors of a call that multiplies its input by a weight matrix. All null for any other call.
struct MatmulOperands {
  const Value *input = nullptr, *weight = nullptr, *output = nullptr;

  bool is_valid() const { return weight != nullptr; }
};

MatmulOperands get_matmul_operands(const Slice& slice, const Node& node, const Rules& rules);

}  // namespace rankdiff
