#pragma once

#include <string>
#include <string_view>
#include <vector>

// Helpers for writers that build JSON as text, because they need bare NaN and a DOM would be too expensive.
namespace rankdiff {

// Returns `text` as a quoted JSON string.
std::string format_json_string(std::string_view text);
std::string format_json_list(const std::vector<std::string>& texts);
// Returns the frames of `stack` as a JSON list in msprobe's format.
std::string format_json_frames(std::string_view stack);

// Appends ", " to `json` unless it ends with an opening bracket or brace, and returns `json`.
inline std::string& begin_json_item(std::string& json) {
  return json.ends_with('[') || json.ends_with('{') ? json : json += ", ";
}

}  // namespace rankdiff
