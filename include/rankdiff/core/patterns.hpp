#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "rankdiff/core/text.hpp"

namespace rankdiff {

// Glob patterns in which `*` matches any text.
struct Patterns {
  std::vector<std::string> patterns;

  bool matches(std::string_view text) const {
    return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches_pattern(pattern, text); });
  }
  bool matches_or_is_empty(std::string_view text) const { return patterns.empty() || matches(text); }
};

}  // namespace rankdiff
