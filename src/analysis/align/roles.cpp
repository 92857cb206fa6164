#include <algorithm>

#include "rankdiff/analysis/align/run.hpp"
#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

bool is_tp_sum_reduction(const Message& message, const MergedGraph& graph) {
  const Node& node = graph.nodes[message.node];
  const size_t inner = graph.table.get_grid(node).inner;
  return message.reduction == Reduction::sum &&
         (message.operation == Operation::all_reduce || message.operation == Operation::reduce_scatter) && inner > 1 &&
         node.parent != no_node && (is_empty(message.channel) || get_list(message.channel).size() == inner);
}

// Marks the input of each tp sum reduction as a partial sum, in every earlier slot that holds that value.
void mark_reduction_inputs(const MergedGraph& graph, const Flow& flow, std::vector<Role>& roles) {
  std::vector<Flow::Vertex> reduction_vertices;  // by producer vertex: the reduction's input vertex
  for (const Message& message : graph.messages) {
    if (!is_tp_sum_reduction(message, graph) || message.sent.is_constant()) continue;
    for (const MergedSlot& slot : graph.table.get_slots(graph.nodes[message.node])) {
      const Value& value = graph.table.get_first_value(slot);
      if (slot.section != Section::input || !value.is_tensor() || value.list != message.sent.list) continue;
      const Flow::Vertex consumer = flow.get_vertex(graph.table.get_index(slot));
      reduction_vertices.resize(flow.size());
      for (Flow::Vertex current = consumer; current != Flow::no_vertex; current = flow.get_producer(current))
        reduction_vertices[current] = consumer;
    }
  }
  for (Flow::Vertex vertex = 0; vertex < reduction_vertices.size(); ++vertex) {
    const Flow::Vertex producer = flow.get_producer(vertex);
    if (reduction_vertices[vertex] > 0 || (producer != Flow::no_vertex && reduction_vertices[producer] > vertex))
      roles[flow.get_slot(vertex)].sums_over_tp = true;
  }
}

// A weight's gradient is a partial sum over the data axes, and also over tp if the weight is replicated.
void mark_gradients(const MergedGraph& graph, std::vector<Role>& roles) {
  const SlotTable& table = graph.table;
  FlatMap<Symbol, bool> vector_shapes;   // by 1-D shape: true if a weight of that shape is replicated
  FlatSet<uint64_t> replicated_weights;  // by module path and shape
  for (const MergedNode& node : graph.nodes) {
    const bool holds_gradients = node.in_backward && !node.is_recomputed;
    for (const MergedSlot& slot : table.get_slots(node)) {
      const Value& value = table.get_first_value(slot);
      Role& role = roles[table.get_index(slot)];
      role.sums_over_tp |= value.declared_partial;
      if (slot.section == Section::parameter) {
        const bool replicated =
            !value.declared_sharded && !Members(create_operand(table, node, slot)).varies(inner_axis);
        if (value.get_shape().size() == 1) vector_shapes[value.list] |= replicated && !value.is_constant();
        if (replicated && (!value.is_constant() || value.stats.max != 0))
          replicated_weights.insert(combine_hashes(node.path, value.list));
      } else if (slot.section == Section::gradient) {
        role.sums_over_data = true;
        role.sums_over_tp |= replicated_weights.contains(combine_hashes(node.path, value.list));
      } else if (holds_gradients && slot.section <= Section::output && value.is_tensor() &&
                 value.get_shape().size() == 1) {
        // If a module returns its bias for the caller to add, the bias's gradient appears in its backward slots.
        const auto weight = vector_shapes.find(value.list);
        role.sums_over_data = weight != vector_shapes.end();
        role.sums_over_tp |= role.sums_over_data && weight->second;
      }
    }
  }
}

}  // namespace

std::vector<Role> infer_roles(const MergedGraph& graph, const Flow& flow, const Loss& loss) {
  std::vector<Role> roles(graph.table.slots.size());
  mark_gradients(graph, roles);
  mark_reduction_inputs(graph, flow, roles);
  if (loss.exists())
    roles[loss.value].sums_over_data =
        Members(create_operand(graph.table, graph.nodes[loss.node], graph.table.slots[loss.value])).varies();
  return roles;
}

Run::Run(const Layout& layout, std::vector<MicroBatchKey> micro_batch_keys, int micro_batch_count, MergedGraph graph,
         const RunProperties& properties)
    : layout(&layout),
      micro_batch_keys(std::move(micro_batch_keys)),
      micro_batch_count(micro_batch_count),
      properties(properties),
      graph(std::move(graph)),
      flow(this->graph),
      loss(find_loss(this->graph.get_tree())),
      roles(infer_roles(this->graph, flow, loss)) {}

}  // namespace rankdiff
