#pragma once

#include <span>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/trace/call_name.hpp"

namespace rankdiff {

// The parsed stem of a module's call name.
struct ModuleName {
  Symbol path{}, type{};
  int32_t chunk = 0;
  bool in_experts = false;
};
FlatMap<Symbol, ModuleName> parse_module_names(std::span<const CallName> calls, const Rules& rules);

}  // namespace rankdiff
