#pragma once

#include <string>
#include <string_view>

#include "rankdiff/core/status.hpp"
#include "rankdiff/core/symbol.hpp"

namespace rankdiff {

// A parsed node name: `Module.fc.Linear.forward.2` has the stem `Module.fc.Linear`, and
// `Tensor.add.7.backward` the stem `Tensor.add`.
struct CallName {
  Symbol stem{};
  int32_t counter = -1;  // -1: no counter
  NodeKind kind = NodeKind::scope;
  bool backward = false;

  bool operator==(const CallName&) const = default;
  bool is_none() const { return is_empty(stem); }
  CallName get_counterpart() const { return {stem, counter, kind, !backward}; }
  uint64_t get_key() const {
    return uint64_t{get_index(stem)} << 32 | static_cast<uint64_t>(counter + 1) << 4 |
           static_cast<uint64_t>(kind) << 1 | static_cast<uint64_t>(backward);
  }
};

inline constexpr size_t max_name_bytes = 4096;

// A name of no known form becomes a NodeKind::scope. Throws Error if its length or counter exceeds the limit.
CallName parse_call_name(std::string_view name);

// The name with `{}` in place of its counter, if it has one.
std::string get_name_pattern(const CallName& name);
// Replaces the last `{}` in `pattern` with `call`.
std::string fill_pattern(std::string_view pattern, int32_t counter);
std::string format_name(const CallName& name);

}  // namespace rankdiff
