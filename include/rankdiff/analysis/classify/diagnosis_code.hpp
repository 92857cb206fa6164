#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "rankdiff/core/status.hpp"

namespace rankdiff {

// The probable explanation of a root cause, beyond its kind. The names are stored in the summary: append only.
enum class Diagnosis : uint8_t {
  none,
  dropout,               // the runs drew different random masks
  batch_statistics,      // the call normalizes over its micro-batch, and the runs split the batch differently
  matmul_tf32,           // the error starts in the first matmuls and has the size of TF32 round-off
  matmul_fp8,            // likewise for FP8
  flat_gradient_buffer,  // one run keeps several gradients in a flat buffer, so they are only compared together
  parallel_size_factor,  // the value is scaled by a parallel size or by its reciprocal
  weight_cast,           // one run's weight equals the other's after a cast to a 16-bit dtype
  wrong_weight,          // the target's weight has the Max and Min of another weight of the golden run
  spike,                 // a value of one run jumps against its own history
};

std::span<const std::string_view> get_names(Diagnosis);

}  // namespace rankdiff
