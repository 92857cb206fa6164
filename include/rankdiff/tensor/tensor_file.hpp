#pragma once

#include <string>

#include "rankdiff/tensor/mapped_file.hpp"
#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

// A NumPy `.npy` or PyTorch `.pt` file, detected from its content. Views stay valid when the object moves.
class TensorFile {
 public:
  // Throws an Error that includes `path`. `key` selects a tensor in a file that holds several, such as a state dict.
  explicit TensorFile(const std::string& path, std::string_view key = {});

  const TensorView& get_view() const { return view_; }

 private:
  MappedFile file_;
  TensorView view_;
};

}  // namespace rankdiff
