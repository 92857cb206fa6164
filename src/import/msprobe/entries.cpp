#include "import/msprobe/entries.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "import/msprobe/records.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

RecorderHeader read_recorder_header(json::object object) {
  RecorderHeader header;
  for (json::field field : object) {
    const std::string_view key = get_json_key(field);
    json::value& value = field.value();
    if (key == "version") header.version = static_cast<int>(std::clamp<int64_t>(value.get_int64(), 0, INT32_MAX));
    if (header.version > 1)
      fail(
          "the dump has recorder format version {}, but this rankdiff reads only version 1 from a dump.json; upgrade "
          "rankdiff",
          header.version);
    if (key == "world_size") header.world_size = static_cast<int>(std::clamp<int64_t>(value.get_int64(), 0, max_ranks));
    if (key == "device") header.is_on_accelerator = get_json_string(value) != "cpu";
    if (key == "matmul") header.uses_tf32_matmul = get_json_string(value) == "tf32";
    if (key == "has_update") header.has_update = value.get_bool();
    if (key == "raised") header.is_incomplete = true;
  }
  return header;
}

// True if `text`, from an opening brace to the first closing brace, is a complete object. A brace at the start of a
// line cannot be inside a string.
bool is_complete_object(std::string_view text) {
  return text.find('{', 1) == std::string_view::npos && text[text.find_last_not_of(' ', text.size() - 2)] == '\n';
}

// Flattens entries to slots.
class EntryReader {
 public:
  DumpChunk read_chunk(json::object document) {
    chunk_.entries.clear();
    chunk_.slots.clear();
    chunk_.values.clear();
    recent_records_.fill({});
    chunk_.task = chunk_.level = chunk_.framework = "";
    chunk_.has_data = chunk_.has_sorted_header = false;
    chunk_.merged_cp = 0;
    chunk_.recorder = {};
    for (json::field field : document) {
      const std::string_view key = get_json_key(field);
      if (key == "task") chunk_.task = get_json_string(field.value());
      if (key == "task") chunk_.has_sorted_header = chunk_.has_data;
      if (key == "level") chunk_.level = get_json_string(field.value());
      if (key == "framework") chunk_.framework = get_json_string(field.value());
      if (key == "merged_from") chunk_.merged_cp = std::clamp<int64_t>(field.value()["cp"].get_int64(), 1, INT32_MAX);
      if (key == "recorder") chunk_.recorder = read_recorder_header(field.value().get_object());
      if (key != "data") continue;
      if (std::exchange(chunk_.has_data, true)) fail("duplicate key 'data'");
      for (json::field entry : field.value().get_object()) read_entry(entry);
    }
    return chunk_;  // returns a copy of the exact size, and keeps the capacity for the next chunk
  }

 private:
  struct CachedRecord {
    std::string_view text;
    size_t value_index = 0;
  };

  void read_entry(json::field& source) {
    Entry entry{parse_call_name(get_json_key(source)), static_cast<uint32_t>(chunk_.slots.size())};
    if (entry.name.is_none()) fail("an entry has an empty name");
    keys_.clear();
    for (json::field field : source.value().get_object()) {
      const std::string_view key = get_json_key(field);
      json::value& content = field.value();
      if (key == "is_update" && peek_first_character(content) == 't') {
        entry.is_update = true;
      } else if (entry.name.kind == NodeKind::gradient) {
        read_gradient(get_child_name(gradients_, key), content);
      } else if (key == "input_args" || key == "input") {
        read_section(arguments_, inputs_, Section::input, content);
      } else if (key == "input_kwargs") {
        read_section(keywords_, inputs_, Section::input, content);
      } else if (key == "parameters") {
        read_section(parameters_, parameters_, Section::parameter, content);
      } else if (key == "output") {
        entry.has_output = true;
        read_section(outputs_, outputs_, Section::output, content);
      } else if (key == "is_recompute") {
        entry.is_recompute = peek_first_character(content) == 't';
      } else if (key == "is_nan") {
        read_nan_flag(content);
      }
    }
    reject_duplicate_keys(0);
    entry.slot_count = chunk_.slots.size() - entry.first_slot;
    chunk_.entries.push_back(entry);
  }

  void read_section(Symbol key, Symbol name, Section section, json::value& content) {
    keys_.push_back(key);
    section_ = section;
    if (peek_first_character(content) == 'n') return;
    if (peek_first_character(content) == '[') return read_items(name, content, 0);
    json::object object = content.get_object();
    read_members(name, object, 0);
  }

  void read_gradient(Symbol name, json::value& content) {
    keys_.push_back(name);
    section_ = Section::gradient;
    if (peek_first_character(content) != '[') return read_value(name, content, 0);
    uint32_t index = 0;
    for (json::value item : content.get_array()) {
      read_value(index == 0 ? name : get_child_name(name, index), item, 0);
      ++index;
    }
  }

  // Task `nan_check` records only this flag. Convert it to an output whose value is NaN or 0.
  void read_nan_flag(json::value& content) {
    Value flag;
    if (peek_first_character(content) == '"' || !read_scalar(content, flag)) return;
    const double value = flag.stats.max != 0 ? NAN : 0;
    section_ = Section::output;
    add_slot(get_child_name(outputs_, "is_nan"),
             {.stats = {value, value}, .dtype = DType::float32, .known_fields = known_extremes});
  }

  void read_value(Symbol name, json::value& source, int depth) {
    if (depth > max_json_depth) fail("nested deeper than the limit of {}", max_json_depth);
    const char* start = source.raw_json_token().data();
    if (*start == '[') return read_items(name, source, depth + 1);
    Value value;
    if (*start != '{') {
      if (read_scalar(source, value)) add_slot(name, value);
      return;
    }
    // Each consumer of a tensor records it again, so most records are found in the cache of recent ones.
    constexpr int max_cached_depth = 4;  // avoids rescanning to the same brace for each nested object
    const char* end = depth <= max_cached_depth ? std::strchr(start, '}') : nullptr;
    const std::string_view text(start, end != nullptr ? end + 1 : start);
    const std::string_view statistics = text.substr(text.size() - std::min<size_t>(text.size(), 128));
    CachedRecord& recent = recent_records_[XXH3_64bits(statistics.data(), statistics.size()) % recent_records_.size()];
    if (!text.empty() && recent.text == text) return add_slot(name, Value(chunk_.values[recent.value_index]));
    json::object object = source.get_object();
    if (!read_record(object, start, value)) return read_members(name, object, depth + 1);
    if (!text.empty() && is_complete_object(text)) recent = {text, chunk_.values.size()};
    add_slot(name, value);
  }

  void read_items(Symbol name, json::value& list, int depth) {
    uint32_t index = 0;
    for (json::value item : list.get_array()) read_value(get_child_name(name, index++), item, depth);
  }

  void read_members(Symbol name, json::object& object, int depth) {
    const size_t first_key = keys_.size();
    for (json::field field : object) {
      const Symbol member = get_child_name(name, get_json_key(field));
      keys_.push_back(member);
      read_value(member, field.value(), depth);
    }
    reject_duplicate_keys(first_key);
  }

  void reject_duplicate_keys(size_t first) {
    const auto begin = keys_.begin() + static_cast<ptrdiff_t>(first);
    std::sort(begin, keys_.end());
    const auto duplicate = std::adjacent_find(begin, keys_.end());
    if (duplicate != keys_.end()) fail("duplicate key '{}' in one entry", get_text(*duplicate));
    keys_.resize(first);
  }

  void add_slot(Symbol name, const Value& value) {
    chunk_.slots.push_back({name, section_});
    chunk_.values.push_back(value);
  }

  Symbol get_child_name(Symbol parent, std::string_view key) {
    name_.assign(get_text(parent)).append(1, '.').append(key);
    if (name_.size() > max_name_bytes) fail("a slot's name is longer than the limit of {} bytes", max_name_bytes);
    return intern(name_);
  }

  Symbol get_child_name(Symbol parent, uint32_t index) {
    return get_or_compute(item_names_, uint64_t{get_index(parent)} << 32 | index,
                          [&] { return get_child_name(parent, std::to_string(index)); });
  }

  const Symbol inputs_ = intern("input"), arguments_ = intern("input_args"), keywords_ = intern("input_kwargs"),
               parameters_ = intern("parameters"), outputs_ = intern("output"), gradients_ = intern("parameters_grad");
  DumpChunk chunk_;
  Section section_ = Section::input;
  std::vector<Symbol> keys_;  // of the objects that are being read
  FlatMap<uint64_t, Symbol> item_names_;
  std::array<CachedRecord, 1024> recent_records_;  // valid within one chunk
  std::string name_;
};

}  // namespace

DumpChunk read_entries(json::object document) {
  thread_local EntryReader reader;
  return reader.read_chunk(document);
}

}  // namespace rankdiff
