#include "rankdiff/trace/call_name.hpp"

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

constexpr int32_t max_call_counter = (1 << 28) - 2;

bool consume_suffix(std::string_view& name, std::string_view suffix) {
  if (name.size() <= suffix.size() || !name.ends_with(suffix)) return false;
  name.remove_suffix(suffix.size());
  return true;
}

bool consume_direction(std::string_view& name, bool& backward) {
  backward = consume_suffix(name, ".backward");
  return backward || consume_suffix(name, ".forward");
}

// Removes the suffix `.<digits>` from `name` and returns its value, or -1 if there is no such suffix.
int32_t consume_counter(std::string_view& name) {
  size_t start = name.size();
  while (start > 0 && name[start - 1] >= '0' && name[start - 1] <= '9') --start;
  if (start < 2 || start == name.size() || name[start - 1] != '.') return -1;
  if (name[start] == '0' && start + 1 < name.size()) return -1;  // a leading zero would not survive format_name()
  int64_t counter = 0;
  for (const char digit : name.substr(start)) {
    counter = counter * 10 + (digit - '0');
    if (counter > max_call_counter) fail("the counter of '{}' is above the limit of {}", name, max_call_counter);
  }
  name = name.substr(0, start - 1);
  return static_cast<int32_t>(counter);
}

}  // namespace

CallName parse_call_name(std::string_view name) {
  if (name.size() > max_name_bytes) {
    fail("the name '{}...' is longer than the limit of {} bytes", name.substr(0, 60), max_name_bytes);
  }
  std::string_view stem = name;
  bool backward = false;
  int32_t counter = consume_counter(stem);
  if (consume_direction(stem, backward)) {
    if (counter >= 0) return {intern(stem), counter, NodeKind::module, backward};
    counter = consume_counter(stem);
    if (counter >= 0) return {intern(stem), counter, NodeKind::api, backward};
  } else if (consume_suffix(stem, ".parameters_grad")) {
    return {intern(stem), counter, NodeKind::gradient, true};
  }
  return {intern(name)};
}

std::string get_name_pattern(const CallName& name) {
  std::string pattern(get_text(name.stem));
  const char* direction = name.backward ? ".backward" : ".forward";
  if (name.kind == NodeKind::module) pattern += direction;
  if (name.kind == NodeKind::gradient) pattern += ".parameters_grad";
  if (name.kind == NodeKind::update) pattern += ".update";
  if (name.counter >= 0) pattern += ".{}";
  if (name.kind == NodeKind::api) pattern += direction;
  return pattern;
}

std::string fill_pattern(std::string_view pattern, int32_t counter) {
  std::string name(pattern);
  const size_t placeholder_position = name.rfind("{}");
  if (counter >= 0 && placeholder_position != std::string::npos)
    name.replace(placeholder_position, 2, std::to_string(counter));
  return name;
}

std::string format_name(const CallName& name) { return fill_pattern(get_name_pattern(name), name.counter); }

}  // namespace rankdiff
