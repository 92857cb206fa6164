#include "rankdiff/trace/stack.hpp"

#include <fmt/core.h>

#include "rankdiff/core/text.hpp"

namespace rankdiff {

std::string get_source_line(std::string_view stack, const Patterns& library_frames) {
  constexpr std::string_view file_prefix = "File ", line_prefix = ", line ";
  std::string innermost;
  for (const std::string_view frame : split(stack, '\n')) {
    const size_t file_end = frame.find(line_prefix);
    if (!frame.starts_with(file_prefix) || file_end == std::string_view::npos) continue;
    const std::string_view file = frame.substr(file_prefix.size(), file_end - file_prefix.size());
    const std::string_view rest = frame.substr(file_end + line_prefix.size());
    std::string line = fmt::format("{}:{}", file, rest.substr(0, rest.find(',')));
    if (!library_frames.matches(file)) return line;
    if (innermost.empty()) innermost = std::move(line);
  }
  return innermost;
}

std::string_view get_call_site(Symbol stack) {
  const std::string_view frame = get_text(stack).substr(0, get_text(stack).find('\n'));
  const std::string_view location = frame.substr(0, frame.find(", in "));
  return location.substr(location.rfind('/') + 1);
}

bool have_same_call_site(Symbol first, Symbol second) {
  return !is_empty(first) && (first == second || get_call_site(first) == get_call_site(second));
}

}  // namespace rankdiff
