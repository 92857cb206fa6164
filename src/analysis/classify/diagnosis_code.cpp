#include "rankdiff/analysis/classify/diagnosis_code.hpp"

#include <array>
#include <utility>

namespace rankdiff {

std::span<const std::string_view> get_names(Diagnosis /*unused*/) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"none", "dropout", "batch_statistics", "matmul_tf32", "matmul_fp8", "flat_gradient_buffer",
       "parallel_size_factor", "weight_cast", "wrong_weight", "spike"});
  static_assert(names.size() == std::to_underlying(Diagnosis::spike) + 1U);
  return names;
}

}  // namespace rankdiff
