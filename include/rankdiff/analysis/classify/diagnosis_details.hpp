#pragma once

#include <optional>
#include <string_view>

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/audit/violation.hpp"
#include "rankdiff/analysis/classify/row_evidence.hpp"

// The values that support a Diagnosis. The report words them, and decides nothing itself.
namespace rankdiff {

// The parallel size that equals the factor of a root cause of kind `scale`.
struct ParallelSizeFactor {
  Side side = target_side;
  std::string_view axis;  // "tp", "dp", "cp", "ep" or "pp"
  int size = 1;
  bool is_reciprocal = false;  // the factor is 1 / size
};

// Where the error starts along the sequence, if the tokens before it agree.
struct ErrorStart {
  enum class Boundary : uint8_t {
    none,
    packed_document,  // the first document of each packed sequence agrees
    decoded_tokens,   // the prompt agrees, and the tokens that were decoded through the cache do not
    second_call,      // `position` is the length of the first of several pooled calls
  };

  Boundary boundary = Boundary::none;
  int64_t position = 0;  // not set for `packed_document`
};

// All compared weights of the work item, for a root cause of kind `parameter`.
struct WeightComparison {
  int compared_count = 0, differing_count = 0, identical_count = 0;
  Symbol common_module_type{};  // set if several weights differ and all belong to modules of one class

  // For Diagnosis::weight_cast: the run whose weight was rounded, and the dtype that it was rounded to.
  Side cast_side = target_side;
  DType cast_dtype = DType::unknown;
  // For Diagnosis::wrong_weight: the link whose golden weight has the Max and Min of the target's weight.
  uint32_t similar_link = no_link;
};

struct DiagnosisDetails {
  bool is_unmatched_module = false;  // only one run has the module; no other member is set then
  Violation violation;               // of the audit that found the root cause, if one did
  std::optional<ErrorStart> error_start;
  ParallelSizeFactor parallel_size;  // for Diagnosis::parallel_size_factor
  std::optional<RowEvidence> rows;   // if it was found in sketched rows
  WeightComparison weights;
  uint32_t pooled_gradient_count = 0;  // for Diagnosis::flat_gradient_buffer
};

}  // namespace rankdiff
