#pragma once

#include <span>
#include <vector>

#include "rankdiff/core/symbol.hpp"
#include "rankdiff/runtime/cluster.hpp"
#include "rankdiff/runtime/monitor.hpp"
#include "rankdiff/store/schema.hpp"

namespace rankdiff {

// Assigns the result's strings their indices, identically on every process. Strings are ordered by their first use in
// the blocks, so the indices do not depend on which process produced which block.
class StringTable {
 public:
  // Collective. The blocks of all processes are taken in process order.
  void add_blocks(std::span<const ColumnBlock> local_blocks, Cluster& cluster, Monitor& monitor);
  // Replaces the symbols of a block that was added by string indices. Thread-safe.
  void replace_symbols(ColumnBlock& block) const;
  // Returns the strings by index. `list` is an index into text_datasets.
  const std::vector<Symbol>& get_texts(size_t list) const { return lists_[list].texts; }

 private:
  struct StringList {
    std::vector<uint32_t> string_indices;  // by symbol; 0 if not yet assigned
    std::vector<Symbol> texts = {Symbol{}};
  };
  struct StringUse;

  std::vector<StringUse> find_new_strings(const ColumnBlock& block) const;

  std::array<StringList, text_datasets.size()> lists_;
};

}  // namespace rankdiff
