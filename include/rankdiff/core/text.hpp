#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankdiff {

// Escapes control and bidirectional formatting characters, so that text from a dump cannot control a terminal.
std::string escape_control_characters(std::string_view text);

std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view trim(std::string_view text);
std::string to_lower_case(std::string_view text);

// Returns nullopt unless all of `text` is a decimal integer.
std::optional<int64_t> parse_integer(std::string_view text);

// Formats sorted numbers as ranges, such as "0-3,8".
std::string format_ranges(std::span<const int> sorted);
// For example "rank 2" or "ranks 0-3,8".
std::string format_ranks(std::span<const int> sorted);

// `*` matches any sequence of characters.
bool matches_pattern(std::string_view pattern, std::string_view text);

// The candidate with the smallest edit distance to a mistyped word.
std::string_view find_nearest_word(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace rankdiff
