#include "rankdiff/report/descriptions.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

namespace rankdiff {
namespace {

template <class Enum, size_t Size>
using DescriptionTable = std::array<std::pair<Enum, std::string_view>, Size>;

// The .vis.db export inserts these into JSON unescaped, so they must not contain double quotes or backslashes.
constexpr DescriptionTable<Reason, reason_count> reason_descriptions = {{
    {Reason::non_finite, "contains NaN or Inf"},
    {Reason::missing_reduction, "the ranks hold partial sums of the golden value, but no reduction adds them"},
    {Reason::replica_mismatch, "a value that must be identical across ranks differs between them"},
    {Reason::structure, "the modules, shapes or collectives differ"},
    {Reason::parameter, "the weights differ"},
    {Reason::input, "the input data differs"},
    {Reason::scale, "differs by a constant factor"},
    {Reason::argument, "an argument differs"},
    {Reason::dtype, "the dtypes differ"},
    {Reason::checksum, "the checksums differ"},
    {Reason::value, "differs by more than the round-off tolerance"},
    {Reason::within_tolerance, "the statistics agree within tolerance"},
    {Reason::mean_agrees, "a partial sum whose mean, summed over the ranks, agrees within tolerance"},
    {Reason::elements_agree, "the elements agree within tolerance"},
    {Reason::checksums_agree, "the checksums are equal"},
    {Reason::equal, "equal"},
    {Reason::consistent, "finite, and passes the consistency checks between ranks"},
    {Reason::no_data, "no data was recorded"},
    {Reason::no_statistics, "no comparable statistic was recorded"},
    {Reason::ignored, "expected to differ between runs, such as a communication buffer, or under an `ignore` rule"},
    {Reason::contained, "differs, but the values computed from it agree"},
    {Reason::unconfirmed, "differs, and no value computed from it confirms or rules out an error"},
    {Reason::sizes_differ, "intermediate buffer whose size depends on the parallel layout or the implementation"},
    {Reason::ranks_missing, "some of the ranks that hold it were not recorded"},
    {Reason::no_partner, "the other run has no such call or slot"},
    {Reason::fused, "the other run computes it as part of another module"},
    {Reason::update, "the gradients agree, but the weights after the optimizer step differ"},
    {Reason::layout_factor, "differs by a loss scaling factor that follows from the parallel layouts"},
    {Reason::layout_argument, "an argument that depends on a parallel size; the call's outputs are compared instead"},
    {Reason::setting, "a size, index or flag argument; the call's outputs are compared instead"},
    {Reason::like_its_weight, "a gradient with the same padding or element order as its weight"},
    {Reason::reduced_later, "the ranks hold partial sums of the golden value, and the values computed from it agree"},
    {Reason::reordered, "the same elements in a different order, and the values computed from it agree"},
    {Reason::rerouted, "a few tokens were routed to different experts, and the values computed from it agree"},
    {Reason::before_reduction, "one replica's local gradient, recorded before the gradient reduction"},
    {Reason::incidental, "a few numbers that the model does not compute, such as timer values"},
    {Reason::other_call, "two calls with the same name, but from different code and with different inputs"},
    {Reason::shared_overflow, "both runs overflow here, which is expected while the loss scale is still too high"},
    {Reason::in_reduction, "a gradient that was recorded during the reduction of its bucket"},
    {Reason::sliced, "msprobe's `slice` option recorded different parts of this tensor in the two runs"},
    {Reason::drift, "a weight that accumulated gradient round-off in earlier optimizer steps"},
    {Reason::last_token, "one run keeps only the last token of each call, which is within the other run's value range"},
    {Reason::other_boundary, "the two modules have different boundaries, and each value agrees where it is produced"},
    {Reason::accepted, "a difference that an `accept` rule allows, or a consequence of one"},
    {Reason::padding, "includes padding or other tokens that only one run has, which cannot be excluded from it"},
    {Reason::sketches_agree, "the statistics and the sketches agree within tolerance"},
    {Reason::batch_dependent, "depends on how the samples are batched; the reduced gradients decide"},
    {Reason::not_measured, "the recorder could not measure it"},
}};

constexpr DescriptionTable<UnmatchedReason, unmatched_reason_count> absence_descriptions = {{
    {UnmatchedReason::none, ""},
    {UnmatchedReason::fused, "modules that the other run computes as part of another module"},
    {UnmatchedReason::communication, "communication that only one of the parallel layouts needs"},
    {UnmatchedReason::other_calls, "calls that only one run makes, between values that were compared"},
    {UnmatchedReason::other_level, "calls at a dump level that only one run recorded"},
    {UnmatchedReason::other_ranks, "calls on ranks or in micro-batches that only one run has"},
    {UnmatchedReason::optimizer, "calls that only one run's optimizer makes"},
    {UnmatchedReason::other_modules, "modules that only one run has"},
}};

// Each completes the sentence "The two calls were paired ...".
constexpr DescriptionTable<Basis, std::to_underlying(Basis::order) + 1> basis_descriptions = {{
    {Basis::none, ""},
    {Basis::name, "by name"},
    {Basis::mapping, "by the mapping"},
    {Basis::weights, "by their weights"},
    {Basis::values, "by their input and output values"},
    {Basis::flow, "by their position in the data flow"},
    {Basis::order, "by call order only"},
}};

consteval bool is_in_enum_order(const auto& table) {
  return std::ranges::equal(table, std::views::iota(0UZ, table.size()), {},
                            [](const auto& entry) { return size_t{std::to_underlying(entry.first)}; });
}
static_assert(is_in_enum_order(reason_descriptions));
static_assert(is_in_enum_order(absence_descriptions));
static_assert(is_in_enum_order(basis_descriptions));

}  // namespace

std::string_view get_description(Reason reason) { return reason_descriptions[std::to_underlying(reason)].second; }

std::string_view get_description(Basis basis) { return basis_descriptions[std::to_underlying(basis)].second; }

std::string_view get_description(UnmatchedReason absence) {
  return absence_descriptions[std::to_underlying(absence)].second;
}

}  // namespace rankdiff
