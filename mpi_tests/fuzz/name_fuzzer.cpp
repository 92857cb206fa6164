#include <cstdlib>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/call_name.hpp"
#include "rankdiff/trace/stack.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace rankdiff;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const auto require = [](bool condition) {
    if (!condition) std::abort();
  };
  for (const unsigned char byte : escape_control_characters(text)) require(byte >= 0x20 && byte != 0x7f);
  require(matches_pattern(text, text));
  get_source_line(text, {{"*/torch/*"}});
  try {
    require(format_name(parse_call_name(text)) == text);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
