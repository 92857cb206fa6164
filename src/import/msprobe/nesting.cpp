// construct.json is not written if `extra_info` is off, and a killed job can leave it older than dump.json. The forward
// tree is then reconstructed from dump.json alone, where each module's entry follows those of the calls that it made.
#include <algorithm>
#include <functional>

#include "import/msprobe/calls.hpp"

namespace rankdiff {
namespace {

bool is_submodule(const Call& inner, const Call& outer) {
  const std::string_view stem = get_text(outer.name.stem), inner_stem = get_text(inner.name.stem);
  const std::string_view path = stem.substr(0, stem.rfind('.') + 1);
  return inner_stem.starts_with(path) && inner_stem.find('.', path.size()) != std::string_view::npos;
}

bool shares_argument(const Call& call, const Call& module) {
  const auto is_argument = [](const Call& owner, size_t i) {
    return owner.get_slots()[i].section < Section::output && owner.get_values()[i].is_tensor();
  };
  constexpr size_t max_attempts = 16;
  for (size_t i = 0; i < std::min(call.get_slots().size(), max_attempts); ++i) {
    for (size_t j = 0; is_argument(call, i) && j < std::min(module.get_slots().size(), max_attempts); ++j) {
      if (is_argument(module, j) &&
          compute_fingerprint(call.get_values()[i]) == compute_fingerprint(module.get_values()[j]))
        return true;
    }
  }
  return false;
}

// A module's key may follow the key of its first child, so a snapshot can lack the keys of the last modules to start.
void assign_open_module_parents(Calls& calls) {
  constexpr size_t max_attempts = 4096;
  const auto is_open = [](const Call& call) {
    return call.is_module() && !call.name.backward && (call.entry == nullptr || !call.entry->has_output);
  };
  size_t attempt_count = 0;
  for (Call& call : calls.all) {
    if (call.is_listed || !is_open(call)) continue;
    for (size_t time = calls.timeline.size();
         time-- > 0 && call.listed_parent == no_node && attempt_count++ < max_attempts;) {
      const Call& outer = calls[calls.timeline[time]];
      if (outer.is_listed && is_open(outer) && is_submodule(call, outer)) call.listed_parent = calls.timeline[time];
    }
  }
}

// A dump that ends inside the model lacks the modules that had not returned. Synthesize them from the previous pass.
// A recomputation also lacks its parents, and is recognized by having the same input as an earlier call.
void synthesize_open_modules(Calls& calls, std::span<const int32_t> calls_in_entry_order,
                             std::span<const int32_t> orphans) {
  FlatMap<Symbol, CallName> parents;  // by stem
  FlatMap<Symbol, std::vector<int32_t>> earlier_calls;
  for (const int32_t index : calls_in_entry_order) {
    const Call& call = calls[index];
    if (!call.is_module() || call.name.backward || call.listed_parent == no_node) continue;
    parents[call.name.stem] = calls[call.listed_parent].name;
    earlier_calls[call.name.stem].push_back(index);
  }
  FlatMap<Symbol, int32_t> synthesized;
  const std::function<int32_t(Symbol, int)> get_or_create_parent = [&](Symbol stem, int depth) {
    const auto known_parent = parents.find(stem);
    if (known_parent == parents.end() || depth == max_call_depth) return no_node;
    const CallName name = {known_parent->second.stem, known_parent->second.counter + 1, NodeKind::module};
    if (synthesized.try_emplace(name.stem, static_cast<int32_t>(calls.all.size())).second) {
      calls.all.push_back({name});
      const int32_t outer = get_or_create_parent(name.stem, depth + 1);
      calls[synthesized[name.stem]].listed_parent = outer;
    }
    return synthesized[name.stem];
  };
  int32_t open_module = no_node;
  for (const int32_t index : orphans) {
    if (calls[index].is_listed || calls[index].listed_parent != no_node) continue;
    if (calls[index].is_module()) {
      const auto has_same_input = [&](int32_t earlier_index) {
        return compute_first_input_fingerprint(calls[earlier_index]) == compute_first_input_fingerprint(calls[index]);
      };
      const bool has_distinctive_input =
          !calls[index].get_values().empty() && is_distinctive(calls[index].get_values()[0]);
      if (synthesized.empty() && has_distinctive_input &&
          std::ranges::any_of(earlier_calls[calls[index].name.stem], has_same_input))
        return;
      open_module = get_or_create_parent(calls[index].name.stem, 0);
    }
    calls[index].listed_parent = open_module;
  }
}

}  // namespace

void nest_unlisted_calls(Calls& calls) {
  assign_open_module_parents(calls);
  std::vector<int32_t> calls_in_entry_order;
  for (int32_t i = 0; i < std::ssize(calls.all); ++i) {
    const Call& call = calls[i];
    if (call.entry != nullptr && !call.is_listed && call.name.kind != NodeKind::gradient)
      calls_in_entry_order.push_back(i);
  }
  if (std::ranges::none_of(calls_in_entry_order, [&](int32_t i) { return calls[i].is_module(); })) return;
  for (int32_t i = 0; i < std::ssize(calls.all); ++i) {
    // A listed module that returned later may contain unlisted calls too.
    const Call& call = calls[i];
    if (call.is_listed && call.is_module() && call.entry != nullptr && !call.name.backward)
      calls_in_entry_order.push_back(i);
  }
  std::ranges::sort(calls_in_entry_order, {}, [&](int32_t i) { return calls[i].entry_index; });
  std::vector<int32_t> orphans;
  for (const int32_t index : calls_in_entry_order) {
    const Call& call = calls[index];
    if (call.name.backward) {
      orphans.clear();
      continue;
    }
    // A module's children start at its first submodule, or at an earlier call that uses one of the module's arguments.
    size_t first = orphans.size();
    for (size_t i = first; call.is_module() && i-- > 0;) {
      const Call& earlier_call = calls[orphans[i]];
      if (earlier_call.is_module() && !is_submodule(earlier_call, call)) break;
      if (earlier_call.is_module() || shares_argument(earlier_call, call)) first = i;
    }
    for (; orphans.size() > first; orphans.pop_back()) {
      Call& inner = calls[orphans.back()];
      if (!inner.is_listed && inner.listed_parent == no_node) inner.listed_parent = index;
    }
    orphans.push_back(index);
  }
  synthesize_open_modules(calls, calls_in_entry_order, orphans);
}

}  // namespace rankdiff
