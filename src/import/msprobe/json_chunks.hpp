#pragma once

#include <simdjson.h>

#include <functional>
#include <string>
#include <string_view>

#include "import/msprobe/json_split.hpp"

namespace rankdiff {

namespace json = simdjson::ondemand;

// Parses a file that holds one JSON object, in chunks and in parallel, so that neither memory nor simdjson's limit of
// 4 GiB bounds its size. The file is split between the object's members or, if `inner_key` is set, between the members
// of that key's object. `parse` receives each chunk as a complete document with the file's structure.
// `prepare` receives the chunk count. It is called again, while no chunk is being parsed, if a compressed file has more
// chunks or the file must be split again. Errors from `parse` are prefixed with `path` and an uncompressed byte offset.
void parse_in_chunks(const std::string& path, std::string_view inner_key, const std::function<void(size_t)>& prepare,
                     const std::function<void(size_t, json::object)>& parse);

// Like parse_in_chunks(), but only for the chunks that start between the fractions `from` and `to` of the file, indexed
// from 0. Returns false if the whole file must be read: it is compressed, not indented, or appears malformed.
bool parse_chunk_range(const std::string& path, std::string_view inner_key, double from, double to,
                       const std::function<void(size_t)>& prepare,
                       const std::function<void(size_t, json::object)>& parse);

// Returns the content of the JSON string at `start`. Escapes are rare, so `unescape` is called only if there is one.
template <class Unescape>
std::string_view read_json_string(const char* start, Unescape&& unescape) {
  const char* end = start + std::strcspn(start, "\"\\");
  if (*end == '"') return {start, end};
  std::string_view text;
  if (unescape().get(text) == simdjson::SUCCESS) return text;
  // Python writes undecodable bytes as unpaired surrogates, which simdjson rejects: return such a string still escaped.
  while (*end != '"') end += *end == '\\' ? 2 : 1;
  return {start, end};
}

inline std::string_view get_json_key(json::field& field) {
  return read_json_string(field.key().raw(), [&] { return field.unescaped_key(); });
}

// The first character of a value determines its type. simdjson's type() fails on NaN and Infinity.
inline char peek_first_character(json::value& value) { return *value.raw_json_token().data(); }

inline std::string_view get_json_string(json::value& value) {
  if (peek_first_character(value) != '"') throw simdjson::simdjson_error(simdjson::INCORRECT_TYPE);
  return read_json_string(value.raw_json_token().data() + 1, [&] { return value.get_string(); });
}

}  // namespace rankdiff
