#include "rankdiff/core/status.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace rankdiff {
namespace {

using Names = std::span<const std::string_view>;

template <class... Words>
constexpr auto make_name_array(Words... names) {
  return std::array<std::string_view, sizeof...(Words)>{names...};
}

constexpr auto sides = make_name_array("target", "golden", "baseline");
constexpr auto statuses = make_name_array("pass", "warning", "error", "unjudged", "unmatched");
constexpr auto causes = make_name_array("", "origin", "inherited");
constexpr auto directions = make_name_array("forward", "backward");
constexpr auto overflows = make_name_array("", "medium", "high", "critical");
constexpr auto placements = make_name_array("", "single", "replicated", "sharded", "partial", "unknown");
constexpr auto bases = make_name_array("", "name", "mapping", "weights", "values", "flow", "order");
constexpr auto flags = make_name_array("", "False", "True");
constexpr auto node_kinds = make_name_array("module", "api", "gradient", "scope", "collection", "update");
constexpr auto value_kinds =
    make_name_array("tensor", "integer", "real", "text", "sizes", "group", "device", "unmeasured");
constexpr auto sections =
    make_name_array("input", "parameter", "output", "gradient", "buffer", "setting", "reduced_gradient",
                    "final_gradient", "update", "optimizer_state", "updated_buffer");
constexpr auto operations = make_name_array("send", "receive", "all_reduce", "all_gather", "reduce_scatter",
                                            "all_to_all", "broadcast", "reduce", "gather", "scatter", "barrier");

constexpr auto reasons = make_name_array(
    "non_finite", "missing_reduction", "replica_mismatch", "structure", "parameter", "input", "scale", "argument",
    "dtype", "checksum", "value", "within_tolerance", "mean_agrees", "elements_agree", "checksums_agree", "equal",
    "consistent", "no_data", "no_statistics", "ignored", "contained", "unconfirmed", "sizes_differ", "ranks_missing",
    "no_partner", "fused", "update", "layout_factor", "layout_argument", "setting", "like_its_weight", "reduced_later",
    "reordered", "rerouted", "before_reduction", "incidental", "other_call", "shared_overflow", "in_reduction",
    "sliced", "drift", "last_token", "other_boundary", "accepted", "padding", "sketches_agree", "batch_dependent",
    "not_measured");
static_assert(reasons.size() == reason_count);
constexpr auto unmatched_reasons = make_name_array("", "fused", "communication", "other_calls", "other_level",
                                                   "other_ranks", "optimizer", "other_modules");
static_assert(unmatched_reasons.size() == unmatched_reason_count);

template <class Enum, size_t Size>
bool precedes_in_order(const std::array<Enum, Size>& order, Enum first, Enum second) {
  return std::ranges::find(order, first) < std::ranges::find(order, second);
}

}  // namespace

bool has_higher_status_priority(Status first, Status second) {
  using enum Status;
  return precedes_in_order(std::array{error, warning, pass, unjudged, unmatched}, first, second);
}

bool has_higher_reason_priority(Reason first, Reason second) {
  using enum Reason;
  return precedes_in_order(std::array{non_finite, missing_reduction, replica_mismatch, structure, update, parameter,
                                      input, scale, argument, dtype, checksum, value},
                           first, second);
}

float get_precision_index(Status status) {
  return status == Status::error ? 1 : status == Status::warning ? 0.5F : status == Status::pass ? 0 : NAN;
}

Names get_names(Side /*which*/) { return sides; }
Names get_names(Status /*which*/) { return statuses; }
Names get_names(Cause /*which*/) { return causes; }
Names get_names(Direction /*which*/) { return directions; }
Names get_names(Overflow /*which*/) { return overflows; }
Names get_names(Placement /*which*/) { return placements; }
Names get_names(Basis /*which*/) { return bases; }
Names get_names(OptionalBool /*which*/) { return flags; }
Names get_names(LimitSource /*which*/) {
  static constexpr auto names = std::to_array<std::string_view>({"", "inputs", "peers", "baseline", "rule"});
  return names;
}
Names get_names(NodeKind /*which*/) { return node_kinds; }
Names get_names(ValueKind /*which*/) { return value_kinds; }
Names get_names(Section /*which*/) { return sections; }
Names get_names(Operation /*which*/) { return operations; }
Names get_names(Reason /*which*/) { return reasons; }
Names get_names(UnmatchedReason /*which*/) { return unmatched_reasons; }

Names get_names(DType /*which*/) {
  static const auto names = [] {
    std::array<std::string_view, dtype_count> all;
    for (int i = 0; i < dtype_count; ++i) all[i] = get_name(static_cast<DType>(i));
    return all;
  }();
  return names;
}

}  // namespace rankdiff
