#pragma once

#include <boost/container/small_vector.hpp>
#include <memory>

#include "rankdiff/graph/tree/merged_graph.hpp"

namespace rankdiff {

// How data flows along an edge.
enum class EdgeKind : uint8_t {
  same_value,  // from the slot that produced a value to a slot that holds it, on the same rank or via a message
  call,        // from a call's inputs to the call, and from the call to its outputs
  assumed,     // across unrecorded code: from an unconsumed output to an input without a recorded producer
};

// Data flow graph of one run's work item. A dump has no edges, so they are inferred by recognising a tensor by its Max,
// Min and element count. Each slot and each call has a vertex, numbered in causal order. No edge leads from the forward
// pass into the backward pass.
class Flow {
 public:
  using Vertex = uint32_t;
  static constexpr Vertex no_vertex = UINT32_MAX;
  struct Source {
    Vertex vertex = 0;
    EdgeKind edge_kind = EdgeKind::call;
  };

  explicit Flow(const MergedGraph& graph);
  Flow(Flow&&) noexcept;
  Flow& operator=(Flow&&) noexcept;
  ~Flow();

  Vertex size() const { return static_cast<Vertex>(vertex_infos_.size()); }
  // Returns no_slot for the vertex of a call.
  uint32_t get_slot(Vertex vertex) const { return vertex_infos_[vertex].slot; }
  int32_t get_node(Vertex vertex) const { return vertex_infos_[vertex].node; }
  Vertex get_vertex(uint32_t slot_index) const { return vertices_[slot_index]; }
  // Returns the latest earlier vertex that produced or first recorded the same value, or no_vertex.
  Vertex get_producer(Vertex vertex) const { return vertex_infos_[vertex].producer; }
  // Returns the direct predecessors of `vertex`. All have lower indices.
  boost::container::small_vector<Source, 8> get_sources(Vertex vertex) const;

 private:
  struct VertexInfo {
    uint32_t slot = no_slot;
    int32_t node = no_node;
    Vertex producer = no_vertex;
    bool is_consumed = false;
  };
  class Builder;
  struct Graph;

  std::vector<VertexInfo> vertex_infos_;
  std::vector<Vertex> vertices_;  // by slot
  std::unique_ptr<Graph> graph_;
};

// The scalar that a backward pass starts from.
struct Loss {
  int32_t node = no_node;
  uint32_t value = no_slot;
  uint32_t seed = no_slot;  // slot of its gradient, which is 1 unless unrecorded calls scaled the loss

  bool exists() const { return node != no_node; }
};
Loss find_loss(const Tree& tree);

}  // namespace rankdiff
