#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace rankdiff {

// A regular file, open for reading. Pipes and devices are rejected, since reading one could block the job.
class InputFile {
 public:
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& get_path() const { return path_; }
  size_t size() const { return size_; }
  int get_descriptor() const { return descriptor_; }
  // Reads `count` bytes at `offset` into `destination`. Thread-safe. Throws Error if the file was truncated.
  void read(size_t offset, size_t count, char* destination) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  size_t size_ = 0;
};

std::string read_file(const std::string& path, size_t limit_bytes = SIZE_MAX);

}  // namespace rankdiff
