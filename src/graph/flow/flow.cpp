#include "rankdiff/graph/flow/flow.hpp"

#include <boost/graph/compressed_sparse_row_graph.hpp>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {

// Edges point from a vertex to its sources, opposite to the data flow, because they are found in that order.
struct Flow::Graph : boost::compressed_sparse_row_graph<boost::directedS, boost::no_property, EdgeKind,
                                                        boost::no_property, Vertex, uint32_t> {
  using compressed_sparse_row_graph::compressed_sparse_row_graph;
};

class Flow::Builder {
 public:
  Builder(const MergedGraph& graph, Flow& flow) : graph_(graph), table_(graph.table), flow_(flow) {}

  void build_graph() {
    flow_.vertex_infos_.reserve(table_.slots.size() + graph_.nodes.size());
    flow_.vertices_.assign(table_.slots.size(), no_vertex);
    call_vertices_.assign(graph_.nodes.size(), no_vertex);
    producers_.reserve(graph_.nodes.size());
    walk_nodes(graph_.nodes, [&](int32_t node) { enter_node(node); }, [&](int32_t node) { add_slots(node, true); });
    link_transfers();
    edges_.reserve(flow_.vertex_infos_.size() * 2);
    edge_kinds_.reserve(flow_.vertex_infos_.size() * 2);
    for (Vertex vertex = 0; vertex < flow_.size(); ++vertex) add_source_edges(vertex);
    flow_.graph_ = std::make_unique<Graph>(boost::edges_are_sorted, edges_.begin(), edges_.end(), edge_kinds_.begin(),
                                           flow_.size());
  }

 private:
  void enter_node(int32_t node) {
    if (std::exchange(in_backward_, bool{graph_.nodes[node].in_backward}) != in_backward_) producers_.clear();
    add_slots(node, false);
    if (graph_.nodes[node].slot_count == 0) return;
    call_vertices_[node] = flow_.size();
    flow_.vertex_infos_.push_back({.node = node});
  }

  void add_slots(int32_t index, bool are_results) {
    const MergedNode& node = graph_.nodes[index];
    for (const MergedSlot& slot : table_.get_slots(node)) {
      if (is_result(slot.section) != are_results) continue;
      const Vertex vertex = flow_.vertices_[table_.get_index(slot)] = flow_.size();
      flow_.vertex_infos_.push_back({table_.get_index(slot), index});
      // An API call always produces new outputs, even if they equal an earlier value. A module returns a value that was
      // produced inside it.
      const bool is_produced_here = slot.section == Section::parameter || (are_results && node.is_api());
      const Vertex producer = is_produced_here ? no_vertex : find_producer(slot);
      if (producer != no_vertex &&
          (!are_results || producer > call_vertices_[index] || slot.section == Section::gradient))
        set_producer(producer, vertex);
      if (slot.section == Section::output || (!node.is_api() && producer == no_vertex)) register_producer(slot, vertex);
    }
  }

  void set_producer(Vertex producer, Vertex consumer) {
    flow_.vertex_infos_[consumer].producer = producer;
    flow_.vertex_infos_[producer].is_consumed = true;
  }

  // Visits the identifiable values of `slot` until `visit` returns true. One rank is enough, except with several
  // micro-batches, where tokens move between their ranks.
  template <class Visit>
  void visit_identifiable_values(const MergedSlot& slot, Visit&& visit) const {
    for (const Member& member : table_.get_members(slot)) {
      if (member.value == nullptr) continue;
      const Value& value = *member.value;
      if (value.is_tensor() && (value.has_field(known_extremes) || value.has_field(known_checksum)) &&
          !value.is_all_zeros_or_ones() && visit(value))
        return;
      if (table_.dense.micro_batch_count == 1) return;
    }
  }

  void register_producer(const MergedSlot& slot, Vertex vertex) {
    visit_identifiable_values(slot, [&](const Value& value) {
      producers_.insert_or_assign(compute_fingerprint(value), Producer{vertex, static_cast<float>(value.stats.norm)});
      return false;
    });
  }

  Vertex find_producer(const MergedSlot& slot) const {
    Vertex found = no_vertex;
    visit_identifiable_values(slot, [&](const Value& value) {
      // Max and Min of a low-precision dtype can coincide, so the Norm must agree too. It needs a tolerance, because
      // the Norm of a view is summed in a different order.
      constexpr double summation_error = 1e-3;
      const auto producer = producers_.find(compute_fingerprint(value));
      if (producer == producers_.end() || std::abs(producer->second.norm - value.stats.norm) >
                                              (summation_error + 2 * get_epsilon(value.dtype)) * value.stats.norm)
        return false;
      found = producer->second.vertex;
      return true;
    });
    return found;
  }

  // Links each receive to its send, even if the value changed in transit.
  void link_transfers() {
    FlatMap<uint64_t, Vertex> sent;
    for (const Operation operation : {Operation::send, Operation::receive}) {
      for (const Message& message : graph_.messages) {
        if (message.operation != operation) continue;
        const bool is_send = operation == Operation::send;
        const MergedSlot* slot =
            table_.find_first_float_slot(graph_.nodes[message.node], is_send ? Section::input : Section::output);
        if (slot == nullptr || (is_send ? message.sent : message.received).known_fields == 0) continue;
        const Vertex vertex = flow_.vertices_[table_.get_index(*slot)];
        const uint64_t key = combine_hashes(message.channel, message.sequence);
        if (is_send) {
          sent[key] = vertex;
        } else if (const Vertex source = get_or_default(sent, key, no_vertex); source < vertex) {
          set_producer(source, vertex);
        }
      }
    }
  }

  void add_edge(Vertex vertex, Vertex source, EdgeKind edge_kind) {
    edges_.emplace_back(vertex, source);
    edge_kinds_.push_back(edge_kind);
  }

  void add_source_edges(Vertex vertex) {
    const VertexInfo& info = flow_.vertex_infos_[vertex];
    const MergedNode& node = graph_.nodes[info.node];
    if (std::exchange(in_backward_, bool{node.in_backward}) != in_backward_) drop_unconsumed_since(0);
    if (info.slot == no_slot) return add_call_edges(vertex, node);
    const MergedSlot& slot = table_.slots[info.slot];
    const Value& value = table_.get_first_value(slot);
    if (is_result(slot.section)) add_edge(vertex, call_vertices_[info.node], EdgeKind::call);
    if (!value.is_tensor()) return;
    if (slot.section == Section::gradient && info.producer == no_vertex && node.parent != no_node) {
      add_assumed_edges_since(call_vertices_[node.parent], vertex);
    } else if (slot.section == Section::output && !node.is_api()) {
      add_assumed_edges_since(call_vertices_[info.node], vertex);
      if (is_last_slot_before_settings(node, slot)) drop_unconsumed_since(call_vertices_[info.node]);
    } else if (slot.section == Section::input && info.producer == no_vertex && value.is_float_tensor()) {
      // If only modules and collectives are recorded, a collective's input was computed by its enclosing module.
      if (node.communicates && node.parent != no_node && call_vertices_[node.parent] != no_vertex &&
          graph_.nodes[node.parent].is_module())
        add_edge(vertex, call_vertices_[node.parent], EdgeKind::assumed);
      add_assumed_input_edges(vertex);
    }
    if (info.producer != no_vertex) add_edge(vertex, info.producer, EdgeKind::same_value);
    if (slot.section == Section::output && !info.is_consumed) unconsumed_.push_back(vertex);
  }

  bool is_last_slot_before_settings(const MergedNode& node, const MergedSlot& slot) const {
    return &slot == &table_.get_slots(node).back() || (&slot + 1)->section == Section::setting;
  }

  void add_call_edges(Vertex vertex, const MergedNode& node) {
    // A weight's gradient depends on the gradient that enters its module.
    if (node.get_kind() == NodeKind::gradient && node.parent != no_node && call_vertices_[node.parent] != no_vertex)
      add_edge(vertex, call_vertices_[node.parent], EdgeKind::call);
    for (const MergedSlot& slot : table_.get_slots(node)) {
      if (!is_result(slot.section)) add_edge(vertex, flow_.vertices_[table_.get_index(slot)], EdgeKind::call);
    }
    // An API call without outputs has modified one of its arguments in place.
    if (node.is_api() && !table_.has_section(node, Section::output)) unconsumed_.push_back(vertex);
  }

  // Adds assumed edges to `vertex` from the unconsumed outputs that have no assumed consumer yet, and from the latest
  // max_shared_sources that have one: `vertex` may be another slice of those, as keys and values are after the queries.
  void add_assumed_input_edges(Vertex vertex) {
    constexpr size_t max_shared_sources = 2;
    for (size_t i = assumed_consumed_count_ - std::min(assumed_consumed_count_, max_shared_sources);
         i < unconsumed_.size(); ++i)
      add_edge(vertex, unconsumed_[i], EdgeKind::assumed);
    assumed_consumed_count_ = unconsumed_.size();
  }

  void add_assumed_edges_since(Vertex first, Vertex vertex) {
    for (auto source = std::ranges::lower_bound(unconsumed_, first); source != unconsumed_.end(); ++source)
      add_edge(vertex, *source, EdgeKind::assumed);
  }

  void drop_unconsumed_since(Vertex first) {
    unconsumed_.erase(std::ranges::lower_bound(unconsumed_, first), unconsumed_.end());
    assumed_consumed_count_ = std::min(assumed_consumed_count_, unconsumed_.size());
  }

  struct Producer {
    Vertex vertex = 0;
    float norm = 0;
  };

  const MergedGraph& graph_;
  const SlotTable& table_;
  Flow& flow_;
  std::vector<Vertex> call_vertices_;  // by node
  FlatMap<uint64_t, Producer> producers_;
  std::vector<Vertex> unconsumed_;     // outputs that no recorded call consumed
  size_t assumed_consumed_count_ = 0;  // how many of those have an assumed consumer
  std::vector<std::pair<Vertex, Vertex>> edges_;
  std::vector<EdgeKind> edge_kinds_;
  bool in_backward_ = false;
};

Flow::Flow(const MergedGraph& graph) { Builder(graph, *this).build_graph(); }
Flow::Flow(Flow&&) noexcept = default;
Flow& Flow::operator=(Flow&&) noexcept = default;
Flow::~Flow() = default;

boost::container::small_vector<Flow::Source, 8> Flow::get_sources(Vertex vertex) const {
  boost::container::small_vector<Source, 8> source_list;
  for (auto [edge, end] = boost::out_edges(vertex, *graph_); edge != end; ++edge)
    source_list.push_back({boost::target(*edge, *graph_), (*graph_)[*edge]});
  return source_list;
}

Loss find_loss(const Tree& tree) {
  const SlotTable* table = tree.table;
  const auto first = std::ranges::find_if(tree.nodes, [&](const MergedNode& node) {
    return node.name.backward && node.is_api() && table->find_first_float_slot(node, Section::input) != nullptr;
  });
  if (first == tree.nodes.end()) return {};
  const auto producer = std::find_if(std::make_reverse_iterator(first), tree.nodes.rend(), [&](const MergedNode& node) {
    return node.name == first->name.get_counterpart();
  });
  if (producer == tree.nodes.rend()) return {};
  const MergedSlot *value = table->find_first_float_slot(*producer, Section::output),
                   *seed = table->find_first_float_slot(*first, Section::input);
  const auto is_known_scalar = [&](const MergedSlot* slot) {
    return slot != nullptr && table->get_first_value(*slot).get_element_count() == 1 &&
           table->get_first_value(*slot).has_field(known_extremes);
  };
  if (!is_known_scalar(value) || !is_known_scalar(seed)) return {};
  return {static_cast<int32_t>(&*producer - tree.nodes.data()), table->get_index(*value), table->get_index(*seed)};
}

}  // namespace rankdiff
