#pragma once

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/graph/tree/merged_graph.hpp"

namespace rankdiff {

// The result of applying the user's layer mapping to the target's names.
struct Aliases {
  FlatMap<Symbol, Symbol> paths;                   // target path to mapped path, for renamed modules
  std::vector<std::pair<int32_t, int32_t>> calls;  // (target, golden) indices of mapped API calls
  std::vector<std::string> used_entries;           // mapping entries that resolve to a name in the golden run
};

Aliases apply_mapping(const Tree& target, const Tree& golden, const Rules& rules);

}  // namespace rankdiff
