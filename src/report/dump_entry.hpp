#pragma once

#include <string>

#include "rankdiff/analysis/result/tables.hpp"

namespace rankdiff {

// Formats the target side of `slots` as one entry of dump.json.
std::string format_dump_entry(const CallName& name, std::span<const SlotRow> slots, bool is_recomputed);

// Returns the element count of the tensor's shape on one rank.
double get_elements_per_rank(const SlotSide& side_data);

// Return the values of the `type` and `dtype` keys of an msprobe record.
std::string_view get_record_type(ValueKind kind, const SlotSide& side_data);
std::string format_record_dtype(DType dtype);

}  // namespace rankdiff
