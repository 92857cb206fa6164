#pragma once

#include <string_view>

#include "rankdiff/core/status.hpp"

namespace rankdiff {

// Return the phrase that the terminal, the HTML report and the exports show for a stored code.
std::string_view get_description(Reason reason);
std::string_view get_description(Basis basis);
std::string_view get_description(UnmatchedReason absence);

}  // namespace rankdiff
