#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "rankdiff/core/file.hpp"

namespace rankdiff {

// In order of preference: Zstandard decompresses faster than gzip.
inline constexpr std::array<std::string_view, 2> compression_suffixes = {".zst", ".gz"};

// Returns `name` without its compression suffix, if it has one.
std::string strip_compression_suffix(std::string name);
inline bool is_compressed(const std::string& path) { return strip_compression_suffix(path) != path; }

// Sequential reader of a gzip or Zstandard file. The suffix of `path` selects the format.
class CompressedFile {
 public:
  explicit CompressedFile(const std::string& path);

  const std::string& get_path() const { return file_.get_path(); }
  // Appends the next `count` decompressed bytes to `text`, or fewer at the end of the file, and returns their number.
  // Throws Error if the data is corrupt or exceeds the limit on the compression ratio.
  size_t append_to(std::string& text, size_t count);
  // Decompresses and discards the rest of the file, to detect the errors that append_to() throws.
  void verify_integrity();

 private:
  InputFile file_;
  std::function<size_t(char*, size_t)> decode_;
  size_t decompressed_bytes_ = 0;
};

}  // namespace rankdiff
