#pragma once

#include <string_view>

#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

// Returns a view of the array in `file_bytes`, the contents of a `.npy` file.
TensorView parse_npy(std::string_view file_bytes);

}  // namespace rankdiff
