#include "graph/match/aliases.hpp"

#include <fmt/format.h>

#include <deque>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// Returns the path by which a mapping refers to `node`. An API call is named like a child of its module.
Symbol get_mapping_path(const Node& node) {
  if (!node.is_api()) return node.path;
  const std::string_view stem = get_text(node.name.stem), name = stem.substr(stem.rfind('.') + 1);
  return intern(is_empty(node.path) ? std::string(name) : fmt::format("{}.{}", get_text(node.path), name));
}

class MappingResolver {
 public:
  MappingResolver(const Tree& target, const Tree& golden, const LayerMapping& mapping, const Patterns& wrappers)
      : target_(target), mapping_(mapping), wrappers_(wrappers) {
    for (const MergedNode& node : target.nodes) {
      if (node.is_module()) classes_[node.path] = node.type;
    }
    for (int32_t i = 0; i < std::ssize(golden.nodes); ++i) {
      const MergedNode& node = golden.nodes[i];
      golden_scopes_.insert(get_mapping_path(node));
      if (node.is_api()) golden_calls_[compute_call_key(node, get_mapping_path(node))].push_back(i);
    }
  }

  Aliases resolve_aliases() {
    for (int32_t i = 0; i < std::ssize(target_.nodes); ++i) {
      const MergedNode& node = target_.nodes[i];
      const Symbol scope = get_mapping_path(node);
      const Alias alias = get_or_compute(translated_, scope, [&] { return translate_path(get_text(scope)); });
      if (node.is_module() && alias.scope != scope) aliases_.paths[scope] = alias.scope;
      if (!node.is_api() || !alias.maps_last_component) continue;
      std::deque<int32_t>& counterparts = golden_calls_[compute_call_key(node, alias.scope)];
      if (counterparts.empty()) continue;
      aliases_.calls.emplace_back(i, counterparts.front());
      counterparts.pop_front();
    }
    aliases_.used_entries.assign(used_entries_.begin(), used_entries_.end());
    return std::move(aliases_);
  }

 private:
  struct PathTranslation {
    std::string_view from, to;
    std::string entry;  // name of the mapping entry; empty if none matched
  };

  struct Alias {
    Symbol scope{};
    bool maps_last_component = false;
  };

  static uint64_t compute_call_key(const Node& call, Symbol scope) {
    return combine_hashes(scope, call.name.backward, call.in_backward);
  }

  // Returns the mapping keys under which the children of the module or container at `path` may be listed.
  std::vector<std::string_view> get_mapping_owners(std::string_view path) const {
    const auto module = classes_.find(intern(path));
    std::vector<std::string_view> owners;
    if (path.empty()) owners = {"TopLayer", "Cell"};
    owners.push_back(module != classes_.end() ? get_text(module->second) : path.substr(path.rfind('.') + 1));
    return owners;
  }

  // Translates the longest prefix of `suffix` that the mapping lists under `prefix`. Without such an entry, returns the
  // first component unchanged.
  PathTranslation translate_prefix(std::string_view prefix, std::string_view suffix) const {
    for (size_t length = suffix.size(); length != std::string_view::npos && length > 0;
         length = suffix.rfind('.', length - 1)) {
      for (const std::string_view owner : get_mapping_owners(prefix)) {
        const auto children = mapping_.find(owner);
        if (children == mapping_.end()) continue;
        const auto child = children->second.find(suffix.substr(0, length));
        if (child != children->second.end())
          return {child->first, child->second, format_mapping_name(owner, child->first)};
      }
    }
    return {suffix.substr(0, suffix.find('.')), suffix.substr(0, suffix.find('.'))};
  }

  Alias translate_path(std::string_view scope) {
    std::string alias;
    std::vector<std::string> entries;
    bool maps_last_component = false;
    for (size_t offset = 0; offset < scope.size();) {
      PathTranslation next = translate_prefix(scope.substr(0, offset == 0 ? 0 : offset - 1), scope.substr(offset));
      for (const std::string_view component : split(next.to, '.')) {
        if (!component.empty() && !wrappers_.matches(component))
          alias.append(alias.empty() ? "" : ".").append(component);
      }
      offset += next.from.size() + 1;
      maps_last_component = !next.entry.empty();
      if (maps_last_component) entries.push_back(std::move(next.entry));
    }
    if (golden_scopes_.contains(intern(alias))) used_entries_.insert(entries.begin(), entries.end());
    return {intern(alias), maps_last_component};
  }

  const Tree& target_;
  const LayerMapping& mapping_;
  const Patterns& wrappers_;
  FlatMap<Symbol, Symbol> classes_;
  FlatSet<Symbol> golden_scopes_;
  FlatMap<uint64_t, std::deque<int32_t>> golden_calls_;
  FlatMap<Symbol, Alias> translated_;
  std::set<std::string> used_entries_;
  Aliases aliases_;
};

}  // namespace

Aliases apply_mapping(const Tree& target, const Tree& golden, const Rules& rules) {
  return rules.mapping.empty() ? Aliases()
                               : MappingResolver(target, golden, rules.mapping, rules.wrappers).resolve_aliases();
}

}  // namespace rankdiff
