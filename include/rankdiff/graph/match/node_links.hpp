#pragma once

#include "rankdiff/core/rules.hpp"
#include "rankdiff/graph/tree/pairing.hpp"

namespace rankdiff {

// One slot of one node.
struct SlotOfNode {
  int32_t node = no_node;
  uint32_t slot = no_slot;
};

// Weights that the two runs name or split differently. The pieces of each side form the same tensor.
struct WeightGroup {
  std::array<std::vector<SlotOfNode>, 2> pieces;
};

// One fused module that corresponds to several component modules in the other run.
struct Fusion {
  enum class Form : uint8_t {
    series,       // each component's output is the next one's input
    parallel,     // all components share one input, like the q, k and v projections
    partitioned,  // each component takes its own part of the input, like experts
  };

  Side fused_side = target_side;
  int32_t fused_module = no_node;
  std::vector<int32_t> components;  // in call order
  Form form = Form::series;
};

struct NodeLinks : Pairing {
  std::vector<Basis> bases;  // by target node
  std::vector<WeightGroup> weights;
  // The counterpart of a fused module is one of its components. The counterpart of each component is the fused module.
  std::vector<Fusion> fusions;
  std::vector<std::string> used_mappings;  // names of the layer mapping entries that were used
};

// Pairs the calls of two runs, whose code may differ.
NodeLinks link_nodes(const Tree& target, const Tree& golden, const Rules& rules, bool is_other_framework = false);

}  // namespace rankdiff
