#include "import/msprobe/calls.hpp"

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

class CallGatherer {
 public:
  explicit CallGatherer(const RankDump& dump) : dump_(dump) {
    size_t listing_count = 0, entry_count = 0;
    for (const auto& chunk : dump.construct_entries) listing_count += chunk.size();
    for (const DumpChunk& chunk : dump.chunks) entry_count += chunk.entries.size();
    const size_t expected_count = std::max(listing_count, entry_count) * 9 / 8;
    calls_.all.reserve(expected_count);
    calls_.timeline.reserve(expected_count);
    index_.reserve(expected_count);
  }

  Calls gather() {
    add_listings();
    const auto listed_count = static_cast<int32_t>(calls_.all.size());
    add_entries(listed_count);
    add_parents();
    nest_unlisted_calls(calls_);
    reject_cycles();
    for (const auto& chunk : dump_.stacks) {
      for (const CallStack& stack : chunk) {
        if (const int32_t call = find_call(stack.name); call != no_node) calls_[call].stack = stack.frames;
      }
    }
    for (int32_t i = 0; i < std::ssize(calls_.all); ++i) {
      Call& call = calls_[i];
      calls_.has_modules |= call.is_module();
      if (!call.name.backward || call.name.kind == NodeKind::gradient) continue;
      call.counterpart = find_call(call.name.get_counterpart());
      if (call.counterpart == no_node) continue;
      calls_[call.counterpart].counterpart = i;
      if (is_empty(call.stack)) call.stack = calls_[call.counterpart].stack;
    }
    return std::move(calls_);
  }

 private:
  int32_t find_call(const CallName& name) const { return get_or_default(index_, name.get_key(), no_node); }

  int32_t find_or_add_call(const CallName& name) {
    const auto [position, added] = index_.try_emplace(name.get_key(), static_cast<int32_t>(calls_.all.size()));
    if (added) calls_.all.push_back({name});
    return position->second;
  }

  [[noreturn]] void fail_duplicate_key(std::string_view file, const CallName& name) const {
    fail("{}/{}: duplicate key '{}'", dump_.directory, file, escape_control_characters(format_name(name)));
  }

  void add_listings() {
    for (const auto& chunk : dump_.construct_entries) {
      for (const ConstructEntry& listing : chunk) {
        Call& call = calls_[find_or_add_call(listing.name)];
        if (std::exchange(call.is_listed, true)) fail_duplicate_key("construct.json", listing.name);
        call.micro_step = listing.micro_step;
      }
    }
  }

  // Listed calls keep the order of construct.json. An unlisted call follows the entries that precede it in dump.json.
  void add_entries(int32_t listed_count) {
    int32_t next_listed = 0;
    const auto append_to_timeline = [&](int32_t call) {
      calls_[call].time = calls_.timeline.size();
      calls_.timeline.push_back(call);
    };
    uint32_t entry_index = 0;
    for (const DumpChunk& chunk : dump_.chunks) {
      for (const Entry& entry : chunk.entries) {
        const int32_t index = find_or_add_call(entry.name);
        if (calls_[index].entry != nullptr) fail_duplicate_key("dump.json", entry.name);
        while (index < listed_count && next_listed <= index) append_to_timeline(next_listed++);
        if (index >= listed_count) append_to_timeline(index);
        Call& call = calls_[index];
        call.entry = &entry;
        call.dump_chunk = &chunk;
        call.entry_index = entry_index++;
        call.recorded_at = calls_.timeline.size() - 1;
      }
    }
    while (next_listed < listed_count) append_to_timeline(next_listed++);
  }

  void add_parents() {
    int32_t child = 0, parent = no_node;
    CallName parent_name;
    for (const auto& chunk : dump_.construct_entries) {
      for (const ConstructEntry& listing : chunk) {
        if (listing.parent != parent_name) {
          parent_name = listing.parent;
          // A snapshot may lack a module's key. Any other unknown parent, such as `DefaultModel`, means the top level.
          parent = parent_name.kind == NodeKind::module ? find_or_add_call(parent_name) : find_call(parent_name);
        }
        calls_[child++].listed_parent = parent;
      }
    }
  }

  void reject_cycles() const {
    std::vector<uint16_t> depths(calls_.all.size());  // 0: not yet known
    std::vector<int32_t> chain;
    for (int32_t start = 0; start < std::ssize(depths); ++start) {
      int32_t current = start;
      for (chain.clear(); current != no_node && depths[current] == 0 && chain.size() <= max_call_depth;
           current = calls_[current].listed_parent) {
        chain.push_back(current);
      }
      size_t depth = (current == no_node ? 0 : depths[current]) + chain.size();
      if (depth > max_call_depth) {
        const bool is_cycle = current != no_node && std::ranges::contains(chain, current);
        fail("{}/construct.json: '{}' {}", dump_.directory,
             escape_control_characters(format_name(calls_[is_cycle ? current : start].name)),
             is_cycle ? "is its own ancestor: the parents form a cycle"
                      : fmt::format("is nested deeper than the limit of {}", max_call_depth));
      }
      for (const int32_t ancestor : chain) depths[ancestor] = depth--;
    }
  }

  const RankDump& dump_;
  Calls calls_;
  FlatMap<uint64_t, int32_t> index_;
};

}  // namespace

uint64_t compute_first_input_fingerprint(const Call& call) {
  const auto values = call.get_values();
  const auto tensor = std::ranges::find_if(values, &Value::is_tensor);
  return tensor == values.end() ? 0 : compute_fingerprint(*tensor);
}

Calls gather_calls(const RankDump& dump) { return CallGatherer(dump).gather(); }

}  // namespace rankdiff
