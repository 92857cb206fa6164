#pragma once

#include <optional>
#include <string>

#include "rankdiff/store/reader.hpp"

namespace rankdiff {

struct NodeQuery {
  std::string name;  // a node's name on either side, a module's path, a pattern with `*`, or `#<row>`
  std::optional<int64_t> step, replica, micro_step;
};

// Formats the slots, ranks, stack and reasons of the node that matches `query`. If several match, it shows an origin,
// error or warning first, and lists the others.
std::string format_node_details(const ResultFile& file, const NodeQuery& query);

}  // namespace rankdiff
