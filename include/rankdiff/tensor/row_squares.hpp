#pragma once

#include <vector>

#include "rankdiff/tensor/assembly.hpp"
#include "rankdiff/tensor/kernels.hpp"

namespace rankdiff {

// Takes real-valued, two-dimensional assemblies of the same shape. A row's error is finite only if its elements are.
std::vector<kernels::SquaredSums> sum_squares_by_row(const Assembly& target, const Assembly& golden);

}  // namespace rankdiff
