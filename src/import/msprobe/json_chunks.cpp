#include "import/msprobe/json_chunks.hpp"

#include <algorithm>
#include <vector>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"

namespace rankdiff {
namespace {

using PrepareCallback = std::function<void(size_t)>;
using ParseCallback = std::function<void(size_t, json::object)>;

// The byte range of one chunk in a file's uncompressed text.
struct ChunkRange {
  const std::string& path;
  size_t index, begin, end;
  bool is_last;
};

int get_split_depth(std::string_view inner_key) { return inner_key.empty() ? 1 : 2; }

// Calls `fill` to write the chunk's text to a buffer, adds the enclosing braces, and passes the document to `parse`.
void parse_chunk(const ChunkRange& chunk, std::string_view inner_key, const std::function<void(char*)>& fill,
                 const ParseCallback& parse) {
  const std::string opening = chunk.index == 0 ? "" : inner_key.empty() ? "{" : fmt::format("{{\"{}\":{{", inner_key);
  const std::string closing(chunk.is_last ? 0 : get_split_depth(inner_key), '}');
  const size_t begin = chunk.begin, end = chunk.end;
  thread_local std::string buffer;
  thread_local json::parser parser;
  size_t length = opening.size() + (end - begin);
  buffer.resize(std::max(buffer.size(), length + closing.size() + simdjson::SIMDJSON_PADDING + 1));
  opening.copy(buffer.data(), opening.size());
  fill(buffer.data() + opening.size());
  if (!closing.empty()) {
    length = std::string_view(buffer.data(), length).find_last_not_of(json_whitespace);
    if (length == std::string_view::npos || buffer[length] != ',')
      fail("{}: byte {}: expected a comma between JSON members", chunk.path, end);
    length += closing.copy(buffer.data() + length, closing.size());
  }
  buffer[length] = '\0';
  // Growing the parser reallocates its index and causes page faults, so start with a capacity that fits most chunks.
  if (parser.capacity() < length && parser.allocate(std::max(length, 2 * chunk_bytes)) != simdjson::SUCCESS) {
    throw std::bad_alloc();
  }
  json::document document;
  if (const auto error = parser.iterate(buffer.data(), length, buffer.size()).get(document)) {
    fail("{}: between bytes {} and {}: {}", chunk.path, begin, end, simdjson::error_message(error));
  }
  const char* location = nullptr;
  const auto fail_at_location = [&](std::string_view error_message) {
    const bool has_location = document.current_location().get(location) == simdjson::SUCCESS;
    const size_t offset = has_location ? begin + (location - buffer.data()) - opening.size() : end;
    fail("{}: near byte {}: {}", chunk.path, offset, error_message);
  };
  try {
    parse(chunk.index, document.get_object());
  } catch (const simdjson::simdjson_error& error) {
    fail_at_location(error.error() == simdjson::INCORRECT_TYPE ? "a value has the wrong type" : error.what());
  } catch (const Error& error) {
    fail_at_location(error.what());
  }
  if (document.current_location().get(location) == simdjson::SUCCESS)
    fail_at_location("unexpected text after the end of the JSON object");
}

// Parses the chunks with indices in [first, end), whose start offsets are in `split_offsets`.
void parse_at_splits(const InputFile& file, std::string_view inner_key, const std::vector<size_t>& split_offsets,
                     size_t first, size_t end, const PrepareCallback& prepare, const ParseCallback& parse) {
  prepare(end - first);
  for_each_index(end - first, [&](size_t k) {
    const size_t i = first + k;
    const bool is_last = i + 1 == split_offsets.size();
    const ChunkRange chunk{file.get_path(), i, split_offsets[i], is_last ? file.size() : split_offsets[i + 1], is_last};
    parse_chunk(
        chunk, inner_key, [&](char* destination) { file.read(chunk.begin, chunk.end - chunk.begin, destination); },
        [&](size_t, json::object document) { parse(k, document); });
  });
}

void parse_plain_file(const InputFile& file, std::string_view inner_key, const PrepareCallback& prepare,
                      const ParseCallback& parse) {
  const auto parse_all_chunks = [&](const std::vector<size_t>& split_offsets) {
    parse_at_splits(file, inner_key, split_offsets, 0, split_offsets.size(), prepare, parse);
  };
  if (const auto split_offsets = find_splits_by_indentation(file, get_split_depth(inner_key))) {
    try {
      return parse_all_chunks(*split_offsets);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The scan below distinguishes a malformed file from a wrong split.
    }
  }
  parse_all_chunks(find_splits_by_scanning(file, get_split_depth(inner_key)));
}

// One thread decompresses the next batch of chunks while the others parse the current one. The batch size is
// independent of the thread count, so that a file with two errors always gives the same message.
void parse_stream(const std::string& path, std::string_view inner_key, bool trusts_indentation,
                  const PrepareCallback& prepare, const ParseCallback& parse) {
  constexpr size_t batch_bytes = 6 * chunk_bytes;
  ChunkStream stream(path, get_split_depth(inner_key), trusts_indentation);
  std::vector<ChunkStream::TextChunk> batch, next_batch;
  for (size_t parsed_count = 0; stream.has_more() || !batch.empty(); batch = std::exchange(next_batch, {})) {
    prepare(parsed_count + batch.size());
    for_each_index(1 + batch.size(), [&](size_t task) {
      if (task == 0) {
        for (size_t bytes = 0; stream.has_more() && bytes < batch_bytes;)
          bytes += next_batch.emplace_back(stream.read_next_chunk()).text.size();
        return;
      }
      const ChunkStream::TextChunk& chunk = batch[task - 1];
      parse_chunk(
          {path, parsed_count + task - 1, chunk.begin, chunk.begin + chunk.text.size(), chunk.is_last}, inner_key,
          [&](char* destination) { chunk.text.copy(destination, chunk.text.size()); }, parse);
    });
    parsed_count += batch.size();
  }
}

void parse_compressed_file(const std::string& path, std::string_view inner_key, const PrepareCallback& prepare,
                           const ParseCallback& parse) {
  try {
    return parse_stream(path, inner_key, true, prepare, parse);
  } catch (const Error&) {
    // The checksum is at the end of the file, so corruption may first appear as a JSON error.
    CompressedFile(path).verify_integrity();
  }
  parse_stream(path, inner_key, false, prepare, parse);
}

}  // namespace

void parse_in_chunks(const std::string& path, std::string_view inner_key, const PrepareCallback& prepare,
                     const ParseCallback& parse) {
  if (is_compressed(path)) return parse_compressed_file(path, inner_key, prepare, parse);
  parse_plain_file(InputFile(path), inner_key, prepare, parse);
}

bool parse_chunk_range(const std::string& path, std::string_view inner_key, double from, double to,
                       const PrepareCallback& prepare, const ParseCallback& parse) {
  if (is_compressed(path)) return false;
  try {
    const InputFile file(path);
    const auto split_offsets = find_splits_by_indentation(file, get_split_depth(inner_key));
    if (!split_offsets) return false;
    const auto find_first_chunk = [&](double fraction) -> size_t {
      return std::ranges::lower_bound(*split_offsets,
                                      static_cast<size_t>(fraction * static_cast<double>(file.size()))) -
             split_offsets->begin();
    };
    parse_at_splits(file, inner_key, *split_offsets, find_first_chunk(from), find_first_chunk(to), prepare, parse);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace rankdiff
