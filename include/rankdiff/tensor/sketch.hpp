#pragma once

#include <array>
#include <deque>
#include <optional>

#include "rankdiff/tensor/assembly.hpp"
#include "rankdiff/tensor/metrics.hpp"
#include "rankdiff/tensor/sketch_angles.hpp"

namespace rankdiff {

using SketchBuffers = std::deque<std::vector<double>>;

// Returns how many leading dimensions index the rows of the sketched pieces, or nullopt if no piece is sketched.
std::optional<int> count_row_dimensions(const Assembly& tensor);

// Returns the sketch of each row, as an assembly with the same sources and a last dimension of `sketch_width`. Pieces
// that hold elements are sketched here. Returns nullopt if a piece is complex, or if a sketched piece was transposed or
// sliced so that its columns no longer consist of whole sketched parts.
std::optional<Assembly> sketch_rows(const Assembly& tensor, int row_dimension_count, SketchBuffers& buffers);

// Converts the `metrics` that compare_tensors computed on two sketches into estimates for the original tensors.
// A sketch barely responds to a constant offset, so the recorded `golden_norm` is preferred whenever it is finite.
void estimate_from_sketches(TensorMetrics& metrics, double golden_norm);

}  // namespace rankdiff
