#pragma once

#include <span>
#include <string>

#include "rankdiff/cli/command.hpp"

namespace rankdiff {

// Returns a bash completion script. It completes commands and options, and falls back to file names.
std::string format_bash_completion(std::span<const Command> commands);

}  // namespace rankdiff
