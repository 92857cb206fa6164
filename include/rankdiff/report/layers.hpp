#pragma once

#include "rankdiff/core/hash.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {

// Maps module paths to layers, from the `layer` column of a result's modules table.
class LayerIndex {
 public:
  explicit LayerIndex(const ResultFile& result);

  // Returns the layer that contains `module`, such as `decoder.layers.2` or `embedding`; empty if it encloses layers.
  Symbol get_layer(Symbol module) const { return get_or_default(layer_by_module_, module, Symbol{}); }

 private:
  FlatMap<Symbol, Symbol> layer_by_module_;
};

}  // namespace rankdiff
