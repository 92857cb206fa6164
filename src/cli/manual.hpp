#pragma once

#include <span>
#include <string>

#include "rankdiff/cli/command.hpp"

namespace rankdiff {

// Returns the man page rankdiff(1) as roff source.
std::string format_manual_page(std::span<const Command> commands);

}  // namespace rankdiff
