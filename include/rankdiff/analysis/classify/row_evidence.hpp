#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "rankdiff/analysis/align/match.hpp"

namespace rankdiff {

// What a fault looks like.
enum class FaultPattern : uint8_t {
  noise,             // spread over the tensor
  factor,            // one constant factor
  bias,              // the norm is too large or too small, under noise that is larger
  few_rows,          // a few tokens or rows
  from_position,     // all tokens from some position on
  integers,          // some integers differ
  shape,             // the tensors have different shapes
  one_run_only,      // the other run has no such tensor
  samples,           // the runs read different samples
  recomputation,     // a recomputed output differs from the first one
  replicas,          // data-parallel replicas of one run differ
  loss_factor,       // the backward pass starts with a factor that the reduction does not undo
  uneven_factors,    // the micro-batches' backward passes have factors that differ from each other
  reduction_factor,  // all gradients get one factor after the backward pass
};

// The numbers that describe a root cause that was found in sketched rows. report/row_explanation.hpp words them.
struct RowEvidence {
  FaultPattern pattern = FaultPattern::noise;
  double relative_l2 = NAN;
  double value = NAN, limit = NAN;  // of the test that failed most clearly
  double factor = NAN, max_factor = NAN;
  // The worst row. `sample` counts within the micro-batch; both it and `token` are -1 where they do not apply.
  int64_t row = -1, sample = -1, token = -1;
  double row_error = NAN;
  int64_t failed_row_count = 0, row_count = 0;
  uint16_t micro_batch_index = 0;
  // For FaultPattern::samples, by Side.
  std::array<int64_t, 2> sample_counts{}, duplicate_counts{};
  int64_t different_count = 0, unmatched_count = 0;
  bool counts_tokens = false;
  std::vector<uint32_t> setting_links;  // the settings and scalar arguments of the module that differ
};

}  // namespace rankdiff
