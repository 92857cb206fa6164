#include "rankdiff/analysis/result/module_layers.hpp"

#include <algorithm>
#include <set>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// Returns "a", "a.b" and "a.b.c" for the path "a.b.c".
std::vector<std::string_view> get_path_prefixes(std::string_view path) {
  std::vector<std::string_view> prefixes;
  for (const std::string_view part : split(path, '.')) prefixes.emplace_back(path.data(), part.data() + part.size());
  return prefixes;
}

bool ends_with_index(std::string_view path) { return parse_integer(path.substr(path.rfind('.') + 1)).has_value(); }

}  // namespace

void assign_layers(std::span<ModuleRow> modules) {
  std::set<std::string_view> containers;
  for (const ModuleRow& row : modules) {
    const auto prefixes = get_path_prefixes(get_text(row.module));
    const auto list_item = std::ranges::find_if(prefixes, ends_with_index);
    if (list_item != prefixes.end()) containers.insert(prefixes.begin(), list_item);
  }
  for (ModuleRow& row : modules) {
    const auto prefixes = get_path_prefixes(get_text(row.module));
    const auto layer =
        std::ranges::find_if(prefixes, [&](std::string_view prefix) { return !containers.contains(prefix); });
    row.layer = layer != prefixes.end() ? intern(*layer) : Symbol{};
  }
}

}  // namespace rankdiff
