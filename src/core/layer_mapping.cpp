#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_mapping_bytes = 1 << 20;
// YAML aliases let a small file repeat a large mapping many times, so the file size limit is not sufficient.
constexpr int max_name_count = 100'000;

void read_mapping_document(const YAML::Node& document, const std::string& path, LayerMapping& mapping,
                           int& name_count) {
  const auto expect = [&](bool condition, const YAML::Node& node, std::string_view expected) {
    if (!condition) fail("{}: line {}: expected {}", path, node.Mark().line + 1, expected);
  };
  if (document.IsNull()) return;
  expect(document.IsMap(), document, "`Class:`, followed by indented lines of `target_name: golden_name`");
  std::set<std::pair<std::string, std::string>> seen;
  for (const auto& class_entry : document) {
    expect(class_entry.first.IsScalar() && (class_entry.second.IsMap() || class_entry.second.IsNull()),
           class_entry.first, "indented lines of `target_name: golden_name` below the class");
    for (const auto& child : class_entry.second) {
      expect(child.first.IsScalar() && child.second.IsScalar(), child.first, "`target_name: golden_name`");
      expect(seen.emplace(class_entry.first.Scalar(), child.first.Scalar()).second, child.first, "each name only once");
      if (++name_count > max_name_count) fail("{}: more than the limit of {} names", path, max_name_count);
      mapping[class_entry.first.Scalar()][child.first.Scalar()] = trim(split(child.second.Scalar(), '(')[0]);
    }
  }
}

}  // namespace

std::string format_mapping_name(std::string_view class_name, std::string_view child) {
  return fmt::format("{}: {}", class_name, child);
}

std::vector<std::string> list_unused_mappings(const LayerMapping& mapping, const std::set<std::string>& used_names) {
  std::vector<std::string> unused;
  for (const auto& [class_name, children] : mapping) {
    for (const auto& [target, golden] : children) {
      if (!used_names.contains(format_mapping_name(class_name, target)))
        unused.push_back(fmt::format("the mapping of {} to {}", format_mapping_name(class_name, target), golden));
    }
  }
  return unused;
}

void read_layer_mapping(const std::string& path, LayerMapping& mapping) {
  const std::string text = read_file(path, max_mapping_bytes);
  try {
    int name_count = 0;
    const std::vector<YAML::Node> documents = YAML::LoadAll(text);
    if (std::ranges::all_of(documents, &YAML::Node::IsNull))
      fail("{}: the mapping file is empty; expected `Class:`, followed by indented lines of `target_name: golden_name`",
           path);
    for (const YAML::Node& document : documents) read_mapping_document(document, path, mapping, name_count);
  } catch (const YAML::Exception& error) {
    fail("{}: line {}: not valid YAML: {}", path, error.mark.line + 1, error.msg);
  }
}

}  // namespace rankdiff
