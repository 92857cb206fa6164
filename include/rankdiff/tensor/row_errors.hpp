#pragma once

#include <cmath>
#include <vector>

#include "rankdiff/tensor/assembly.hpp"

namespace rankdiff {

// Both functions take real-valued, two-dimensional assemblies of the same shape, with one row per token.

struct RowError {
  double squared_error = 0, squared_golden = 0;
  // For logits: the absolute difference in the log-probability of the golden run's most probable token.
  double log_probability_gap = NAN;

  void add(const RowError& other) {
    squared_error += other.squared_error;
    squared_golden += other.squared_golden;
    log_probability_gap = std::fmax(log_probability_gap, other.log_probability_gap);
  }
  float compute_relative_l2() const {
    return squared_error == 0 ? 0 : static_cast<float>(std::sqrt(squared_error / squared_golden));
  }
};

std::vector<RowError> compute_row_errors(const Assembly& target, const Assembly& golden, bool are_logits);

// Counts the tokens that the two runs route to different experts. A row lists expert ids in any order, or is a boolean
// mask over the experts.
int64_t count_rerouted_tokens(const Assembly& target, const Assembly& golden);

}  // namespace rankdiff
