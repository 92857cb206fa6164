#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankdiff/core/compressed_file.hpp"
#include "rankdiff/core/file.hpp"

// Finds the offsets at which a file with one JSON object can be split into chunks: between the members at a given
// depth.
//
// A JSON string cannot contain a raw line break, so in an indented file a line's indentation gives its depth, and the
// offsets are found without reading the data between them. A wrong offset makes its chunk unbalanced, which the parser
// detects. The fallback scans the nesting byte by byte, which also locates the error in a malformed file.
namespace rankdiff {

inline constexpr int max_json_depth = 512;
// Small enough for a chunk and its simdjson index to stay in one core's cache.
inline constexpr size_t chunk_bytes = 384 << 10;
inline constexpr std::string_view json_whitespace = " \t\r\n";

// Returns the start offset of each chunk, or nullopt if the file is not indented.
std::optional<std::vector<size_t>> find_splits_by_indentation(const InputFile& file, int depth);
std::vector<size_t> find_splits_by_scanning(const InputFile& file, int depth);

class NestingScanner {
 public:
  NestingScanner(std::string path, size_t start, int depth);

  // Consumes the next `bytes` of the file. The first call begins at offset `start`.
  void scan(std::string_view bytes);
  void finish() const;
  const std::vector<size_t>& get_split_offsets() const { return split_offsets_; }

 private:
  std::string path_;
  std::vector<size_t> split_offsets_;
  size_t offset_;
  int depth_, level_ = 0;
  bool in_string_ = false, escaped_ = false, ended_ = false;
};

// Splits a compressed file into chunks while reading it, and buffers little more than one chunk.
class ChunkStream {
 public:
  struct TextChunk {
    size_t begin = 0;
    std::string text;
    bool is_last = false;
  };

  // Uses the indentation if the file has any and `trusts_indentation` is set, and otherwise scans the nesting.
  ChunkStream(const std::string& path, int depth, bool trusts_indentation);

  bool has_more() const { return has_more_; }
  TextChunk read_next_chunk();

 private:
  size_t find_split_offset(size_t searched_bytes) const;

  CompressedFile file_;
  std::string pending_;  // the text from `begin_` on
  size_t begin_ = 0;
  std::optional<std::string> marker_;
  std::optional<NestingScanner> scanner_;  // if there is no marker
  bool has_more_ = true;
};

}  // namespace rankdiff
