#pragma once

#include <string_view>

#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

// Returns a view of the tensor in `file_bytes`, which `torch.save` wrote. `key` selects one of several tensors.
TensorView parse_pt(std::string_view file_bytes, std::string_view key = {});

}  // namespace rankdiff
