// Converts the metrics of two tensors to the TensorRow that a result file stores.
#pragma once

#include <array>

#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/tensor/metrics.hpp"

namespace rankdiff {

// Returns the relative L2 error, or infinity if an element is finite on only one side.
double get_relative_error(const TensorMetrics& metrics);
double get_relative_error(const SourceError& source);

TensorRow make_tensor_row(const TensorMetrics& metrics);
// Sets only the metrics that can be estimated from sketches.
TensorRow make_estimated_tensor_row(const TensorMetrics& metrics);

// Returns the error of the row at `position`, relative to the RMS of the golden rows' norms.
double compute_row_error(std::array<Assembly, 2> sketches, const Extents& position,
                         const TensorMetrics& tensor_metrics);

}  // namespace rankdiff
