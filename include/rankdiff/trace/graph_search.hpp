#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

// Graph searches for the call trees and the causal graph. Only search.cpp includes Boost.Graph, which compiles slowly.
namespace rankdiff {

using Edge = std::pair<int32_t, int32_t>;

// Returns the vertices reachable from `start` in depth-first preorder. Each vertex's edges are followed in input order.
std::vector<int32_t> compute_preorder(int32_t vertex_count, std::span<const Edge> edges, int32_t start);

// For each vertex, whether a path of at least one edge leads to it from one of `sources`.
std::vector<bool> find_reachable(int32_t vertex_count, std::span<const Edge> edges, std::span<const int32_t> sources);

}  // namespace rankdiff
