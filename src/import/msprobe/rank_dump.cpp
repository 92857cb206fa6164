#include "rankdiff/import/msprobe/rank_dump.hpp"

#include <algorithm>

#include "import/msprobe/entries.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/parallel.hpp"

namespace rankdiff {
namespace {

constexpr int64_t max_micro_steps = 1 << 24;

CallName read_parent(json::value& source) {
  if (peek_first_character(source) == 'n') return {};
  return parse_call_name(get_json_string(source));
}

std::vector<ConstructEntry> read_construct_entries(json::object document) {
  std::vector<ConstructEntry> construct_entries;
  for (json::field field : document) {
    const std::string_view key = get_json_key(field);
    if (key.ends_with("_micro_step_number")) continue;
    if (key.empty()) fail("a node has an empty name");
    ConstructEntry& construct_entry = construct_entries.emplace_back(ConstructEntry{parse_call_name(key)});
    if (peek_first_character(field.value()) != '[') {
      construct_entry.parent = read_parent(field.value());
      continue;
    }
    int index = 0;
    for (json::value item : field.value().get_array()) {
      if (index++ == 0) {
        construct_entry.parent = read_parent(item);
        continue;
      }
      const int64_t micro_step = item.get_int64();
      if (index > 2 || micro_step < -1 || micro_step > max_micro_steps) {
        fail("'{}': expected [parent, micro-step] with a micro-step of at most {}", key, max_micro_steps);
      }
      construct_entry.micro_step = static_cast<int32_t>(micro_step);
    }
  }
  return construct_entries;
}

// Removes the line break before a frame's source text, so that each frame is one line.
void append_frame(json::value& source, std::string& frames) {
  if (!frames.empty()) frames += '\n';
  const size_t start = frames.size();
  frames += get_json_string(source);
  for (size_t position = start; (position = frames.find('\n', position)) != std::string::npos;)
    frames.erase(position, 1);
}

// A member is `"0": [[name, ...], [frame, ...]]` or, in the old form, `name: [frame, ...]`.
std::vector<CallStack> read_stacks(json::object document) {
  std::vector<CallStack> stacks;
  std::string frames;
  for (json::field field : document) {
    const std::string_view key = get_json_key(field);
    const size_t first = stacks.size();
    frames.clear();
    int list_count = 0;
    for (json::value item : field.value().get_array()) {
      if (peek_first_character(item) != '[') {
        append_frame(item, frames);
      } else if (list_count++ == 0) {
        for (json::value name : item.get_array()) stacks.push_back({parse_call_name(get_json_string(name))});
      } else {
        for (json::value frame : item.get_array()) append_frame(frame, frames);
      }
    }
    if (list_count == 0) stacks.push_back({parse_call_name(key)});
    const Symbol symbol = intern(frames);
    for (size_t i = first; i < stacks.size(); ++i) stacks[i].frames = symbol;
  }
  return stacks;
}

template <class Chunk>
void read_chunks(const std::string& path, std::string_view inner_key, std::vector<Chunk>& chunks,
                 Chunk (*read)(json::object)) {
  parse_in_chunks(
      path, inner_key, [&](size_t count) { chunks.resize(count); },
      [&](size_t i, json::object document) { chunks[i] = read(document); });
}

// The key order is the only record of the call order. A few keys may be in alphabetical order by chance, but only
// sorting puts a backward call before its forward call (`backward` < `forward`).
template <class Chunks, class GetCalls>
void reject_sorted_keys(const std::string& path, const Chunks& chunks, bool has_sorted_fields, GetCalls&& get_calls) {
  FlatSet<uint64_t> seen_keys;
  bool has_backward_before_forward = false;
  std::string previous_name;
  for (const auto& chunk : chunks) {
    for (const auto& call : get_calls(chunk)) {
      std::string name = format_name(call.name);
      if (name <= previous_name) return;
      has_backward_before_forward |= !call.name.backward && seen_keys.contains(call.name.get_counterpart().get_key());
      seen_keys.insert(call.name.get_key());
      previous_name = std::move(name);
    }
  }
  constexpr size_t max_keys_sorted_by_chance = 4;
  if (has_backward_before_forward || (has_sorted_fields && seen_keys.size() > max_keys_sorted_by_chance)) {
    fail(
        "{}: its keys were sorted, which lost the order of the calls; use the original file, or save it "
        "without sorting (no `jq -S`, no `sort_keys`)",
        path);
  }
}

}  // namespace

std::optional<std::vector<DumpChunk>> read_chunk_range(const RankDirectory& directory, double from, double to) {
  if (directory.has_native_trace()) return std::nullopt;
  std::vector<DumpChunk> chunks;
  const bool is_read = parse_chunk_range(
      directory.get_dump_path(), "data", from, to, [&](size_t count) { chunks.resize(count); },
      [&](size_t i, json::object document) { chunks[i] = read_entries(document); });
  return is_read ? std::optional(std::move(chunks)) : std::nullopt;
}

RankDump read_rank_dump(const RankDirectory& directory, std::vector<DumpChunk> chunks) {
  RankDump dump{.directory = directory.path, .chunks = std::move(chunks)};
  const auto get_file_path = [&](const std::string& file) { return directory.path + "/" + file; };
  for_each_index(3, [&](size_t file) {
    if (file == 0 && dump.chunks.empty())
      read_chunks(get_file_path(directory.dump_file), "data", dump.chunks, read_entries);
    if (file == 1 && !directory.construct_file.empty())
      read_chunks(get_file_path(directory.construct_file), "", dump.construct_entries, read_construct_entries);
    if (file == 2 && !directory.stack_file.empty())
      read_chunks(get_file_path(directory.stack_file), "", dump.stacks, read_stacks);
  });
  for (const DumpChunk& chunk : dump.chunks) {
    if (!chunk.task.empty()) dump.task = chunk.task;
    if (!chunk.level.empty()) dump.level = chunk.level;
    if (!chunk.framework.empty()) dump.framework = chunk.framework;
    if (chunk.recorder.version > 0) dump.recorder = chunk.recorder;
    dump.merged_cp = std::max(dump.merged_cp, chunk.merged_cp);
  }
  if (!dump.chunks[0].has_data)
    fail("{}: no `data` object; this is not a dump.json in a supported format", get_file_path(directory.dump_file));
  const bool is_sorted = dump.chunks.back().has_sorted_header;
  reject_sorted_keys(get_file_path(directory.dump_file), dump.chunks, is_sorted,
                     [](const DumpChunk& chunk) { return std::span(chunk.entries); });
  reject_sorted_keys(get_file_path(directory.construct_file), dump.construct_entries, is_sorted,
                     [](const std::vector<ConstructEntry>& chunk) { return std::span(chunk); });
  return dump;
}

}  // namespace rankdiff
