#pragma once

#include <array>
#include <vector>

#include "rankdiff/analysis/measure/row_measurement.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/core/status.hpp"

// Tests a tensor's errors against those that its inputs carried. docs/tolerances.md derives the limits.
namespace rankdiff {

// The slopes of one or several tensors. The range includes 0.
struct SlopeRange {
  double min = 0, max = 0, standard_error = 0;

  void merge(const SlopeRange& other);
};

// The round-off that one or several tensors carry. All errors are relative.
struct ErrorProfile {
  double l2 = 0;           // without outlying rows, such as tokens that went to other experts
  double total_l2 = 0;     // with them
  SlopeRange slope;        // with about equal weights for all rows
  SlopeRange total_slope;  // of the whole tensor, as a sum over its rows inherits it
  // The error of each row. Profiles with equal `row_space` have the same rows.
  uint64_t row_space = 0;
  std::vector<float> rows;
  double worst_row = 0;
  double worst_foreign_row = 0;  // of the tensors whose rows are others than `rows`
  int64_t unmatched_count = 0;   // rows that pairing by value left over

  // Keeps the larger of each error.
  void merge(const ErrorProfile& other);
};

// What is known of the computation that produced a tensor.
struct Computation {
  double gain = 0;             // how much it may amplify the inputs' L2 error
  double row_gain = INFINITY;  // the error of one row
  double slope_gain = 0;       // and their slope
  double rounding = 0;         // its own relative error
  double epsilon = 0;
  double storage_error = 0;   // of one final rounding to fp8, which nothing amplifies
  double flip_error = 0;      // the L2 error from elements at which a derivative jumps
  double reference_norm = 0;  // the norm of the terms of a sum that may cancel
  double extra_slope = 0;
  int64_t outlier_count = 0;  // rows that a hidden selection may have changed
  bool mixes_rows = true;
  bool has_cancelling_rows = false;  // as a gradient has: a small row may be a difference of terms of the mean size
  LimitSource limit_source = LimitSource::inputs;
};

enum class RowTest : uint8_t { l2, slope, worst_row };

struct RowTestResult {
  struct Outcome {
    double value = 0, limit = INFINITY;

    double get_ratio() const { return value == 0 ? 0 : value / limit; }
  };
  std::array<Outcome, 3> outcomes;  // by RowTest
  double slope = 0;                 // the logarithm of the ratio of the norms, to first order
  double slope_error = 0;
  double inherited_error = 0;  // the L2 error that went in, with the computation's own rounding
  double row_gain = NAN;       // the largest error of a row over what went into that row
  double gain = NAN;           // the L2 error over what went in
  double typical_row_limit = INFINITY;
  int64_t worst_row = -1;  // an index into RowErrors::rows
  int64_t failed_row_count = 0;
  LimitSource limit_source = LimitSource::inputs;
  ErrorProfile profile;

  const Outcome& get_outcome(RowTest test) const { return outcomes[std::to_underlying(test)]; }
  RowTest find_worst_test() const;
  double get_worst_ratio() const { return get_outcome(find_worst_test()).get_ratio(); }
  bool passes() const { return get_worst_ratio() <= 1; }
};

// Tests the L2 error, the slope and the worst row.
RowTestResult test_rows(const RowMeasurement& measurement, const ErrorProfile& inputs, const Computation& computation,
                        const RowLimits& limits);

// Tests integers, which must be equal unless they select among nearly equal scores. `score_error` is the relative
// error of those scores; 0 if there are none.
RowTestResult test_selection(const RowMeasurement& measurement, const ErrorProfile& inputs, double score_error,
                             const RowLimits& limits);

// What an optimizer's step started from.
struct UpdateInputs {
  std::vector<const RowErrors*> rows;  // of the gradient and the state
  ErrorProfile profile;
  double rounding_norm = 0;    // the norm of the error from rounding the new weight
  double systematic_norm = 0;  // the part of it that may have one sign
};

// An optimizer such as Adam turns an error in the sign of a small gradient into a whole step. That leaves the norm of
// the update as it is, so the slope is the sharp test. Rows whose gradient is mostly round-off do not count; the
// result has no limits if all are.
RowTestResult test_update(const RowMeasurement& measurement, const UpdateInputs& inputs, const RowLimits& limits);

}  // namespace rankdiff
