#pragma once

#include <string_view>

#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

// The tensor metadata in the pickle of a `.pt` file, not yet validated against the storage.
struct SavedTensor {
  TensorView view;  // view.data is null
  int64_t offset_elements = 0;
  std::string_view storage_key;
  int64_t storage_bytes = 0;
};

// Throws unless the pickle holds one dense tensor or parameter, or a container in which `key` names one.
SavedTensor parse_saved_tensor(std::string_view pickle_bytes, std::string_view key = {});

}  // namespace rankdiff
