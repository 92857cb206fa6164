#include "tensor/state_dict.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

// Every nesting level lengthens the name, so this limit also bounds the recursion depth.
constexpr size_t max_name_bytes = 512;
constexpr size_t max_tensor_count = 1 << 16, max_listed_names = 5;

struct TensorCollector {
  TensorPredicate is_tensor;
  std::vector<std::string> names;
  std::vector<const Value*> tensors;
  std::set<const Value*> visited;  // a pickled list can contain itself

  void visit_container(const Value& container, const std::string& prefix) {
    if (!visited.insert(&container).second) return;
    for (size_t i = 0;
         (container.kind == Kind::tuple || container.kind == Kind::collection) && i < container.items.size(); ++i)
      visit_value(*container.items[i], prefix, std::to_string(i));
    for (size_t i = 0; i + 1 < container.entries.size(); i += 2) {
      const Value& key = *container.entries[i];
      if (key.kind == Kind::text) visit_value(*container.entries[i + 1], prefix, key.text);
      if (key.kind == Kind::integer) visit_value(*container.entries[i + 1], prefix, std::to_string(key.integer));
    }
  }

  void visit_value(const Value& value, const std::string& prefix, std::string_view key) {
    if (value.items.empty() && value.entries.empty()) return;
    if (prefix.size() + key.size() > max_name_bytes)
      fail("a key, joined with its parent keys, is longer than the limit of {} bytes", max_name_bytes);
    if (!is_tensor(value)) return visit_container(value, fmt::format("{}{}.", prefix, key));
    if (tensors.size() == max_tensor_count) fail("the file holds more tensors than the limit of {}", max_tensor_count);
    names.push_back(fmt::format("{}{}", prefix, key));
    tensors.push_back(&value);
  }
};

}  // namespace

const Value& select_tensor(const Value& root, std::string_view key, TensorPredicate is_tensor) {
  TensorCollector collector{is_tensor};
  collector.visit_container(root, "");
  const std::vector<std::string>& names = collector.names;
  if (names.empty()) fail("the file contains no dense tensor");
  if (key.empty()) {
    const size_t listed_count = std::min(names.size(), max_listed_names);
    fail("the file contains {} named {} ({}{}); select one with `rankdiff tensor --key NAME`", names.size(),
         names.size() == 1 ? "tensor" : "tensors", fmt::join(names.begin(), names.begin() + listed_count, ", "),
         listed_count < names.size() ? ", ..." : "");
  }
  const auto count = std::ranges::count(names, key);
  if (count == 0) {
    fail("none of the file's {} tensor(s) is named '{}'; did you mean '{}'?", names.size(), key,
         find_nearest_word(key, std::vector<std::string_view>(names.begin(), names.end())));
  }
  if (count > 1) fail("the key is ambiguous: {} tensors are named '{}'", count, key);
  return *collector.tensors[std::ranges::find(names, key) - names.begin()];
}

}  // namespace rankdiff
