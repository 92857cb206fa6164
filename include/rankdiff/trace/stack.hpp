#pragma once

#include <string>
#include <string_view>

#include "rankdiff/core/patterns.hpp"
#include "rankdiff/core/symbol.hpp"

// A stack has one frame per line, innermost first: `File /a/net.py, line 9, in forward,  y = self.fc(x)`.
namespace rankdiff {

// Returns `file:line` of the innermost frame outside `library_frames`, or else of the innermost frame. Empty if the
// stack has no frames.
std::string get_source_line(std::string_view stack, const Patterns& library_frames);

// The innermost frame's file and line, without the directory, which depends on where the code was installed.
std::string_view get_call_site(Symbol stack);

// True if the same source line made both calls. False if `first` is empty.
bool have_same_call_site(Symbol first, Symbol second);

}  // namespace rankdiff
