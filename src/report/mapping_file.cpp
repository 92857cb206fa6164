#include "rankdiff/report/mapping_file.hpp"

#include <yaml-cpp/yaml.h>

#include <ranges>
#include <set>

#include "rankdiff/core/rules.hpp"
#include "rankdiff/report/descriptions.hpp"
#include "rankdiff/trace/module_names.hpp"

namespace rankdiff {

void write_mapping(const Result& result, OutputFile& file) {
  const auto is_pair = [](const NodeRow& node) {
    return node.kind == NodeKind::module && std::ranges::all_of(node.sides, &NodeSide::exists);
  };
  const auto get_golden_name = [](const NodeRow& node) {
    return parse_call_name(node.sides[golden_side].format_full_name());
  };
  const auto golden_calls = result.tables.nodes | std::views::filter(is_pair) | std::views::transform(get_golden_name) |
                            std::ranges::to<std::vector>();
  const FlatMap<Symbol, ModuleName> golden_modules =
      parse_module_names(golden_calls, restore_naming_rules(result.summary.config));
  const auto get_golden_path = [&](const NodeRow& node) {
    return is_pair(node) ? get_or_default(golden_modules, get_golden_name(node).stem, {}).path : Symbol{};
  };
  // A mapping is one-to-one, so fused modules are omitted. The next comparison matches them by their weights again.
  std::array<FlatMap<Symbol, std::set<Symbol>>, 2> counterparts;
  for (const NodeRow& node : result.tables.nodes | std::views::filter(is_pair)) {
    counterparts[target_side][node.module].insert(get_golden_path(node));
    counterparts[golden_side][get_golden_path(node)].insert(node.module);
  }
  YAML::Emitter yaml;
  yaml << YAML::BeginMap << YAML::Key << "TopLayer" << YAML::Value << YAML::BeginMap;
  FlatSet<Symbol> written;
  for (const NodeRow& node : result.tables.nodes) {
    const Symbol golden = get_golden_path(node);
    if (counterparts[target_side][node.module].size() != 1 || counterparts[golden_side][golden].size() != 1) continue;
    if (is_empty(golden) || is_empty(node.module) || golden == node.module || !written.insert(node.module).second)
      continue;
    yaml << YAML::Key << std::string(get_text(node.module)) << YAML::Value << std::string(get_text(golden))
         << YAML::Comment(std::string(get_description(node.basis)));
  }
  yaml << YAML::EndMap << YAML::EndMap << YAML::Newline;
  file.append(yaml.c_str());
}

}  // namespace rankdiff
