#pragma once

#include <array>
#include <concepts>
#include <optional>

#include "rankdiff/graph/merge/pooling.hpp"

// docs/tolerances.md derives the measures.
namespace rankdiff {

// The error of Max and Min is relative to the largest magnitude, that of the Mean to the RMS, and that of the Norm to
// the Norm.
enum Measure : uint8_t { extremes_measure, mean_measure, norm_measure, elementwise_measure };
using PerMeasure = std::array<double, 4>;

struct Tolerance {
  PerMeasure relative{};
  // The epsilon to which the Mean and the Norm were rounded when they were recorded.
  double recording_epsilon = 0;
  // The minimum RMS that errors are relative to, because a sum that cancels keeps the round-off of its terms.
  double min_rms = 0;
  bool has_exact_norms = false;  // both Norms were computed on accelerators
};

struct Deviation {
  PerMeasure errors{};              // excluding the round-off of recording
  double error = 0, tolerance = 0;  // of the measure with the largest ratio of error to tolerance
  Measure worst_measure = extremes_measure;
  bool is_measured = false;
  // True if the Mean is well above its tolerance. Means near zero always match, and so do their sums.
  bool is_mean_informative = false;

  double get_error_ratio() const { return error == 0 ? 0 : error / tolerance; }
  bool is_within_tolerance() const { return is_measured && error <= tolerance; }
};

// A description of a tensor, such as its statistics or its elements, that can be merged from those of its shards or
// partial sums.
template <class Kind>
concept MergeableEvidence = requires(Kind merged, Kind piece, Axis axis) {
  merged.join(std::move(piece), axis);  // appends the next shard along `axis`
  merged.add(std::move(piece));         // adds another partial sum
};

template <MergeableEvidence Kind>
void merge_piece(std::optional<Kind>& merged, std::optional<Kind> piece, Axis axis, bool is_sum) {
  if (!piece) return;
  if (!merged) {
    merged = std::move(piece);
  } else if (is_sum) {
    merged->add(std::move(*piece));
  } else {
    merged->join(std::move(*piece), axis);
  }
}

// Merges a slot's members as `axes` specifies, calling `read_member(value)` for each member that is included.
template <MergeableEvidence Kind, class ReadMember>
std::optional<Kind> merge_members(const Members& members, const std::array<CombineMode, 3>& axes, int replica,
                                  ReadMember&& of_member) {
  const Operand& operand = members.get_operand();
  const auto merge_range = [&](Axis axis, uint32_t count, bool is_sum, const auto& read_at) {
    std::optional<Kind> merged;
    for (uint32_t index = 0; index < count; ++index) merge_piece<Kind>(merged, read_at(index), axis, is_sum);
    return merged;
  };
  const auto merge_axis = [&](Axis axis, const auto& read_at) {
    return merge_range(axis, members.get_size_along(axis), axes[axis] == CombineMode::sum, read_at);
  };
  return merge_range(outer_axis, operand.piece_count, false, [&](uint32_t piece) {
    return merge_axis(micro_batch_axis, [&](uint32_t micro_batch_index) {
      return merge_axis(outer_axis, [&](uint32_t outer) {
        const uint32_t row =
            micro_batch_index * operand.grid.outer + piece * members.get_size_along(outer_axis) + outer;
        return merge_axis(inner_axis, [&](uint32_t inner) {
          const uint32_t cell = row * operand.grid.inner + inner;
          return members.includes_member(cell, axes, replica) ? of_member(*operand.members[cell].value)
                                                              : std::optional<Kind>();
        });
      });
    });
  });
}

}  // namespace rankdiff
