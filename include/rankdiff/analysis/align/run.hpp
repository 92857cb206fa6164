#pragma once

#include "rankdiff/graph/flow/flow.hpp"
#include "rankdiff/graph/merge/merge.hpp"
#include "rankdiff/graph/merge/pooling.hpp"
#include "rankdiff/trace/run_properties.hpp"

namespace rankdiff {

// Returns each slot's Role, which marks the partial sums that the run's own calls identify.
std::vector<Role> infer_roles(const MergedGraph& graph, const Flow& flow, const Loss& loss);

// One run's part of a work item, and everything that can be derived from it without the other run.
struct Run {
  Run(const Layout& layout, std::vector<MicroBatchKey> micro_batch_keys, int micro_batch_count, MergedGraph graph,
      const RunProperties& properties = {});

  const MergedSlot& get_slot(uint32_t index) const { return graph.table.slots[index]; }
  const Value& get_value(uint32_t slot_index) const {
    return graph.table.get_first_value(graph.table.slots[slot_index]);
  }
  Operand get_operand(const Node& node, const MergedSlot& merged_slot) const {
    return create_operand(graph.table, node, merged_slot);
  }
  bool is_after_micro_batches() const { return micro_batch_keys[0].micro_batch == after_micro_batches; }

  const Layout* layout;
  std::vector<MicroBatchKey> micro_batch_keys;
  int micro_batch_count;  // per replica, in this step
  RunProperties properties;
  MergedGraph graph;
  Flow flow;
  Loss loss;
  std::vector<Role> roles;
};

}  // namespace rankdiff
