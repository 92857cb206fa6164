#include "rankdiff/trace/causal_order.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "rankdiff/trace/graph_search.hpp"

namespace rankdiff {

std::vector<bool> find_preceded_events(std::span<const Event> events, std::span<const Rendezvous> rendezvous) {
  struct Point {
    int32_t rank;
    uint32_t time;
    int phase;  // within one call: sends (0), then blocking operations (1), then events (2)
    int32_t vertex;
    auto operator<=>(const Point&) const = default;
  };
  std::vector<Point> points;
  auto vertex_count = static_cast<int32_t>(events.size());
  for (int32_t i = 0; i < vertex_count; ++i) {
    for (const int rank : events[i].ranks) points.push_back({rank, events[i].time, 2, i});
  }
  // The members of a collective share one vertex. A send and its receive have one vertex each, joined by an edge.
  std::map<std::tuple<Symbol, Operation, uint32_t>, int32_t> links;
  std::vector<Edge> edges;
  for (const Rendezvous& sync_point : rendezvous) {
    const bool receives = sync_point.operation == Operation::receive;
    const auto [link, is_new] = links.try_emplace(
        {sync_point.channel, receives ? Operation::send : sync_point.operation, sync_point.sequence}, vertex_count);
    if (is_new) {
      edges.emplace_back(vertex_count, vertex_count + 1);
      vertex_count += 2;
    }
    points.push_back(
        {sync_point.rank, sync_point.time, sync_point.operation == Operation::send ? 0 : 1, link->second + receives});
  }
  std::ranges::sort(points);
  for (size_t i = 1; i < points.size(); ++i) {
    if (points[i].rank == points[i - 1].rank) edges.emplace_back(points[i - 1].vertex, points[i].vertex);
  }
  std::vector<int32_t> sources(events.size());
  std::iota(sources.begin(), sources.end(), 0);
  std::vector<bool> reached = find_reachable(vertex_count, edges, sources);
  reached.resize(events.size());
  return reached;
}

}  // namespace rankdiff
