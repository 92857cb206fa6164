#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "rankdiff/report/html_rows.hpp"

namespace rankdiff {

// The coverage categories, with their names in the summary.
inline constexpr std::array<std::string_view, 8> coverage_category_names = {
    "slots", "tensors", "module_slots", "outputs", "weights", "gradients", "optimizer_calls", "calls"};

// A summary of a node's slots, which the page can use without decompressing them.
struct SlotDigest {
  std::array<uint32_t, (reason_count + 31) / 32> reasons{};  // bit set of the slots' Reasons
  uint8_t judged = 0, not_judged = 0;                        // bit sets over `coverage_category_names`
  float magnitude = NAN;                                     // largest absolute value in the node's results
  float result_l2 = NAN;                                     // largest relative L2 error of the node's results
  Symbol slot_names{};                                       // one per line
};

// Returns one digest per node of a micro-step. `side` is the run for which coverage is counted.
std::vector<SlotDigest> compute_slot_digests(const NodeRange& range, std::span<const TensorRow> tensors, Side side);

// Returns the row of the node that holds the slot of `origin`. If a module is blamed for producing the input of a child
// call, that is the child's row.
uint64_t find_blamed_slot_node(const Divergence& origin, const NodeRange& range);

}  // namespace rankdiff
