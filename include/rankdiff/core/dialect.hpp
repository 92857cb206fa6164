#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rankdiff/core/patterns.hpp"
#include "rankdiff/core/selection.hpp"
#include "rankdiff/core/status.hpp"

namespace rankdiff {

// Selects slots by pattern. `module` matches a module path with global layer and expert indices. `call` matches a call
// name without direction and counter, such as `Tensor.add_` or `Module.fc.Linear`.
struct SlotRule {
  Patterns module, call, slot;
  double tolerance = 0;  // only for a rule under `tolerances`
  Selection steps;
  std::string source_text;  // the rule's JSON, for messages; empty for a dialect's rule
};

struct RuleIndex;

// If several rules match a slot, the last one applies.
struct SlotRules {
  std::vector<SlotRule> list;
  std::shared_ptr<const RuleIndex> index;  // set by build_rule_index() after the last rule is added

  auto begin() const { return list.begin(); }
  auto end() const { return list.end(); }
  bool empty() const { return list.empty(); }
};

// Describes the API calls that perform one communication operation.
struct Collective {
  Patterns call;
  Operation operation = Operation::barrier;
  Patterns sent_argument;       // the argument that holds the data, by position or keyword: `input.1`, `input.tensor`
  bool is_coalescible = false;  // the call may be queued, and then runs after it was recorded
};

// Describes an API call inside an optimizer step, for explanations.
struct OptimizerOperation {
  Patterns call, frames;
  bool requires_weight_argument = false;  // matches only if the call's first argument is the weight
  std::string description;
};

// The internal precision of matmuls, from highest to lowest.
enum class MatmulPrecision : uint8_t { fp32, tf32, fp8 };

inline std::span<const std::string_view> get_names(MatmulPrecision /*which*/) {
  static constexpr std::array<std::string_view, 3> names = {"fp32", "tf32", "fp8"};
  return names;
}

// The patterns that detect a framework, and the properties of runs that use it.
struct Dialect {
  std::string name;
  Patterns frameworks, calls, frames;              // a match in any of these detects the framework
  MatmulPrecision matmul = MatmulPrecision::fp32;  // applies only on an accelerator
  bool records_micro_batch_gradients = false;      // gradients are recorded per micro-batch, not as a running sum
  bool overlaps_reductions = false;                // a gradient's reduction may start before it is recorded
};

inline constexpr size_t max_dialects = 64;

// Name patterns of the supported frameworks: the union of configs/dialects and the user's config files.
struct FrameworkPatterns {
  Patterns wrappers;                // path components that a framework adds around the model's modules
  Patterns experts;                 // path components of modules that hold experts
  Patterns additive_parameters;     // additive parameters, such as biases
  Patterns interleaved;             // paths of modules that interleave queries, keys and values per group
  Patterns token_masks;             // module arguments that are 0 for padding tokens
  Patterns token_positions;         // module arguments that hold each token's position in its sequence
  Patterns random_operations;       // lower-case call and class names that draw random numbers
  Patterns non_smooth_activations;  // likewise, activations with a discontinuous derivative
  Patterns batch_statistics;        // likewise, normalizations over the batch
  Patterns matmuls;                 // likewise, matmuls
  Patterns convolutions;            // likewise, convolutions, which accelerators run in TF32 by default
  Patterns accelerators;            // devices, calls and stack frames that imply an accelerator
  Patterns library_frames;          // framework source files, skipped when reporting a source line
  Patterns backward_frames;         // stack frames that occur only in a backward pass
  Patterns deferred_sources;        // source files whose collectives run after they are recorded
  Patterns communication;           // calls that communicate between ranks
  Patterns batched_transfers;
  std::vector<Collective> collectives;
  std::vector<OptimizerOperation> optimizer_operations;
  SlotRules ignore;
};

}  // namespace rankdiff
