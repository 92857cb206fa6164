#include "rankdiff/report/json_text.hpp"

#include <nlohmann/json.hpp>

#include "rankdiff/core/text.hpp"

namespace rankdiff {

std::string format_json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string format_json_list(const std::vector<std::string>& texts) {
  std::string json = "[";
  for (const std::string& text : texts) begin_json_item(json) += format_json_string(text);
  return json + "]";
}

std::string format_json_frames(std::string_view stack) {
  if (stack.empty()) return "[]";
  std::vector<std::string> frames;
  for (const std::string_view line : split(stack, '\n')) {
    // msprobe puts a newline before the source text of a frame.
    std::string& frame = frames.emplace_back(line);
    if (const size_t source_offset = frame.find(",  "); source_offset != std::string::npos)
      frame.insert(source_offset + 2, 1, '\n');
  }
  return format_json_list(frames);
}

}  // namespace rankdiff
