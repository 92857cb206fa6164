#include "rankdiff/trace/graph_search.hpp"

#include <boost/graph/breadth_first_search.hpp>
#include <boost/graph/compressed_sparse_row_graph.hpp>
#include <boost/graph/depth_first_search.hpp>

namespace rankdiff {
namespace {

using Graph = boost::compressed_sparse_row_graph<boost::directedS, boost::no_property, boost::no_property,
                                                 boost::no_property, uint32_t, uint32_t>;

// This constructor's counting sort is stable, so each vertex keeps its edges in order.
Graph make_graph(int32_t vertex_count, std::span<const Edge> edges) {
  return {boost::edges_are_unsorted_multi_pass, edges.begin(), edges.end(), static_cast<uint32_t>(vertex_count)};
}

struct RecordDiscoveries : boost::default_dfs_visitor {
  std::vector<int32_t>* order;
  void discover_vertex(uint32_t vertex, const Graph& /*graph*/) const {
    order->push_back(static_cast<int32_t>(vertex));
  }
};

struct MarkTargets : boost::default_bfs_visitor {
  std::vector<bool>* reached;
  void examine_edge(Graph::edge_descriptor edge, const Graph& graph) const {
    (*reached)[boost::target(edge, graph)] = true;
  }
};

}  // namespace

std::vector<int32_t> compute_preorder(int32_t vertex_count, std::span<const Edge> edges, int32_t start) {
  std::vector<int32_t> order;
  order.reserve(vertex_count);
  std::vector<boost::default_color_type> colors(vertex_count, boost::white_color);
  boost::depth_first_visit(make_graph(vertex_count, edges), start, RecordDiscoveries{{}, &order}, colors.data());
  return order;
}

std::vector<bool> find_reachable(int32_t vertex_count, std::span<const Edge> edges, std::span<const int32_t> sources) {
  std::vector<bool> reached(vertex_count);
  std::vector<boost::default_color_type> colors(vertex_count, boost::white_color);
  boost::queue<uint32_t> queue;
  boost::breadth_first_visit(make_graph(vertex_count, edges), sources.begin(), sources.end(), queue,
                             MarkTargets{{}, &reached}, colors.data());
  return reached;
}

}  // namespace rankdiff
