#include "rankdiff/analysis/classify/parallel_size.hpp"

#include <cmath>

namespace rankdiff {

std::optional<ParallelSizeMatch> match_parallel_size(double factor, std::span<const double> sizes, double tolerance) {
  for (size_t index = 0; index < sizes.size(); ++index) {
    if (std::abs(factor / sizes[index] - 1) < tolerance) return ParallelSizeMatch{index, false};
    if (std::abs(factor * sizes[index] - 1) < tolerance) return ParallelSizeMatch{index, true};
  }
  return std::nullopt;
}

}  // namespace rankdiff
