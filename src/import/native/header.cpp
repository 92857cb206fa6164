#include "import/native/header.hpp"

#include <simdjson.h>

#include <climits>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/layout.hpp"

namespace rankdiff {
namespace {

constexpr int trace_version = 2;
constexpr size_t max_header_bytes = size_t{1} << 20;

template <class Type>
Type get_field(simdjson::dom::object object, std::string_view key) {
  Type value{};
  if (object[key].get(value) != simdjson::SUCCESS) fail("the header's '{}' is missing, or has the wrong type", key);
  return value;
}

int get_integer(simdjson::dom::object object, std::string_view key, int min_value, int max_value) {
  const auto value = get_field<int64_t>(object, key);
  if (value < min_value || value > max_value)
    fail("the header's '{}' is {}, outside the limits of {} and {}", key, value, min_value, max_value);
  return static_cast<int>(value);
}

// Returns a string as one printable line, and an empty one for anything else.
std::string get_line(simdjson::simdjson_result<simdjson::dom::element> element) {
  std::string_view text;
  return std::move(element).get(text) == simdjson::SUCCESS ? escape_control_characters(text) : "";
}

}  // namespace

void parse_trace_header(std::string_view json_text, Trace& trace) {
  if (json_text.size() > max_header_bytes) fail("the header is longer than the limit of {} bytes", max_header_bytes);
  simdjson::dom::parser parser;
  simdjson::dom::object object;
  const simdjson::padded_string padded_text(json_text);
  if (parser.parse(padded_text).get(object) != simdjson::SUCCESS || get_line(object["format"]) != "rankdiff trace")
    fail("the header is not that of a rankdiff trace");
  RecorderHeader& header = trace.header;
  header.version = get_integer(object, "version", trace_version, INT_MAX);
  if (header.version > trace_version)
    fail("the trace has recorder format version {}, but this rankdiff reads only up to version {}; upgrade rankdiff",
         header.version, trace_version);
  header.world_size = get_integer(object, "world_size", 1, max_ranks);
  trace.step = get_integer(object, "step", 0, INT_MAX);
  trace.rank = get_integer(object, "rank", 0, header.world_size - 1);
  header.run_id = intern(get_field<std::string_view>(object, "run_id"));
  header.is_incomplete = get_field<std::string_view>(object, "status") != "complete";
  header.error = intern(get_line(object["error"]));
  header.is_on_accelerator = get_field<std::string_view>(object, "device") != "cpu";
  header.uses_tf32_matmul = get_field<std::string_view>(object, "matmul") == "tf32";
  header.uses_tf32_convolution = get_field<std::string_view>(object, "convolution") == "tf32";
  std::string module_filter, settings;
  for (simdjson::dom::element pattern : get_field<simdjson::dom::array>(object, "modules"))
    module_filter += (module_filter.empty() ? "" : ", ") + get_line(simdjson::dom::element(pattern));
  for (simdjson::dom::key_value_pair setting : get_field<simdjson::dom::object>(object, "settings"))
    settings += fmt::format("{}\t{}\n", escape_control_characters(setting.key),
                            get_line(simdjson::dom::element(setting.value)));
  header.module_filter = intern(module_filter);
  header.settings = intern(settings);
}

}  // namespace rankdiff
