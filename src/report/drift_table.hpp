#pragma once

#include <functional>

#include "rankdiff/store/reader.hpp"

// What the tables of drift.cpp and history.cpp share.
namespace rankdiff {

// Groups consecutive steps into at most `max_columns` columns. `steps` must be sorted, and outlive this object.
class StepColumns {
 public:
  StepColumns(std::span<const int> steps, size_t max_columns);

  size_t size() const { return (steps_.size() + steps_per_column_ - 1) / steps_per_column_; }
  // Requires at least one step.
  size_t find_column(int step) const;
  std::vector<std::string> format_names() const;

 private:
  std::span<const int> steps_;
  size_t steps_per_column_;
};

// Calls `visit` with each node, its row, and its slots if `needs_slots` selects it. Reads the result in batches.
void visit_nodes(const ResultFile& result, const std::function<bool(const NodeRow&)>& needs_slots,
                 const std::function<void(const NodeRow&, int64_t, std::span<const SlotRow>)>& visit);

// Returns `mlp.weight` for the module `mlp` and the slot `parameters.weight`, and `module` alone if `slot` is empty.
std::string format_weight_name(Symbol module, Symbol slot);

}  // namespace rankdiff
