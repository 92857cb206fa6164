#pragma once

#include <string>
#include <vector>

#include "rankdiff/tensor/error_report.hpp"

namespace rankdiff {

struct ReportedTensor {
  std::string role, path;
  DType dtype;
  Extents shape;
};

// Returns the text that `rankdiff tensor` prints.
std::string format_tensor_report(const ErrorReport& report, const std::vector<ReportedTensor>& tensors);

// Returns the JSON that `rankdiff tensor --summary` writes.
std::string format_tensor_report_json(const ErrorReport& report);

}  // namespace rankdiff
