#pragma once

#include <array>
#include <optional>
#include <vector>

#include "rankdiff/analysis/align/row_assembly.hpp"
#include "rankdiff/analysis/align/sample_pairs.hpp"

namespace rankdiff {

// How the rows of two tensors were paired.
enum class RowPairing : uint8_t {
  none,           // their shapes do not correspond
  by_token,       // there is one RowError for each of SamplePairs::tokens
  by_sample,      // each sample has the same number of rows
  by_index,       // as they are stored, in corresponding micro-batches
  summed,         // after each run's micro-batches were added
  by_value,       // each with the nearest one, as an expert's tokens must be
  by_statistics,  // not at all: the tensors have the same size, and only their statistics are compared
};

// The squared norms of one pair of rows and of their difference, and their dot product, in units of
// RowErrors::energy_unit.
struct RowError {
  float target = 0, golden = 0, difference = 0, product = 0;
  std::array<uint16_t, 2> micro_batches{};
  int32_t rank = RowMatrix::several_ranks;  // of the target

  bool is_finite() const { return std::isfinite(target + golden + difference); }
};

// The differences between two assembled tensors.
struct RowErrors {
  RowPairing pairing = RowPairing::none;
  std::vector<RowError> rows;
  double energy_unit = 1;
  // The norm of the difference over the larger of the two tensors' norms. It leaves out rows that are not finite.
  double relative_l2 = INFINITY;
  // The constant factor that brings the golden tensor closest to the target, and the relative error that remains.
  double factor = NAN, factor_residual = INFINITY;
  double row_direction_error = INFINITY;  // the error that remains if each row has a factor of its own
  int64_t unmatched_count = 0;            // rows of both tensors that pairing by value left over
  double unmatched_energy = 0;            // their fraction of the squared norms
  std::array<int64_t, 2> non_finite_counts{};
  bool is_by_norms = false;  // the columns are in different orders, so only the rows' norms are compared
};

// Which pairings make sense for a slot.
struct RowPairingOptions {
  const SamplePairs* samples = nullptr;  // null for a parameter-shaped slot
  bool is_gradient = false;              // micro-batches add up
  bool may_reorder_rows = false, may_reorder_columns = false, may_pad_rows = false;
  bool has_routed_rows = false;  // the rows are the tokens of experts, whose order depends on the layout
  bool ignores_scale = false;    // choose the pairing by the rows' directions
  bool splits_elements = false;  // the rows of the matrices are single elements
  std::array<int, 2> replica_counts = {1, 1};
  double sufficient_error = 0;  // no other pairing is tried once one is this close
};

// The measure by which arrangements and pairings compete.
double get_pairing_cost(const RowErrors& errors, const RowPairingOptions& options);

// Tries the pairings that the shapes permit, and returns the errors of the closest one.
RowErrors compare_rows(std::array<MicroBatchRows, 2> tensors, const RowPairingOptions& options);

// Compares Max, Min and Norm. The result has one row.
RowErrors compare_statistics(const Statistics& target, const Statistics& golden);

}  // namespace rankdiff
