#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include "rankdiff/core/dtype.hpp"
#include "rankdiff/core/status.hpp"
#include "rankdiff/core/symbol.hpp"

namespace rankdiff {

// Flags for the statistics that a record contains. A missing statistic is distinct from one that is NaN.
enum KnownField : uint8_t { known_extremes = 1, known_mean = 2, known_norm = 4, known_checksum = 8 };

struct Statistics {
  double max = 0, min = 0, mean = 0, norm = 0;
};

// One leaf of a dump entry. For a scalar, the statistics are those of that single number.
struct Value {
  Statistics stats;
  uint64_t checksum = 0;  // in our recorder's traces, a hash of the rows and of `piece_begin`, without known_checksum
  // For a parameter's gradient, which is a running sum: its Mean and Norm after the previous micro-batch.
  float previous_mean = 0, previous_norm = 0;
  // A tensor's dimensions, a Size's numbers or a group's ranks.
  Symbol list{};
  // A string, or the digits of integers that a double cannot represent. For a DTensor: the size of its mesh's last
  // dimension, followed by the mesh's ranks.
  Symbol detail{};
  Symbol file{};
  ValueKind kind = ValueKind::tensor;
  DType dtype = DType::unknown;
  uint8_t known_fields = 0;
  bool records_requires_grad : 1 = false, requires_grad : 1 = false;
  bool is_dtensor : 1 = false, declared_sharded : 1 = false, declared_partial : 1 = false;
  bool has_previous : 1 = false;
  bool may_be_in_reduction : 1 = false;  // a gradient that was read just after its bucket's reduction began
  bool is_fully_masked : 1 = false;      // the recorder counted every element as masked

  void visit_symbols(auto&& visit) { visit(list), visit(detail), visit(file); }

  bool is_tensor() const { return kind == ValueKind::tensor; }
  bool is_float_tensor() const { return is_tensor() && is_floating(dtype); }
  bool has_field(KnownField field) const { return (known_fields & field) != 0; }
  std::span<const int64_t> get_shape() const { return get_list(list); }
  int64_t get_element_count() const {
    int64_t product = 1;
    for (const int64_t size : get_shape()) product *= size;
    return product;
  }
  // A constant does not identify its producer: many ranks hold the same zeros.
  bool is_constant() const { return has_field(known_extremes) && stats.max == stats.min; }
  // True for all zeros or all ones, which many unrelated tensors are.
  bool is_all_zeros_or_ones() const { return is_constant() && (stats.max == 0 || stats.max == 1); }
  // Uses only Max and Min, because an fp16 Norm or Mean can overflow on finite data.
  bool is_non_finite() const {
    return has_field(known_extremes) && !(std::isfinite(stats.max) && std::isfinite(stats.min));
  }
  // Attention masks contain -inf.
  bool may_be_mask() const { return stats.min == -INFINITY && (std::isfinite(stats.max) || is_fully_masked); }
  // For a token mask: true if it contains both 0 and 1.
  bool marks_padding() const { return has_field(known_extremes) && stats.min == 0 && stats.max == 1; }
  bool has_overflow() const { return is_tensor() && is_non_finite() && !may_be_mask(); }
};

// True if all recorded data is bitwise equal. Ignores the mesh of DTensors, which differs between replicas.
inline bool are_identical(const Value& a, const Value& b) {
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): NaN must equal NaN
  return std::memcmp(&a.stats, &b.stats, sizeof a.stats) == 0 && a.list == b.list && a.checksum == b.checksum &&
         a.known_fields == b.known_fields && (a.detail == b.detail || (a.is_dtensor && b.is_dtensor));
}

// A hash that is equal for a tensor and its views and copies, used to track a value from call to call.
uint64_t compute_fingerprint(const Value& value);

// A hash that is equal for values that are_identical() accepts.
uint64_t hash_contents(const Value& value);

// True if two different tensors are unlikely to have these statistics, even at 8 bits of precision.
bool is_distinctive(const Value& value);

// Value::file starts with this character if it is a location in the recorder's sketch file.
inline constexpr char sketch_prefix = '\0';

// Prefixes a Value::file with the index of the continuation step whose directory contains it. split_file_name() is the
// inverse.
Symbol add_continuation_prefix(Symbol file, int continuation_index);
struct FileName {
  int continuation_index = -1;
  std::string_view name;

  bool is_sketch() const { return name.starts_with(sketch_prefix); }
};
FileName split_file_name(Symbol file);

// For example "[24, 2, 64]".
std::string format_list(std::span<const int64_t> numbers);
// Formats a value that is not a tensor as Python would.
std::string format_scalar(const Value& value);

// Returns the statistics of two disjoint shards together, which have `first_count` and `second_count` elements. A NaN
// in either shard propagates.
Statistics merge_shard_statistics(const Statistics& first, double first_count, const Statistics& second,
                                  double second_count);

// Accumulates the statistics of the disjoint parts of a tensor.
class StatisticsPool {
 public:
  void add(const Value& part);
  double get_element_count() const { return element_count_; }
  uint8_t get_known_fields() const { return element_count_ != 0 ? known_fields_ : 0; }
  Statistics get_stats() const { return stats_; }

 private:
  Statistics stats_;
  double element_count_ = 0;
  uint8_t known_fields_ = known_extremes | known_mean | known_norm;
};

// True for the sections that a call produces, false for those that it consumes.
inline bool is_result(Section section) {
  return section == Section::output || section == Section::gradient || section >= Section::reduced_gradient;
}

// True for the sections that hold one tensor for each parameter: its gradients, its update and the optimizer's state.
inline bool is_derived_from_weight(Section section) {
  return section == Section::gradient || (section >= Section::reduced_gradient && section <= Section::optimizer_state);
}

struct Slot {
  Symbol name{};  // as in `input.0`, `input.mask`, `parameters.weight`, `output.0.1`, `parameters_grad.weight`
  Section section = Section::input;

  void visit_symbols(auto&& visit) { visit(name); }
  bool operator==(const Slot&) const = default;
};

}  // namespace rankdiff
