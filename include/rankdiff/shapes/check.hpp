#pragma once

#include <string>
#include <vector>

#include "rankdiff/shapes/model.hpp"

namespace rankdiff {

// One violation of a law by the operators of a LawRow.
struct LawViolation {
  int32_t row = 0;
  std::string path;  // folded path of the violating operators
  size_t call_count = 0;
  Symbol slot{};       // empty if a table row differs in its number of tensors or their ranks
  int dimension = -1;  // -1 if the tensor's rank differs
  std::string law, expected;
  std::vector<std::string> observed;
  std::vector<int> sources;  // sorted
};

struct ShapeCheck {
  std::vector<LawViolation> violations;
  // Numbers of dimensions, over distinct shapes. Undecided: the law is irregular, undetermined or missing.
  int64_t agreeing_count = 0, violating_count = 0, undecided_count = 0;
};

ShapeCheck check_shapes(const ShapeObservations& observations, const ShapeModel& model);

}  // namespace rankdiff
