#pragma once

#include <cstdlib>

#include "rankdiff/tensor/bitwise_equality.hpp"
#include "rankdiff/tensor/metrics.hpp"

namespace rankdiff::test {

// Reads a view that a parser accepted, so that the sanitizers detect any element outside the input.
inline void exercise_view(TensorView view) {
  // A broadcast view can be huge, so narrow it to its last elements, which have the highest addresses.
  for (int d = 0; d < std::ssize(view.shape) && count_elements(view.shape) > 4096; ++d) {
    view = narrow_dimension(view, d, view.shape[d] - 1, 1);
  }
  const Assembly tensor = make_assembly(view);
  const TensorMetrics metrics = compare_tensors(tensor, tensor);
  if (!is_bitwise_equal(view, view) || metrics.relative_l2 != 0 || metrics.non_finite.count_unshared() != 0)
    std::abort();
}

}  // namespace rankdiff::test
