#pragma once

#include "rankdiff/analysis/align/match.hpp"

namespace rankdiff {

struct CallTraits {
  bool is_linear = false;     // it multiplies its one input by its one matrix
  bool is_same_code = false;  // both runs call a module of one class, with the same parameters and results
  bool has_weights = false, has_float_input = false;
  double output_rms = 0;
};

CallTraits describe_call(const Match& match, int32_t row);

}  // namespace rankdiff
