#pragma once

#include <span>

#include "rankdiff/analysis/result/tables.hpp"

namespace rankdiff {

// Sets `layer` in each row of `modules`, which must be a whole modules table. A layer is an item of an outermost
// numbered list (`decoder.layers.2`), or an outermost module that contains no such list (`embedding`). A module that
// encloses a numbered list (`decoder`) belongs to no layer.
void assign_layers(std::span<ModuleRow> modules);

}  // namespace rankdiff
