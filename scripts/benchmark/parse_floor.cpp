// A lower bound for any reader of a dump: loads each JSON file and visits every key and value once, on two threads,
// without storing anything. scripts/bench builds it, and reports rankdiff's time as a multiple of this program's.
#include <simdjson.h>

#include <atomic>
#include <cstddef>
#include <future>
#include <iostream>
#include <span>

namespace {

using simdjson::ondemand::json_type;

// The checksum is printed only so that the compiler cannot eliminate the parsing.
size_t compute_checksum(simdjson::ondemand::value value) {
  json_type type{};
  const bool is_json = value.type().get(type) == simdjson::SUCCESS;  // false for NaN and Infinity
  size_t sum = 0;
  if (is_json && type == json_type::object) {
    for (simdjson::ondemand::field member : value.get_object()) {
      sum += static_cast<unsigned char>(*member.key().raw());
      sum += compute_checksum(member.value());
    }
  } else if (is_json && type == json_type::array) {
    for (auto element : value.get_array()) sum += compute_checksum(element.value());
  } else if (double number = 0; is_json && type == json_type::number) {
    sum = value.get_double().get(number) == simdjson::SUCCESS && number < 0 ? 1 : 0;
  } else {
    sum = value.raw_json_token().size();
  }
  return sum;
}

size_t parse_files(std::span<char*> paths, std::atomic<size_t>& next_index) {
  simdjson::ondemand::parser parser;
  size_t sum = 0;
  for (size_t index = next_index++; index < paths.size(); index = next_index++) {
    const simdjson::padded_string text = simdjson::padded_string::load(paths[index]);
    simdjson::ondemand::document document = parser.iterate(text);
    sum += compute_checksum(document.get_value());
  }
  return sum;
}

}  // namespace

int main(int argc, char** argv) {
  const std::span<char*> paths(argv + 1, argv + argc);
  std::atomic<size_t> next_index = 0;
  auto second_thread = std::async(std::launch::async, [&] { return parse_files(paths, next_index); });
  const size_t sum = parse_files(paths, next_index);
  std::cout << sum + second_thread.get() << '\n';
}
