#include "rankdiff/report/layers.hpp"

#include <algorithm>

#include "rankdiff/analysis/result/module_layers.hpp"

namespace rankdiff {

LayerIndex::LayerIndex(const ResultFile& result) {
  Tables tables;
  result.read_table(modules_table, tables);
  // Files of earlier releases lack the column.
  if (std::ranges::all_of(tables.modules, [](const ModuleRow& row) { return is_empty(row.layer); }))
    assign_layers(tables.modules);
  for (const ModuleRow& row : tables.modules) layer_by_module_[row.module] = row.layer;
}

}  // namespace rankdiff
