#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "rankdiff/core/dtype.hpp"

// Result files store the numeric values of these enums: only append enumerators.

namespace rankdiff {

// scope: a node without a call counter, such as `optimizer`. collection: groups the API calls between two modules.
// update: what a step did to one module's parameters and buffers.
enum class NodeKind : uint8_t { module, api, gradient, scope, collection, update };

enum class ValueKind : uint8_t { tensor, integer, real, text, sizes, group, device, unmeasured };

enum class Section : uint8_t {
  input,
  parameter,
  output,
  gradient,  // of a parameter, from one backward pass
  buffer,
  setting,  // a scalar attribute of a module, or a hyperparameter
  // The sections of an update, in the order in which they are computed.
  reduced_gradient,  // before clipping
  final_gradient,    // as the optimizer consumes it
  update,
  optimizer_state,
  updated_buffer,
};
enum class Operation : uint8_t {
  send,
  receive,
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  reduce,
  gather,
  scatter,
  barrier,
};

enum Side : uint8_t { target_side, golden_side, baseline_side };
inline Side get_other_side(Side side) { return side == target_side ? golden_side : target_side; }

enum class Status : uint8_t { pass, warning, error, unjudged, unmatched };
inline constexpr int status_count = 5;
inline bool is_judged(Status status) { return status != Status::unjudged && status != Status::unmatched; }
// True if `first` takes precedence over `second` when a node's status is derived from its slots.
bool has_higher_status_priority(Status first, Status second);
// Returns 0 for pass, 0.5 for warning, 1 for error, and NaN for unjudged and unmatched.
float get_precision_index(Status status);

enum class Cause : uint8_t { none, origin, inherited };
enum class Direction : uint8_t { forward, backward };
enum class Overflow : uint8_t { none, medium, high, critical };
// `unknown`: no placement is consistent with the ranks' values.
enum class Placement : uint8_t { absent, single, replicated, sharded, partial, unknown };
// What two calls were paired by: their names, the user's mapping, their weights, their input and output values, their
// position in the data flow graph, or only their order among their siblings.
enum class Basis : uint8_t { none, name, mapping, weights, values, flow, order };
// Why a node with recorded values has no counterpart in the other run.
enum class UnmatchedReason : uint8_t {
  none,
  fused,
  communication,
  other_calls,
  other_level,
  other_ranks,
  optimizer,
  other_modules,
};
inline constexpr int unmatched_reason_count = static_cast<int>(UnmatchedReason::other_modules) + 1;
// Where the limits of a sketch come from.
enum class LimitSource : uint8_t { none, inputs, peers, baseline, rule };

enum class OptionalBool : uint8_t { unrecorded, no, yes };

enum class Reason : uint8_t {
  // Error kinds.
  non_finite,
  missing_reduction,
  replica_mismatch,
  structure,
  parameter,
  input,
  scale,
  argument,
  dtype,
  checksum,
  value,
  // For Status::pass.
  within_tolerance,
  mean_agrees,
  elements_agree,
  checksums_agree,
  equal,
  consistent,
  // For Status::unjudged.
  no_data,
  no_statistics,
  ignored,
  contained,
  unconfirmed,
  sizes_differ,
  ranks_missing,
  // For Status::unmatched.
  no_partner,
  fused,
  // An error kind.
  update,
  // Suppressions. `contained`, `sizes_differ` and `fused` above are suppressions too.
  layout_factor,
  layout_argument,
  setting,
  like_its_weight,
  reduced_later,
  reordered,
  rerouted,
  before_reduction,
  incidental,
  other_call,
  shared_overflow,
  in_reduction,
  sliced,
  drift,
  last_token,
  other_boundary,
  accepted,
  padding,
  // For Status::pass.
  sketches_agree,
  // A suppression.
  batch_dependent,
  // For Status::unjudged.
  not_measured,
};
inline constexpr int reason_count = static_cast<int>(Reason::not_measured) + 1;
// True if `first` takes precedence over `second` as the kind of an error. Error kinds precede all other reasons.
bool has_higher_reason_priority(Reason first, Reason second);
inline Reason get_higher_priority_reason(Reason a, Reason b) { return has_higher_reason_priority(b, a) ? b : a; }

// Returns the names of an enum's values, indexed by value. The argument only selects the overload.
std::span<const std::string_view> get_names(Side);
std::span<const std::string_view> get_names(Status);
std::span<const std::string_view> get_names(Cause);
std::span<const std::string_view> get_names(Direction);
std::span<const std::string_view> get_names(Overflow);
std::span<const std::string_view> get_names(Placement);
std::span<const std::string_view> get_names(Basis);
std::span<const std::string_view> get_names(UnmatchedReason);
std::span<const std::string_view> get_names(OptionalBool);
std::span<const std::string_view> get_names(LimitSource);
std::span<const std::string_view> get_names(Reason);
std::span<const std::string_view> get_names(NodeKind);
std::span<const std::string_view> get_names(ValueKind);
std::span<const std::string_view> get_names(Section);
std::span<const std::string_view> get_names(Operation);
std::span<const std::string_view> get_names(DType);

template <class Enum>
  requires requires(Enum value) { get_names(value); }
std::string_view get_name(Enum value) {
  return get_names(value)[std::to_underlying(value)];
}

}  // namespace rankdiff
