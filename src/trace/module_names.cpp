#include "rankdiff/trace/module_names.hpp"

#include <algorithm>

#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/node.hpp"

namespace rankdiff {
namespace {

constexpr int max_chunks = 1024;

// Returns the components of `stem` between the prefix and the class name.
std::vector<std::string_view> split_module_path(Symbol stem) {
  std::vector<std::string_view> parts = split(get_text(stem), '.');
  if (parts.size() < 2) return {};
  return {parts.begin() + 1, parts.end() - 1};
}

// A vpp chunk index looks like an nn.Sequential index, but a chunk is never called itself, so its path continues.
bool starts_with_chunk(Symbol stem) {
  const auto path = split_module_path(stem);
  const int64_t number = path.size() >= 2 ? parse_integer(path[0]).value_or(-1) : -1;
  return number >= 0 && number < max_chunks;
}

ModuleName parse_module_name(Symbol stem, bool has_chunks, const Rules& rules) {
  const std::string_view text = get_text(stem);
  ModuleName name{.type = intern(text.substr(text.rfind('.') + 1))};
  std::vector<std::string_view> parts = split_module_path(stem);
  if (has_chunks) {
    name.chunk = static_cast<int32_t>(*parse_integer(parts[0]));
    parts.erase(parts.begin());
  }
  std::string path;
  for (const std::string_view part : parts) {
    if (rules.wrappers.matches(part)) continue;
    name.in_experts = name.in_experts || rules.experts.matches(part);
    path.append(path.empty() ? "" : ".").append(part);
  }
  name.path = intern(path);
  return name;
}

}  // namespace

Symbol strip_indices(Symbol path) {
  std::string stripped_path;
  for (const std::string_view component : split(get_text(path), '.'))
    stripped_path.append(parse_integer(component) ? "" : component).append(".");
  return intern(stripped_path);
}

FlatMap<Symbol, ModuleName> parse_module_names(std::span<const CallName> calls, const Rules& rules) {
  FlatMap<Symbol, ModuleName> modules;
  for (const CallName& call : calls) {
    if (call.kind == NodeKind::module || call.kind == NodeKind::gradient) modules.try_emplace(call.stem);
  }
  const bool has_chunks =
      std::ranges::all_of(modules, [](const auto& entry) { return starts_with_chunk(entry.first); });
  for (auto entry = modules.begin(); entry != modules.end(); ++entry) {
    entry.value() = parse_module_name(entry->first, has_chunks, rules);
  }
  return modules;
}

}  // namespace rankdiff
